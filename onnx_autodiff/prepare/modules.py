"""The modules of the original program that a node came from, as far as its exporter recorded them."""

from __future__ import annotations

import functools
import re

import onnx_ir as ir

from onnx_autodiff.graph.marks import ORIGIN
from onnx_autodiff.graph.names import SCOPES
from onnx_autodiff.graph.scopes import name_of

_SEPARATORS = ("_", ".", "-")


def module_paths(node: ir.Node) -> tuple[str, ...]:
    """Outermost first."""
    if scopes := node.metadata_props.get(SCOPES):
        return tuple(scope for scope in re.findall(r"'([^']*)'", scopes)[:-1] if scope)
    return _paths_in_name(node.metadata_props.get(ORIGIN) or name_of(node))


def is_traced(node: ir.Node) -> bool:
    """Whether the TorchScript exporter named it."""
    return _prefix(name_of(node)) is not None


def _prefix(name: str) -> str | None:
    """What stands before a name such as `/encoder/layer.0/query/MatMul`, once models were joined."""
    if "//" in name:
        return name.partition("//")[0] + "/"
    start, slash, _ = name.partition("/")
    return start if slash and (not start or start.endswith(_SEPARATORS)) else None


@functools.lru_cache(maxsize=1024)
def _paths_in_name(name: str) -> tuple[str, ...]:
    """TensorFlow's converter writes the same paths, with no slash in front."""
    prefix = _prefix(name) or ""
    paths: list[str] = []
    for part in name.removeprefix(prefix).removeprefix("/").split("/")[:-1]:
        # The children of a Sequential repeat its name: `/layer1/layer1.0/conv1`.
        if paths and f".{paths[-1]}".endswith(f".{part.rpartition('.')[0]}"):
            part = part.rpartition(".")[2]
        paths.append(f"{paths[-1]}.{part}" if paths else part)
    return tuple(prefix + path for path in paths)
