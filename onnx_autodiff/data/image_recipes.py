"""How an image becomes a model's input: as its own files say, or as is usual."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from onnx_autodiff.data.model_folders import CONFIG, PREPROCESSOR, ModelFolder
from onnx_autodiff.errors import FileError, UsageError

Size = tuple[int, int]  # The height and the width

BILINEAR, BICUBIC = 2, 3  # As Pillow numbers them
NORMALIZATIONS: dict[str, tuple[float, tuple[float, ...], tuple[float, ...]]] = {
    "imagenet": (1 / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "unit": (1 / 255, (0.0,), (1.0,)),
    "symmetric": (1 / 255, (0.5,), (0.5,)),
    "none": (1.0, (0.0,), (1.0,)),
}
_SIZE_IF_FREE = 224
_UNCROPPED_FROM = 384  # The size from which ConvNeXt's processor, which ResNets share, squeezes the whole image
_FOLLOWED = ("resize", "center_crop", "rescale", "normalize", "convert_rgb", "flip_channel_order", "flip_channels")


@dataclass(frozen=True)
class ImageRecipe:
    """`size` may be that of the shorter edge alone. Pixels become (pixel * scale - mean) / deviation."""

    size: Size | int | None
    crop: Size | None = None
    resample: int = BILINEAR
    scale: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    deviation: tuple[float, ...] = (1.0,)
    is_bgr: bool = False

    @property
    def result(self) -> Size | None:
        return self.crop or (self.size if isinstance(self.size, tuple) else None)

    def normalized(self, choice: str) -> ImageRecipe:
        try:
            above, _, below = choice.partition("/")
            scale, mean, deviation = NORMALIZATIONS.get(choice) or (1 / 255, _floats(above), _floats(below))
        except ValueError:
            deviation = ()
        if not deviation or not all(deviation):
            raise UsageError(
                f"--normalize takes {', '.join(NORMALIZATIONS)} or MEAN/STD, such as 0.13/0.31, not '{choice}'."
            )
        return replace(self, scale=scale, mean=mean, deviation=deviation)

    def resized(self, size: Size) -> ImageRecipe:
        """To end at that size, with the same share cropped."""
        if self.crop and isinstance(self.size, int) and size[0] == size[1]:
            return replace(self, size=round(self.size * size[0] / self.crop[0]), crop=size)
        return replace(self, size=size, crop=None)

    def settings(self, channels: int) -> dict[str, Any]:
        """As transformers reads them."""
        size, crop = (
            {"shortest_edge": x} if isinstance(x, int) else x and dict(zip(("height", "width"), x))
            for x in (self.size, self.crop)
        )
        mean, deviation = (list(x) * (channels // len(x)) for x in (self.mean, self.deviation))
        return {
            "image_processor_type": "BitImageProcessor",
            "do_resize": bool(size),
            "size": size,
            "resample": self.resample,
            "do_center_crop": bool(crop),
            **({"crop_size": crop} if crop else {}),
            "do_rescale": True,
            "rescale_factor": self.scale,
            "do_normalize": True,
            "image_mean": mean,
            "image_std": deviation,
            "do_convert_rgb": channels == 3,
            **({"do_flip_channel_order": True} if self.is_bgr else {}),
        }


def usual_recipe(size: Size | None) -> ImageRecipe:
    return ImageRecipe(size or (_SIZE_IF_FREE, _SIZE_IF_FREE))


def own_recipe(model: ModelFolder) -> ImageRecipe | None:
    settings, of_timm = model.settings(PREPROCESSOR), model.settings(CONFIG).get("pretrained_cfg")
    try:
        return _of_transformers(settings) if settings else _of_timm(of_timm) if of_timm else None
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        file = model.folder / (PREPROCESSOR if settings else CONFIG)
        remedy = "Remove it, and give --image-size and --normalize"
        raise FileError(f"{file} prepares images in a way that is not understood ({error!r}). {remedy}.") from error


def _of_transformers(settings: dict[str, Any]) -> ImageRecipe:
    for key, is_on in settings.items():
        if key.startswith("do_") and is_on and key.removeprefix("do_") not in _FOLLOWED:
            raise ValueError(key)
    size, crop, share = settings.get("size"), None, settings.get("crop_pct")
    if settings.get("do_center_crop", "crop_size" in settings) and settings.get("crop_size"):
        crop = _size(settings["crop_size"], is_square=True)
    kind = settings.get("image_processor_type") or settings.get("feature_extractor_type") or ""
    is_square = not (share or crop) or kind.startswith(("DeiT", "Beit", "ViT"))
    size = _size(size, is_square=is_square) if settings.get("do_resize", True) else None
    if share and isinstance(size, int):
        is_whole = size >= _UNCROPPED_FROM and not crop
        size, crop = ((size, size), None) if is_whole else (int(size / share), crop or (size, size))
    is_normalized = settings.get("do_normalize", "image_mean" in settings)
    mean, deviation = (
        _floats(settings[key]) if is_normalized else (none,) for key, none in (("image_mean", 0.0), ("image_std", 1.0))
    )
    return ImageRecipe(
        size,
        crop if isinstance(crop, tuple) else None,
        int(settings.get("resample", BICUBIC if share else BILINEAR)),
        float(settings.get("rescale_factor", 1 / 255)) if settings.get("do_rescale", True) else 1.0,
        mean,
        deviation,
        bool(settings.get("do_flip_channel_order") or settings.get("do_flip_channels")),
    )


def _of_timm(settings: dict[str, Any]) -> ImageRecipe:
    _, height, width = map(int, settings["input_size"])
    size = int(min(height, width) / settings.get("crop_pct", 1))
    resample = BICUBIC if settings.get("interpolation") == "bicubic" else BILINEAR
    scaled = (size, size) if settings.get("crop_mode") == "squash" else size
    return ImageRecipe(scaled, (height, width), resample, 1 / 255, _floats(settings["mean"]), _floats(settings["std"]))


def _size(given: Any, *, is_square: bool) -> Size | int:
    if isinstance(given, int):
        return (given, given) if is_square else given
    stated = {key: int(size) for key, size in dict(given).items() if size is not None}
    return stated["shortest_edge"] if stated.keys() == {"shortest_edge"} else (stated["height"], stated["width"])


def _floats(given: Any) -> tuple[float, ...]:
    return tuple(
        map(float, given.split(",") if isinstance(given, str) else given if isinstance(given, list) else [given])
    )
