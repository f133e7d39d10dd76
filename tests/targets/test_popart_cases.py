"""The rules' table of cases, for PopART. Each is refused for a listed reason, or gives the default target's numbers."""

import re

import onnx
import pytest

import onnx_autodiff as ad
from onnx_autodiff.graph.scopes import operator_name
from onnx_autodiff.targets.popart.support import status
from tests.rules.cases import CASES
from tests.rules.test_cases import assert_same, forward, seeds_for, source, static_gradients
from tests.support.models import op_types, run
from tests.targets.support import narrowed

INDEXING = re.compile("Gather|Scatter|Trilu|ReverseSequence|Loss|Clip|LSTM|RoiPool")


def reason_to_refuse(case):
    model = source(case)
    names = [operator_name(node) for node in model.graph.node]
    if notes := [note for verdict, note in map(status, names) if verdict == "refused"]:
        return notes[0]
    if re.search("<to = 11>|CastLike", case.text):
        return "float64"
    if "Range" in names:
        return "depends on the data"
    sizes = [dim.dim_value for value in model.graph.input for dim in value.type.tensor_type.shape.dim]
    return "has no elements" if 0 in sizes or any(y.size == 0 for y in forward(case).values()) else None


def derive(case, fed_settings=False):
    """The model for PopART, once it has given the numbers that the rule tests verify."""
    seeds, model = seeds_for(case), source(case, fed_settings=fed_settings)
    derived = ad.grad(model, wrt=list(case.wrt), of=[name.removesuffix("_grad") for name in seeds], target="popart")
    onnx.checker.check_model(derived, full_check=True)
    assert_same(run(derived, narrowed(case.feeds(fed_settings) | seeds)), narrowed(static_gradients(case)))
    return derived


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_case(case):
    if reason := reason_to_refuse(case):
        with pytest.raises(ad.AutodiffError, match=reason) as refusal:
            ad.grad(source(case), wrt=list(case.wrt), target="popart")
        assert refusal.value.exit_code == 3
        return
    assert {status(name)[0] for name in op_types(derive(case))} == {"kept"}


@pytest.mark.parametrize(
    "case", [c for c in CASES if c.settings and INDEXING.search(c.text) and not reason_to_refuse(c)], ids=repr
)
def test_indices_fed_at_run_time(case):
    derive(case, fed_settings=True)
