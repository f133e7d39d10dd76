"""`explain`: a model that also gives its attribution, and what that gives for one picture or text."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack, cast, overload

import numpy as np
import onnx
import onnx_ir as ir

from onnx_autodiff.backends.failures import RunError
from onnx_autodiff.backends.loading import load_consuming
from onnx_autodiff.backends.session import Runtime
from onnx_autodiff.data.encoder import Encoder
from onnx_autodiff.data.heat_maps import heat_map_png
from onnx_autodiff.data.images import ImageEncoder
from onnx_autodiff.data.model_folders import locate
from onnx_autodiff.data.rows import Row, Table
from onnx_autodiff.data.text import TextEncoder
from onnx_autodiff.derivatives.attribution import has_channels_last
from onnx_autodiff.errors import AutodiffWarning, UsageError
from onnx_autodiff.graph import manifest
from onnx_autodiff.graph.edit import copy_model
from onnx_autodiff.graph.load import ModelLike
from onnx_autodiff.graph.manifest import Role
from onnx_autodiff.graph.outputs import check_destination, files_at, writing
from onnx_autodiff.graph.proto import like
from onnx_autodiff.graph.scopes import name_of, values_by_name
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.options.declare import PathLike, changed, declared, documented, filled, flag
from onnx_autodiff.options.transforms import INTEGRATED, ExplainOptions
from onnx_autodiff.options.tuning import ExampleOptions, ShowingOptions
from onnx_autodiff.pipeline.commands import derive
from onnx_autodiff.tuning.subject import Subject

_WIDEST_GAP = 0.05  # As a share of the sum
_TAKEN_WITH = {"image": ("image", "class_index", "plot", "normalize", "image_size"), "text": ("text", "class_index")}


@dataclass(frozen=True)
class Explanation:
    """What `explain` returns for an `image` or a `text`.

    Attributes:
        model: The one that was run.
        label: The name of the explained class, or else its number.
        attribution: Without the axis of examples.
        tokens: For a text, what each number of the `attribution` belongs to.
        gap: For a path method, how far the attribution is from adding up to the change of the score.
    """

    model: ir.Model
    class_index: int
    label: str
    attribution: Array
    tokens: list[str] | None
    gap: float | None


@overload
def explain(model: onnx.ModelProto, **options: Unpack[ExplainOptions]) -> onnx.ModelProto: ...
@overload
def explain(model: PathLike, *, image: PathLike, **options: Unpack[ShowingOptions]) -> Explanation: ...
@overload
def explain(model: PathLike, *, text: str, **options: Unpack[ShowingOptions]) -> Explanation: ...
@overload
def explain(model: PathLike | ir.Model, **options: Unpack[ExplainOptions]) -> ir.Model: ...
@documented(ExampleOptions)
def explain(model: ModelLike, **options: Any) -> object:
    """A copy of `model` that also gives `x_attribution` for its inputs. With an `image` or a `text`, an `Explanation`.

    Args:
        model: As for `grad`, or a name on the Hugging Face hub.

    Raises:
        AutodiffError: A file or an option is bad, or the derivative cannot be built. The message lists the causes.
    """
    explainer = Explainer(model, options)
    shown = explainer.shown()
    for message in explainer.summary.warnings:
        warnings.warn(message, AutodiffWarning, stacklevel=2)
    return shown or like(model, explainer.model)


class Explainer:
    """It has written the `model`. `folder` is None for a source that was given in memory."""

    def __init__(self, model: ModelLike, keywords: Mapping[str, object]) -> None:
        self._options = options = filled(ExampleOptions, keywords)
        self._kind = "image" if options["image"] is not None else "text" if options["text"] is not None else None
        idle = [o.name for o in changed(ExampleOptions, options) if o.name not in (*declared(ExplainOptions), "file")]
        if odd := [name for name in idle if name not in _TAKEN_WITH.get(self._kind or "", ())]:
            raise UsageError(
                f"{flag(odd[0])} {f'does not go with --{self._kind}' if self._kind else 'needs --image or --text'}."
            )
        is_named = isinstance(model, str | os.PathLike)
        self.folder = locate(cast(PathLike, model), options["file"]) if is_named or self._kind else None
        if options["plot"] is not None:
            check_destination(Path(options["plot"]), files_at(options["image"], self.folder and self.folder.file))
        self.source = self.folder.file if self.folder else model
        own = {name: value for name, value in keywords.items() if name in declared(ExplainOptions)}
        self.model, self.summary = derive("explain", self.source, own)

    def shown(self) -> Explanation | None:
        """It runs the model on the image or the text, if there is one, and writes any plot."""
        if self._kind is None or self.folder is None:
            return None
        subject, options, record = Subject(self.folder), self._options, manifest.read(self.model)[-1]
        if subject.kind != self._kind:
            raise UsageError(
                f"--{self._kind} does not fit {self.folder.file}, whose data is of the kind {subject.kind}."
            )
        encoder: Encoder[Any] = (
            ImageEncoder(self.folder, subject.inputs, options["normalize"], options["image_size"])
            if self._kind == "image"
            else TextEncoder(self.folder, subject.inputs, subject.stored.get("max_length"))
        )
        cell = os.fspath(options["image"]) if options["image"] is not None else options["text"]
        item = encoder.read(
            Table(Path(), [self._kind], lambda: iter(())), Row(f"--{self._kind}", {self._kind: cell}), [self._kind]
        )
        self.summary.notes.extend(encoder.notes())
        results = self._run(encoder.arrays([item] * (1 if options["free_batch"] else subject.fixed_batch or 1)), record)
        scores = results[record.options["of"][0]][0].ravel()
        index = int(scores.argmax()) if options["class_index"] is None else options["class_index"]
        attribution = results[next(iter(record.ports(Role.ATTRIBUTION).values()))][0]
        gap = next((float(results[name][0]) for name in record.ports(Role.GAP).values()), None)
        if gap is not None and options["method"] == INTEGRATED and gap > _WIDEST_GAP * np.abs(attribution.sum()):
            self.summary.warnings.append(
                f"{options['steps']} steps are too few for this {self._kind}: the attribution misses the change of "
                f"the score by {gap:.2g}. Try --steps {4 * options['steps']}."
            )
        label = subject.classes[index] if subject.classes and len(scores) > 1 else str(index)
        explanation = Explanation(self.model, index, label, attribution, None, gap)
        if isinstance(encoder, TextEncoder):
            return replace(explanation, attribution=attribution[: len(item.ids)], tokens=encoder.spelled(item))
        if options["plot"] is not None and isinstance(encoder, ImageEncoder):
            channels = -1 if has_channels_last((1, *attribution.shape)) else 0
            heat = np.abs(attribution.astype(float).sum(channels) if attribution.ndim == 3 else attribution)
            with writing(Path(options["plot"]), option="--plot") as draft:
                draft.write_bytes(heat_map_png(encoder.pixels(item), heat))
        return explanation

    def _run(self, arrays: Mapping[str, Array], record: manifest.Transform) -> dict[str, Array]:
        copy, index = copy_model(self.model), self._options["class_index"]
        if not (scores := values_by_name(copy.graph)[record.options["of"][0]]).is_graph_output():
            copy.graph.outputs.append(scores)
        feeds = {
            name_of(x): arrays[name_of(x)].astype(x.dtype.numpy())
            for x in copy.graph.inputs
            if x.name in arrays and x.dtype
        }
        feeds |= {name: np.array([index]) for name in record.ports(Role.CLASS_INDEX).values() if index is not None}
        try:
            return load_consuming(copy, Runtime()).run(feeds)
        except RunError as error:
            raise UsageError(f"the model cannot run on this {self._kind}: {error}. Check any --class-index.") from error
