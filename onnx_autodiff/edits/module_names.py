"""Which of PyTorch's modules each matrix of a source came from. An exporter renames, joins and splits them."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnx_autodiff.edits.adapters import bases_in
from onnx_autodiff.edits.stored_weights import prepare_with_homes
from onnx_autodiff.graph.load import source_files
from onnx_autodiff.prepare.modules import module_paths

_BUILDER, GENAI_CONFIG = "onnxruntime-genai", "genai_config.json"
_QKV = ("q_proj", "k_proj", "v_proj")
# By the builder's type of model: the modules that it renames, and those that PyTorch keeps as one.
_FAMILIES: dict[str, tuple[dict[str, str], dict[str, tuple[str, ...]]]] = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"), ({}, {})),
    "phi": ({"o_proj": "dense"}, {}),
    "phi3": ({}, {"qkv_proj": _QKV, "gate_up_proj": ("gate_proj", "up_proj")}),
}


@dataclass(frozen=True)
class Rows:
    """Some outputs of a matrix that has `total` of them."""

    name: str
    start: int
    total: int


@dataclass(frozen=True)
class Piece:
    """That many rows of a source's `weight` are rows of PyTorch's `module`."""

    weight: Rows
    module: Rows
    count: int


def pieces_of(source: ir.Model) -> list[Piece]:
    """A matrix whose module is not known has none."""
    return list(_pieces(source, _builders_config(source) if source.producer_name == _BUILDER else {}))


def _builders_config(source: ir.Model) -> dict[str, Any]:
    for file in (file.with_name(GENAI_CONFIG) for file in sorted(source_files(source))):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            return dict(json.loads(file.read_bytes())["model"])
    return {}


def _pieces(source: ir.Model, config: Mapping[str, Any]) -> Iterator[Piece]:
    for name, base in bases_in(source, prepare_with_homes(source)[1]).items():
        paths, rows = module_paths(base.sites[0].node), base.shape[0]
        module = paths[-1] if paths else name.removesuffix(".weight") if name.endswith(".weight") else None
        if module and source.producer_name == _BUILDER:
            yield from _of_builder(name, module, rows, config)
        elif module:
            yield Piece(Rows(name, 0, rows), Rows(module, 0, rows), rows)


def _of_builder(name: str, path: str, rows: int, config: Mapping[str, Any]) -> Iterator[Piece]:
    if config.get("type") not in _FAMILIES:
        return
    (renamed, joined), decoder = _FAMILIES[config["type"]], config["decoder"]
    parent, _, leaf = re.sub(r"\.attn\.", ".self_attn.", path).rpartition(".")
    heads = (decoder["num_attention_heads"], *[decoder["num_key_value_heads"]] * 2)
    sizes = {part: count * decoder["head_size"] for part, count in zip(_QKV, heads)}
    parts = _QKV if leaf == "qkv_proj" else (leaf,)
    for part, start in zip(parts, itertools.accumulate((sizes.get(part, rows) for part in parts), initial=0)):
        whole, together = next(((key, group) for key, group in joined.items() if part in group), (part, (part,)))
        counts = [sizes.get(member, rows) for member in together]
        module = ".".join(filter(None, (parent, renamed.get(whole, whole))))
        place = Rows(module, sum(counts[: together.index(part)]), sum(counts))
        yield Piece(Rows(name, start, rows), place, sizes.get(part, rows))
