"""Decoding images as a viewer shows them, and preparing them for a model."""

from __future__ import annotations

import io
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from onnx_autodiff.data.encoder import Encoder, Inputs
from onnx_autodiff.data.extras import importing
from onnx_autodiff.data.image_recipes import ImageRecipe, own_recipe, usual_recipe
from onnx_autodiff.data.model_folders import PREPROCESSOR, ModelFolder
from onnx_autodiff.data.rows import Row, Table
from onnx_autodiff.errors import FileError, UsageError, list_names
from onnx_autodiff.graph.tensors import Array

if TYPE_CHECKING:
    from PIL import Image

Source = str | bytes  # A path, or a file's contents

_MODES = {1: "L", 3: "RGB"}
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")  # None of them runs a program.


class ImageEncoder(Encoder[Source]):
    def __init__(self, model: ModelFolder, inputs: Inputs, normalize: str | None, size: int | None) -> None:
        with importing("images", "reading images"):
            import PIL.Image  # noqa: F401
        (self._name, fed), *others = inputs.items()
        if others:
            raise UsageError(f"the model takes {list_names(inputs)}, not one image. Use `grad` and `fit`, with arrays.")
        self._is_channels_last = fed.shape[1] not in _MODES and fed.shape[3] in _MODES
        channels, height, width = (fed.shape[axis] for axis in ((3, 1, 2) if self._is_channels_last else (1, 2, 3)))
        self._channels, self._model, self._dtype = channels or 3, model, fed.dtype
        if self._channels not in _MODES:
            raise UsageError(f"'{self._name}' has {channels} channels, and images have 1 or 3. Use `grad` and `fit`.")
        fixed = (height, width) if height and width else None
        if size and fixed not in (None, (size, size)):
            raise UsageError(f"the model takes only images of {width}x{height}. Leave out --image-size.")
        self._own = own = own_recipe(model)
        usual = "none" if fed.dtype.kind != "f" else "imagenet" if self._channels == 3 else "unit"
        self._assumed = None if own or normalize else usual
        recipe = own or usual_recipe(fixed).normalized(usual)
        recipe = recipe.normalized(normalize) if normalize else recipe
        wanted = fixed or ((size, size) if size else recipe.result)
        if wanted is None:
            raise UsageError(f"{model.folder / PREPROCESSOR} gives images of many sizes. Choose one with --image-size.")
        self.recipe: ImageRecipe = recipe if wanted == recipe.result else recipe.resized(wanted)
        if {len(recipe.mean), len(recipe.deviation)} - {1, self._channels}:
            raise UsageError(f"the normalization is not for {self._channels} channels. Give one with --normalize.")

    def read(self, table: Table, row: Row, columns: Sequence[str]) -> Source:
        source = table.file_in(row, columns[0], "image")
        try:
            _decoded(source, self._channels, is_trial=True)
        except FileError as error:
            raise (error if source == row.place else FileError(f"{row.place}: {error}")) from error
        return source

    def pixels(self, item: Source) -> Array:
        """As the model sees them, but not yet scaled, and with their channels last."""
        return np.atleast_3d(_fitted(_decoded(item, self._channels), self.recipe))

    def arrays(self, items: Sequence[Source]) -> dict[str, Array]:
        recipe = self.recipe
        pixels = np.stack([self.pixels(item) for item in items])
        pixels = pixels if self._is_channels_last else np.ascontiguousarray(pixels.transpose(0, 3, 1, 2))
        shape = (-1,) if self._is_channels_last else (-1, 1, 1)
        mean, deviation = (np.array(x, np.float32).reshape(shape) for x in (recipe.mean, recipe.deviation))
        values = (pixels * np.float32(recipe.scale) - mean) / deviation
        return {self._name: np.flip(values, -len(shape)) if recipe.is_bgr else values}

    def check_suits(self, teacher: ModelFolder) -> None:
        ours, theirs = self.recipe, own_recipe(teacher) or self.recipe
        extremes = [(np.array([[0], [255 * x.scale]]) - x.mean) / x.deviation for x in (ours, theirs)]
        if not np.allclose(extremes[0], extremes[1], atol=1e-3) or ours.is_bgr != theirs.is_bgr:
            mean, deviation = (
                ",".join(f"{n / 255 / theirs.scale:g}" for n in x) for x in (theirs.mean, theirs.deviation)
            )
            raise UsageError(
                "--teacher scales its pixels in another way, and both models get the same. "
                f"Give --normalize {mean}/{deviation} to train the model on the teacher's, or choose another."
            )

    def notes(self) -> list[str]:
        recipe, (height, width) = self.recipe, self.recipe.result or (0, 0)
        if self._assumed is None:
            return []
        mean, deviation = (",".join(f"{number:g}" for number in x) for x in (recipe.mean, recipe.deviation))
        pixels = "stay from 0 to 255" if recipe.scale == 1 else f"are scaled from 0 to 1, less {mean}, over {deviation}"
        return [
            f"There is no {PREPROCESSOR}, so images are resized to {width}x{height}, and the normalization is "
            f"assumed to be {self._assumed}: pixels {pixels}. --normalize changes that."
        ]

    def files(self) -> dict[str, bytes]:
        path = self._model.folder / PREPROCESSOR
        is_own = self.recipe == self._own and path.is_file()
        return {
            PREPROCESSOR: path.read_bytes()
            if is_own
            else json.dumps(self.recipe.settings(self._channels), indent=2).encode()
        }


def _decoded(source: Source, channels: int, *, is_trial: bool = False) -> Image.Image:
    """Upright, and on white where it is transparent."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    Image.init()
    try:
        with Image.open(
            source if isinstance(source, str) else io.BytesIO(source), formats=[*filter(Image.OPEN.get, _FORMATS)]
        ) as file:
            if is_trial:
                file.draft(None, (1, 1))  # A JPEG is then read whole, but at an eighth of its size.
            image = ImageOps.exif_transpose(file)
        if image.mode == "F":
            raise ValueError("its floats have no agreed range")
        if image.mode.startswith("I"):  # Converting would clip 16 bits to 8.
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert(_MODES[channels])
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        is_unknown = isinstance(error, UnidentifiedImageError)
        cause = "it is in no format that is known here" if is_unknown else getattr(error, "strerror", None) or error
        subject = source if isinstance(source, str) else "the image"
        raise FileError(
            f"cannot read {subject}: {str(cause).rstrip('.')}. Save it as JPEG or PNG, or remove it."
        ) from error


def _fitted(image: Image.Image, recipe: ImageRecipe) -> Array:
    if isinstance(size := recipe.size, int):
        longer = int(size * max(image.size) / min(image.size))
        size = (longer, size) if image.width <= image.height else (size, longer)
    image = image if size is None else image.resize(size[::-1], recipe.resample)
    if recipe.crop is not None:
        height, width = recipe.crop
        left, top = (image.width - width) // 2, (image.height - height) // 2
        image = image.crop((left, top, left + width, top + height))
    return np.asarray(image)
