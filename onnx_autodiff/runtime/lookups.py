"""Checking the data that indexes a table, such as tokens. A GPU would read some other row without a word."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph.scopes import name_of, operator_name
from onnx_autodiff.graph.traits import CASTS, REARRANGING
from onnx_autodiff.graph.walks import closure
from onnx_autodiff.runtime.layout import Batch

_INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)


def table_rows(inputs: Iterable[ir.Value]) -> dict[str, int]:
    """By input: the length of the shortest stored table in which every run looks up all its elements."""
    lengths = {name_of(value): list(_lengths(value)) for value in inputs if value.dtype in _INDEX_TYPES}
    return {name: min(found) for name, found in lengths.items() if found}


def check_indices(data: Batch, rows: dict[str, int], subject: str) -> None:
    for name, length in rows.items():
        low, high = data[name].min(initial=0), data[name].max(initial=0)
        if low < -length or high >= length:
            raise UsageError(
                f"'{name}' in {subject} holds {int(high if high >= length else low)}, but the table that it indexes "
                f"has {length:,} rows. Check that the data is encoded for this model."
            )


def _lengths(indices: ir.Value) -> Iterator[int]:
    def readers(value: ir.Value, position: int) -> list[ir.Node]:
        return [node for node, index in value.uses() if index == position and node.graph is indices.graph]

    for value in closure([indices], lambda value: (n.outputs[0] for n in readers(value, 0) if _keeps_numbers(n))):
        for node in readers(value, 1):
            table = node.inputs[0] if operator_name(node) == "Gather" else None
            if table is not None and table.producer() is None and table.shape:  # Other declared shapes may be false.
                length = table.shape[node.attributes.get_int("axis", 0)]
                yield from [length] if isinstance(length, int) and length > 0 else []


def _keeps_numbers(node: ir.Node) -> bool:
    name = operator_name(node)
    return node.attributes.get_int("to") in _INDEX_TYPES if name in CASTS else name in REARRANGING
