"""The stages that spare a step the rows which cannot reach its loss."""

from __future__ import annotations

from collections.abc import Collection, Container
from dataclasses import replace

import onnx_ir as ir

from onnx_autodiff.engine.activity import Activity
from onnx_autodiff.program import Analysis, Program
from onnx_autodiff.rows.chunks import Seeds, output_layers, sum_in_chunks
from onnx_autodiff.rows.masks import Masks
from onnx_autodiff.rows.packing import pack_rows


def with_rows_packed(program: Program, analysis: Analysis) -> Analysis:
    model, objective = program.model, program.objective
    if not (program.target.skips_rows and (twins := pack_rows(program, Masks(model, analysis.wrt)))):
        return analysis
    if objective.checkpoints:
        objective.checkpoints.update([twins[value] for value in objective.checkpoints if value in twins])
    return replace(analysis, activity=Activity(model, model.graph, analysis.wrt, objective.of))


def chunk_output_layers(
    program: Program, wrt: Collection[ir.Value], active: Container[ir.Value], seeds: Seeds
) -> Seeds:
    """Returns the seeds that the backward pass needs beside these."""
    if not program.target.skips_rows:
        return []
    masks = Masks(program.model, wrt)
    return [
        seed for layer in list(output_layers(program, masks)) for seed in sum_in_chunks(layer, masks, active, seeds)
    ]
