"""The PyTorch parameters that a file's weights were computed from, which its exporter notes as it renames them."""

from __future__ import annotations

import re
from collections.abc import Mapping

import onnx
import onnx_ir as ir

_NOTE = "pkg.onnxscript.optimizer.folded_from"
_LINEAGE = "onnx_autodiff.lineage"


def keep_lineage(proto: onnx.ModelProto, model: ir.Model) -> None:
    """A quantizer leaves the note on the name of the float weight that it removed, which onnx-ir would forget."""
    model.meta[_LINEAGE] = {
        info.name: re.findall(r"'([^']*)'", str(note.value))
        for info in proto.graph.value_info
        for note in info.metadata_props
        if note.key == _NOTE
    }


def lineage_of(model: ir.Model) -> Mapping[str, list[str]]:
    lineage: Mapping[str, list[str]] = model.meta.get(_LINEAGE, {})
    return lineage
