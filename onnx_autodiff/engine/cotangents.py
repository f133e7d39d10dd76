"""Making and adding cotangents. A missing one is an absence, and becomes zeros only where a graph must return it."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from onnx_autodiff.emit.arrays import zeros_like
from onnx_autodiff.emit.control import map_sequences
from onnx_autodiff.emit.packing import content_or_nothing
from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.primitives.sequence import add_sequences
from onnx_autodiff.shapes.facts import Facts, Kind, set_facts
from onnx_autodiff.shapes.sequences import unwrapped


def cotangent_facts(primal: Facts) -> Facts:
    """A cotangent is shaped like its value. That of an optional is that of its content, or empty."""
    if primal.kind is Kind.TENSOR:
        return primal.without_content()
    if primal.kind is Kind.OPTIONAL:
        return Facts(primal.dtype)
    return Facts(primal.dtype, None if primal.is_empty else primal.shape, kind=unwrapped(primal).kind)


def label(g: Tensor, primal: Tensor) -> Tensor:
    """Record that `g` has the shape of `primal`, which inference alone often cannot prove."""
    known, wanted = g.facts, cotangent_facts(primal.facts)
    if wanted.shape is not None and known.shape != wanted.shape:
        set_facts(g.value, wanted)
    return g


def zeros(primal: Tensor) -> Tensor:
    if primal.facts.kind is Kind.TENSOR:
        return label(zeros_like(primal), primal)
    if primal.facts.kind is Kind.SEQUENCE:
        return map_sequences(zeros_like, primal)
    return content_or_nothing(primal, zeros)


def or_zeros(known: Mapping[ir.Value, Tensor], primal: ir.Value) -> Tensor:
    return known[primal] if primal in known else zeros(Tensor(primal))


def add(a: Tensor, b: Tensor) -> Tensor:
    return a + b if a.facts.kind is Kind.TENSOR else add_sequences(a, b)
