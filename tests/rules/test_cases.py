"""Every case is verified against float64 differences with static shapes. Its other forms must give the same."""

import functools

import numpy as np
import onnx
import pytest

import onnx_autodiff as ad
from onnx_autodiff.graph.scopes import defined_in
from onnx_autodiff.prepare.pipeline import prepare
from onnx_autodiff.primitives import registry
from onnx_autodiff.shapes.facts import Kind, facts_of
from tests.rules.case import declare_outputs
from tests.rules.cases import CASES
from tests.support.models import nodes, random, run

each_case = pytest.mark.parametrize("case", CASES, ids=repr)


@functools.cache
def forward(case):
    return run(case.model(), case.feeds())


def source(case, shapes="static", fed_settings=False):
    return declare_outputs(case.model(shapes, fed_settings), forward(case), with_ranks=shapes != "unknown")


def seeds_for(case):
    return {f"{name}_grad": random(*y.shape, dtype=y.dtype) for name, y in forward(case).items() if y.dtype.kind == "f"}


def gradients(case, shapes="static", fed_settings=False):
    model = source(case, shapes, fed_settings)
    seeds = {name: random(*y.shape, dtype=y.dtype) for name, y in forward(case).items() if y.dtype.kind == "f"}
    derived = ad.grad(model, wrt=list(case.wrt), of=list(seeds))
    assert {node.domain for node in nodes(derived)} <= {"", *(node.domain for node in nodes(model))}
    if shapes != "unknown":
        onnx.checker.check_model(derived, full_check=True)
    results = run(derived, case.feeds(fed_settings), **{f"{name}_grad": seed for name, seed in seeds.items()})
    return {name: results[name] for name in (*forward(case), *(f"{name}_grad" for name in case.wrt))}


static_gradients = functools.cache(gradients)


def assert_same(actual, expected):
    for name, want in expected.items():
        np.testing.assert_allclose(actual[name], want, rtol=1e-4, atol=2e-5, strict=True, err_msg=name)


@each_case
def test_static_shapes_match_differences(case):
    ad.verify(source(case), wrt=list(case.wrt), data=case.feeds()).raise_for_failure()
    assert_same(static_gradients(case), forward(case))


@each_case
def test_symbolic_shapes(case):
    assert_same(gradients(case, "symbolic"), static_gradients(case))


@each_case
def test_unknown_rank(case):
    assert_same(gradients(case, "unknown"), static_gradients(case))


@pytest.mark.parametrize("case", [case for case in CASES if case.settings], ids=repr)
@pytest.mark.parametrize("shapes", ["static", "unknown"])
def test_settings_fed_at_run_time(case, shapes):
    assert_same(gradients(case, shapes, fed_settings=True), static_gradients(case))


@each_case
def test_general_lowerings_agree_with_the_guarded_ones(case, monkeypatch):
    expected = static_gradients(case)
    for primitive in list(registry.GUARDED):
        monkeypatch.setitem(registry.GUARDED, primitive, [])
    assert_same(gradients(case), expected)


@each_case
@pytest.mark.parametrize("shapes", ["static", "symbolic"])
def test_inferred_shapes_are_true(case, shapes):
    arrays, sizes = {**case.feeds(), **forward(case)}, {}
    for value in defined_in(prepare(source(case, shapes)).graph):
        facts = facts_of(value)
        if value.name in arrays and facts.kind is Kind.TENSOR:
            assert facts.dtype.numpy() == arrays[value.name].dtype
            assert facts.rank in (None, arrays[value.name].ndim)
            for dim, size in zip(facts.shape or (), arrays[value.name].shape):
                assert (dim if isinstance(dim, int) else sizes.setdefault(dim, size)) == size
