"""Resolving selectors: an exact name, else a glob or a module path, or `@weights` or `@inputs`."""

from __future__ import annotations

import difflib
import fnmatch
import functools
import re
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph.names import ORIGIN
from onnx_autodiff.graph.scopes import all_graphs, defined_in, name_of, operator_name
from onnx_autodiff.prepare.weights import final_uses, stored_floats
from onnx_autodiff.shapes.facts import facts_of

WEIGHTS, INPUTS = "@weights", "@inputs"

_PARAMETER_NAMES = {1: "weight", 2: "bias"}


class Catalogue:
    """The values of a prepared model that a user can select."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self.stored = stored_floats(model)
        self.weights = [value for value, reason in self.stored.items() if reason is None]
        self.inputs = _floats(value for value in model.graph.inputs if not value.is_initializer())
        self.outputs = _floats(dict.fromkeys(map(_unzipped, model.graph.outputs)))
        self._values = [value for graph in all_graphs(model) for value in defined_in(graph)]
        self._by_name = {name_of(value): value for value in reversed(self._values)}

    def select(self, selector: str, option: str, preferred: Sequence[ir.Value] = ()) -> list[ir.Value]:
        """A pattern that matches any of the `preferred` values takes only those."""
        if selector in self._by_name:
            return [_unzipped(self._by_name[selector])]
        if selector in (WEIGHTS, INPUTS):
            pools, pattern = [self.weights if selector == WEIGHTS else self.inputs], re.compile("")
        else:
            pools = [list(preferred), list(self.stored) if preferred else [], _floats(self._values)]
            pattern = re.compile(fnmatch.translate(selector))
        for pool in pools:
            if matches := [value for value in pool if any(map(pattern.match, self._aliases(value)))]:
                return matches
        raise UsageError(f"{option} '{selector}' matches nothing. {self._near_misses(selector)}")

    def module_of(self, value: ir.Value) -> str | None:
        """The innermost PyTorch module that the value belongs to, where the exporter recorded it."""
        return next((paths[-1] for node, _ in self._owners(value) if (paths := _module_paths(node))), None)

    def _aliases(self, value: ir.Value) -> list[str]:
        aliases = [name_of(value)]
        for node, index in self._owners(value):
            paths = _module_paths(node)
            aliases += paths
            if paths and index in _PARAMETER_NAMES and node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
                aliases.append(f"{paths[-1]}.{_PARAMETER_NAMES[index]}")
        return aliases

    def _owners(self, value: ir.Value) -> list[tuple[ir.Node, int | None]]:
        """A weight belongs to the modules that use it, and any other value to the one that makes it."""
        if value in self.stored:
            return [(node, index) for node, index in final_uses(value, self._model)]
        producer = value.producer()
        return [] if producer is None else [(producer, None)]

    def _near_misses(self, selector: str) -> str:
        names = [*self._by_name, *(alias for value in self.weights for alias in self._aliases(value)), WEIGHTS, INPUTS]
        stem = selector.strip("*").lower()
        holding = [name for name in map(name_of, (*self.weights, *self.inputs)) if stem in name.lower()]
        near = list(dict.fromkeys([*holding[:3], *difflib.get_close_matches(selector, set(names) - {selector})]))[:3]
        guess = f"Did you mean {' or '.join(repr(name) for name in near)}? " if near else ""
        return f"{guess}`onnx-autodiff inspect` lists what can be selected."


def _unzipped(value: ir.Value) -> ir.Value:
    """The maps that ZipMap makes stand for the tensor of probabilities in them."""
    node = value.producer()
    return node.inputs[0] or value if node and operator_name(node) == "ai.onnx.ml.ZipMap" else value


def _floats(values: Iterable[ir.Value]) -> list[ir.Value]:
    return [value for value in values if facts_of(value).is_float]


def _module_paths(node: ir.Node) -> tuple[str, ...]:
    """The modules that a node lies in, outermost first."""
    if scopes := node.metadata_props.get("pkg.torch.onnx.name_scopes"):
        return tuple(scope for scope in re.findall(r"'([^']*)'", scopes)[:-1] if scope)
    return _paths_in_name(node.metadata_props.get(ORIGIN) or name_of(node))


@functools.lru_cache(maxsize=1024)
def _paths_in_name(name: str) -> tuple[str, ...]:
    """The TorchScript exporter names a node `/encoder/layer.0/query/MatMul`."""
    paths: list[str] = []
    for part in name.split("/")[1:-1] if name.startswith("/") else ():
        # The children of a Sequential repeat its name: `/layer1/layer1.0/conv1`.
        if paths and f".{paths[-1]}".endswith(f".{part.rpartition('.')[0]}"):
            part = part.rpartition(".")[2]
        paths.append(f"{paths[-1]}.{part}" if paths else part)
    return tuple(paths)
