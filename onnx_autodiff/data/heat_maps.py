"""Drawing an attribution over the picture that the model saw."""

from __future__ import annotations

import io

import numpy as np

from onnx_autodiff.data.extras import importing
from onnx_autodiff.graph.tensors import Array

_COLOURS = np.array([[0, 0, 0], [90, 20, 110], [220, 60, 50], [250, 170, 20], [255, 255, 200]])  # From cold to hot
_HOTTEST = 99.5  # As a percentile, so that a few pixels do not set the scale
_SMALLEST_SIDE = 224


def heat_map_png(pixels: Array, heat: Array) -> bytes:
    """The picture, and beside it the heat over its grey copy. `pixels` are bytes, with their channels last."""
    with importing("images", "drawing a heat map"):
        from PIL import Image
    picture = np.broadcast_to(pixels[..., :3], (*heat.shape, 3))
    level = np.clip(heat / (np.percentile(heat, _HOTTEST) or heat.max() or 1), 0, 1)
    colours = np.stack([np.interp(level, np.linspace(0, 1, len(_COLOURS)), column) for column in _COLOURS.T], -1)
    overlay = 0.3 * picture.mean(-1, keepdims=True) + 0.7 * colours
    zoom, file = -(-_SMALLEST_SIDE // min(heat.shape)), io.BytesIO()
    Image.fromarray(np.hstack([picture, overlay]).astype(np.uint8).repeat(zoom, 0).repeat(zoom, 1)).save(file, "png")
    return file.getvalue()
