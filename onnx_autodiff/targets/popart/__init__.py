"""The target for Graphcore's IPUs: opset 11, static shapes, and only what PopART's importer accepts."""

from __future__ import annotations

from onnx_autodiff.errors import Blocker
from onnx_autodiff.passes.dce import erase_dead_code
from onnx_autodiff.passes.identities import remove_identities
from onnx_autodiff.targets.onnxruntime.pitfalls import avoid_pitfalls
from onnx_autodiff.targets.popart import tidy
from onnx_autodiff.targets.popart.admission import admit
from onnx_autodiff.targets.popart.conformance import violations
from onnx_autodiff.targets.popart.downgrade import downgrade, relabel
from onnx_autodiff.targets.popart.legalize import legalize
from onnx_autodiff.targets.popart.limits import OPSET
from onnx_autodiff.targets.popart.narrow import narrow_feeds, narrow_integers
from onnx_autodiff.targets.popart.refusals import REMEDY, TITLE, note_operators, refuse_what_is_left
from onnx_autodiff.targets.popart.registry import FORMS
from onnx_autodiff.targets.popart.support import status
from onnx_autodiff.targets.target import Target

TARGET = Target(
    TITLE,
    opset=OPSET,
    admit=[admit],
    before=[tidy.drop_empty_inputs, note_operators],
    forms=FORMS,
    lower=legalize,
    after=[
        erase_dead_code,
        refuse_what_is_left,
        avoid_pitfalls,  # `verify` runs the result on onnxruntime.
        tidy.plain_constants,
        tidy.compact_constants,
        remove_identities,
        tidy.separate_outputs,
        downgrade,
        narrow_integers,
        refuse_what_is_left,
        tidy.copy_constants_into_branches,
        tidy.merge_constants,
        tidy.hoist_masks,
        erase_dead_code,
        tidy.name_and_declare,
        relabel,
    ],
    violations=lambda model: [Blocker(v.node, v.operator, v.place, v.reason, REMEDY) for v in violations(model)],
    status=status,
    fed=narrow_feeds,
    is_for_ipus=True,
    caveat=(
        "proved by conformance to the importer's limits and by equal numbers on onnxruntime, not on PopART or an IPU"
    ),
    keeps_marks=False,
)
