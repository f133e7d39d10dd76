"""`ops`: the status of every operator, read from the rule table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx

from onnx_autodiff import rules  # noqa: F401 (fills the rule table)
from onnx_autodiff.engine.edges import BLOCKING, LINKS
from onnx_autodiff.graph.schemas import NEWEST_OPSET, PRIVATE_DOMAIN, schema_for
from onnx_autodiff.options.declare import filled
from onnx_autodiff.options.transforms import TARGETS, TargetOptions
from onnx_autodiff.prepare import expand  # noqa: F401 (fills the table of expansions)
from onnx_autodiff.prepare.expand.registry import EXPANSIONS
from onnx_autodiff.rules.custom import REGISTERED
from onnx_autodiff.rules.registry import NO_GRADIENT, RULES
from onnx_autodiff.targets.kernels.table import Kernels
from onnx_autodiff.targets.target import target_named

_FLOAT_TYPES = ("float)", "double)", "float16)")


@dataclass(frozen=True)
class OperatorInfo:
    """`status` is "rule", "expanded", "stitched", "no derivative", "refused" or "missing"."""

    operator: str
    status: str
    note: str


def ops(target: str = TARGETS[0]) -> list[OperatorInfo]:
    """Every standard operator, then each other one that the table knows.

    Args:
        target: For a target with limits of its own, the status is "kept", "lowered", "folded" or "refused". For
            WebGPU and OpenVINO, the note also says where the runtime lacks the operator itself.
    """
    chosen = target_named(filled(TargetOptions, {"target": target})["target"])
    own, tables = chosen.status, () if target == TARGETS[0] else chosen.kernels
    names = {schema.name for schema in onnx.defs.get_all_schemas_with_history() if not schema.domain}
    schemas = {name: s for name in names if (s := schema_for(name, NEWEST_OPSET)) is not None and not s.deprecated}
    known = {name for name in (*RULES, *REGISTERED, *EXPANSIONS, *NO_GRADIENT) if not name.startswith(PRIVATE_DOMAIN)}
    listed = sorted({*schemas, *known}, key=lambda name: ("." in name, name))

    def described(name: str) -> OperatorInfo:
        status, note = own(name) if own else _status(name, schemas.get(name))
        lacks = [_lack(name, table) for table in tables if name in schemas and name not in ("Constant", "CastLike")]
        return OperatorInfo(name, status, "; ".join(filter(None, [note, *lacks])))

    return list(map(described, listed))


def _lack(name: str, table: Kernels) -> str | None:
    opsets = table.opsets(name)
    if not opsets:
        return f"not on {table.name}"
    return None if NEWEST_OPSET in opsets else f"on {table.name} up to opset {max(opsets)}"


def _status(name: str, schema: onnx.defs.OpSchema | None) -> tuple[str, str]:
    if name in RULES or name in REGISTERED:
        return "rule", ""
    if name in LINKS:
        return "stitched", ""
    if name in EXPANSIONS:
        return "expanded", ""
    if (declared := NO_GRADIENT.get(name)) is not None:
        return "refused" if declared.flow in BLOCKING else "no derivative", declared.reason
    if schema is not None and not _has_floats(schema.inputs):
        return "no derivative", "has no float input"
    if schema is not None and not _has_floats(schema.outputs):
        return "no derivative", "has no float output"
    return "missing", "has no rule yet"


def _has_floats(parameters: Sequence[onnx.defs.OpSchema.FormalParameter]) -> bool:
    return any(float_type in allowed for p in parameters for allowed in p.types for float_type in _FLOAT_TYPES)
