"""The target for WebGPU, on the CPU: it gives the usual numbers, and by the tables it stays on the device."""

import numpy as np
import onnx
import pytest

import onnx_autodiff as ad
from onnx_autodiff.targets.webgpu import scatters
from tests.rules.cases import CASES
from tests.rules.test_cases import assert_same, results_of, seeds_for, source, static_gradients
from tests.support.models import as_proto, op_types, parse, random, run
from tests.support.sampling import sampled
from tests.targets.steps import PROBLEMS

each_problem = pytest.mark.parametrize("name", PROBLEMS)


@sampled("case", CASES, ids=repr)
def test_case(case):
    of = [name.removesuffix("_grad") for name in seeds_for(case)]
    derived = ad.grad(source(case, "symbolic"), wrt=list(case.wrt), of=of, target="webgpu")
    onnx.checker.check_model(as_proto(derived), full_check=True)
    assert_same(results_of(derived, case), static_gradients(case))


@each_problem
def test_a_step_is_the_default_targets(name):
    assert_same(run(*PROBLEMS[name].step("webgpu")), run(*PROBLEMS[name].step("onnxruntime")))


@each_problem
def test_by_the_tables_no_added_float_node_falls_back(name):
    """But for the scatter in the branch for large batches, which JSEP lacks."""
    report = ad.inspect(PROBLEMS[name].source, target="webgpu", **PROBLEMS[name].settings)
    added = {(f.runtime, f.operator) for f in report.fallbacks if f.added and f.reason != "no kernel for int64"}
    assert not report.blockers
    assert added <= {("JSEP", "ScatterElements")}


@pytest.mark.parametrize("name", ["small vocabulary", "large vocabulary", "images"])
def test_the_branch_for_large_batches(name, monkeypatch):
    monkeypatch.setattr(scatters, "_MOST_COMPARED", 1)
    assert_same(run(*PROBLEMS[name].step("webgpu")), run(*PROBLEMS[name].step("onnxruntime")))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_step_that_is_not_finite_changes_nothing(bad):
    model, feeds = PROBLEMS["adamw"].step("webgpu")
    results = run(model, feeds | {"target": np.full_like(feeds["target"], bad)})
    assert "If" not in op_types(model)
    assert not results["step_applied"]
    assert_same(results, {f"{name}_next": x for name, x in feeds.items() if f"{name}_next" in results})


def test_an_infinite_gradient_that_is_discarded_spoils_no_other_row():
    model = parse("g (float[3] x) => (float[3] y) { r = Relu(x)  p = Gather(r, at)  y = Sqrt(p) }", at=[0, 2, 2])
    results = run(ad.grad(model, target="webgpu"), x=np.float32([-1, 1, 4]), y_grad=np.ones(3, np.float32))
    np.testing.assert_array_equal(results["x_grad"], [0, 0, 0.5])


def test_the_first_of_equal_elements_takes_a_pools_gradient():
    model = parse("g (float[1, 1, n] x) => (float[1, 1, m] y) { y = MaxPool<kernel_shape = [3], pads = [1, 1]>(x) }")
    results = run(ad.grad(model, target="webgpu"), x=np.float32([[[-2, -2, -2, -1]]]), y_grad=np.ones((1, 1, 4), "f"))
    np.testing.assert_array_equal(results["x_grad"], [[[2, 0, 0, 2]]])


def test_a_loop_is_unrolled_if_its_trips_are_known():
    assert "Loop" not in op_types(PROBLEMS["recurrent"].step("webgpu")[0])


def test_the_opset_is_one_that_both_providers_have_unless_it_is_chosen():
    model = parse("g (float[n, 3] x) => (float[n, 3] y) { y = RMSNormalization(x, w) }", 23, 11, w=random(3))
    written = (as_proto(ad.grad(model, target="webgpu", opset=opset)).opset_import[0].version for opset in (None, 23))
    assert list(written) == [21, 23]
