"""The rules' table of cases, for PopART. Each is refused for a listed reason, or gives the default target's numbers."""

import re

import pytest

import onnx_autodiff as ad
from onnx_autodiff.graph.scopes import operator_name
from onnx_autodiff.targets.popart.support import status
from tests.rules.cases import CASES
from tests.rules.test_cases import forward, source
from tests.support.models import op_types
from tests.targets.support import assert_same_as_default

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


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_case(case):
    if reason := reason_to_refuse(case):
        with pytest.raises(ad.AutodiffError, match=reason) as refusal:
            ad.grad(source(case), wrt=list(case.wrt), target="popart")
        assert refusal.value.exit_code == 3
        return
    derived = assert_same_as_default(source(case), case.feeds(), wrt=list(case.wrt))
    assert all(status(name)[0] == "kept" for name in op_types(derived))


@pytest.mark.parametrize(
    "case", [c for c in CASES if c.settings and INDEXING.search(c.text) and not reason_to_refuse(c)], ids=repr
)
def test_indices_fed_at_run_time(case):
    assert_same_as_default(source(case, fed_settings=True), case.feeds(fed_settings=True), wrt=list(case.wrt))
