"""What a model takes and gives, as far as that decides how its data is read."""

from __future__ import annotations

import functools
import re
from typing import Any

import onnx_ir as ir

from onnx_autodiff.data.audio import FEATURES
from onnx_autodiff.data.encoder import Input
from onnx_autodiff.data.model_folders import CONFIG, ModelFolder
from onnx_autodiff.edits.caches import EmptyCaches
from onnx_autodiff.edits.outline import Outline
from onnx_autodiff.errors import FileError, UsageError
from onnx_autodiff.graph import manifest
from onnx_autodiff.graph.joining import DECODER_IDS
from onnx_autodiff.graph.load import load_with_parts, working_copy
from onnx_autodiff.graph.manifest import Scores
from onnx_autodiff.graph.scopes import name_of
from onnx_autodiff.prepare.scores import scores_of
from onnx_autodiff.shapes.facts import facts_of


class Subject:
    """`stored` is what `finetune` noted in the configuration, if it wrote this model."""

    def __init__(self, folder: ModelFolder) -> None:
        self.folder, self.config, self.model = folder, folder.settings(CONFIG), load_with_parts(folder.file)
        if manifest.step_of(self.model):
            raise UsageError(f"{folder.file} is a step model. Give its source, or train it with `fit`.")
        self.stored: dict[str, Any] = self.config.get(manifest.KEY, {})
        EmptyCaches().apply(copy := working_copy(self.model))
        self.outline = Outline(copy)
        self.inputs = {name_of(value): _input(value) for value in self.outline.inputs}
        if not self.inputs:
            raise UsageError(f"{folder.file} takes no input, so it cannot be given data.")

    @property
    def kind(self) -> str:
        """Of data."""
        if FEATURES in self.inputs and self.has_encoder:
            return "audio"
        if any(len(fed.shape) == 4 for fed in self.inputs.values()):
            return "image"
        is_text = any(
            fed.dtype.kind == "i" and len(fed.shape) == 2 and fed.shape[1] != 1 for fed in self.inputs.values()
        )
        return "text" if is_text else "table"

    @property
    def has_encoder(self) -> bool:
        """Beside a decoder."""
        return DECODER_IDS in self.inputs

    @property
    def generates(self) -> bool:
        """Whether it has a score for each token of its vocabulary, at each position."""
        tables = (node.inputs[0] for node in self.outline.prepared.graph if node.op_type.startswith("Gather"))
        rows = {shape[0] for table in tables if table is not None and (shape := facts_of(table).shape)}
        return self.kind == "text" and len(self.sizes) == 2 and self.outline.gives_scores and self.sizes[-1] in rows

    @property
    def fixed_batch(self) -> int | None:
        return next((fed.shape[0] for fed in self.inputs.values() if fed.shape), None)

    @property
    def output(self) -> str:
        return name_of(self.outline.output)

    @functools.cached_property
    def sizes(self) -> list[int | None]:
        """Of the output for one example, without the trailing ones of a convolution."""
        y = self.outline.output
        known, declared = self.outline.facts(y).shape, list(y.shape or ())
        pairs = zip(known, declared) if known and len(known) == len(declared) else zip(known or declared)
        sizes = [next((size for size in both if isinstance(size, int) and size > 0), None) for both in pairs][1:] or [1]
        if sizes[-1] is None and (layer := self.outline.last_layer) and layer.shape:
            sizes[-1] = layer.shape[0]
        return sizes[:1] if set(sizes[1:]) == {1} else sizes

    def width(self, *, has_positions: bool) -> int | None:
        """The number of its scores, if it has them for each position or for each example, as asked."""
        return self.sizes[-1] if len(self.sizes) == 1 + has_positions else None

    @functools.cached_property
    def scores(self) -> Scores | None:
        return scores_of(self.outline.twins[self.output], self.outline.prepared)

    @functools.cached_property
    def classes(self) -> list[str] | None:
        """Their names, if the model has any but numbered ones."""
        try:
            named = {int(index): str(name) for index, name in (self.config.get("id2label") or {}).items()}
            names = [named[index] for index in range(len(named))]
        except (AttributeError, KeyError, ValueError) as error:
            raise FileError(
                f"id2label in {self.folder.folder / CONFIG} does not number its classes from 0. Correct it."
            ) from error
        lists = (
            given
            for node in self.model.graph
            for key, given in node.attributes.items()
            if key.startswith("classlabels_")
        )
        names = names or next(([str(name) for name in given.value] for given in lists if given.value), [])
        is_numbered = all(re.fullmatch(r"LABEL_\d+", name) for name in names)
        return None if is_numbered or len(names) != max(self.sizes[-1] or 0, 2) else names


def _input(value: ir.Value) -> Input:
    if not isinstance(value.type, ir.TensorType) or value.shape is None:
        raise UsageError(f"the model does not say what tensor '{value.name}' is. Use `grad` and `fit`, with arrays.")
    return Input(
        value.type.dtype.numpy(), tuple(size if isinstance(size, int) and size > 0 else None for size in value.shape)
    )
