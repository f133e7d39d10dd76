"""Writing for each opset. A model gives the numbers that the rule tests verify, or is refused by name."""

import re

import numpy as np
import onnx
import pytest

import onnx_autodiff as ad
from onnx_autodiff.graph.schemas import NEWEST_OPSET
from tests.engine.programs import COUNTS, Program
from tests.rules.cases import CASES
from tests.rules.test_cases import assert_same, results_of, seeds_for, source, static_gradients
from tests.support.command import assert_refuses, succeeds
from tests.support.differences import assert_matches_differences
from tests.support.models import EXAMPLES, as_proto, linear, op_types, parse, random, run, write
from tests.support.sampling import sampled
from tests.targets.steps import PROBLEMS

OPSETS = range(11, NEWEST_OPSET + 1)
# What we have no form for, and the opset that brought it. Each is in the source: what we add is never the cause.
LATER = {
    "Einsum|batch_dims": 12,
    "Sequence(?!Map)": 13,  # Their gradients carry sequences through Loops.
    "Optional": 15,
    "DFT|STFT": 17,
    "CenterCropPad|Col2Im|LpPool.*(ceil_mode|dilations)|antialias|not_larger|not_smaller": 18,
    "AveragePool.*dilations|wrap|_symmetric": 19,
    "AffineGrid": 20,
    "TensorScatter": 24,
    "CumProd": 26,
    "SpaceToDepth.*CRD": 28,
}
LAST = {"GlobalLpPool|MaxRoiPool": 21, "Swish<": 24, "QuantizeLinear|DequantizeLinear|Optional": 27}  # For onnxruntime


def opset_of(model):
    return {entry.domain: entry.version for entry in as_proto(model).opset_import}[""]


def assert_right_or_refused(case, opset, shapes="symbolic"):
    of = [name.removesuffix("_grad") for name in seeds_for(case)]
    try:
        derived = ad.grad(source(case, shapes), wrt=list(case.wrt), of=of, opset=opset)
    except ad.NotDifferentiableError as refusal:
        since, until = (
            [n for words, n in table.items() if re.search(words, case.text, re.S)] for table in (LATER, LAST)
        )
        assert not max(since, default=11) <= opset <= min(until, default=NEWEST_OPSET)
        assert all(blocker.node.split("_")[0] in case.text for blocker in refusal.blockers)
        return
    assert opset_of(derived) == opset
    if shapes != "unknown":
        onnx.checker.check_model(derived, full_check=True)
    assert_same(results_of(derived, case), static_gradients(case))


@sampled("case", CASES, ids=repr)
def test_rule_case_at_the_oldest_opset(case):
    assert_right_or_refused(case, 11)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", CASES, ids=repr)
def test_rule_case_at_every_later_opset(case):
    for opset in OPSETS[1:]:
        assert_right_or_refused(case, opset)
    assert_right_or_refused(case, 17, "unknown")


@pytest.mark.parametrize("name", PROBLEMS)
def test_a_step_is_the_same_at_the_oldest_opset(name):
    problem = PROBLEMS[name]
    usual, feeds = problem.step("onnxruntime")
    oldest = as_proto(ad.grad(problem.source, opset=11, **problem.settings))
    onnx.checker.check_model(oldest, full_check=True)
    assert (opset_of(oldest), oldest.ir_version) == (11, 6)
    assert_same(run(oldest, feeds), run(usual, feeds))


@sampled("seed", range(18))
def test_control_flow_with_flat_tapes(seed):
    """These programs hold sequences, which opset 12 cannot carry. OpenVINO's target tapes in the same way."""
    feeds = {"x": random(2, dtype=np.float64), "w": random(2, seed=1, dtype=np.float64), **COUNTS}
    assert_matches_differences(parse(Program(seed).text()), feeds, target="openvino")


def test_a_value_that_grows_is_taped_at_opset_11():
    text = """g (float[n] x) => (float[m] y) { y = Loop(trips, on, x) <body = b (int64 i, bool c, float[k] s) =>
        (bool d, float[l] t) { d = Identity(c)  u = Sin(s)  t = Concat<axis = 0>(u, s) }> }"""
    model = parse(text, 11, trips=3, on=True)
    ad.verify(model, derived := ad.grad(model, opset=11)).raise_for_failure()
    assert "SequenceAt" in op_types(ad.grad(model)) and "SequenceAt" not in op_types(derived)


@pytest.mark.parametrize(("given", "written", "ir_version"), [(9, 17, 8), (17, 17, 8), (19, 19, 9), (23, 23, 11)])
@pytest.mark.parametrize("transform", [ad.grad, ad.jvp, ad.hvp, ad.jacobian])
def test_the_default_is_the_source_s_opset(transform, given, written, ir_version):
    derived = transform(linear(opset=given), **({"loss": "mse"} if transform is ad.hvp else {}))
    assert (opset_of(derived), derived.ir_version, len(derived.opset_import)) == (written, ir_version, 1)


def test_a_function_needs_ir_version_8():
    text = """g (float[n] x) => (float[n] y) { y = local.F(x) }
        <domain: "local", opset_import: ["" : 21]> F (a) => (b) { b = Gelu(a) }"""
    derived = ad.grad(model := parse(text), opset=11)
    onnx.checker.check_model(derived, full_check=True)
    assert derived.ir_version == 8 and set(map(opset_of, derived.functions)) == {11}
    ad.verify(model, derived).raise_for_failure()


@pytest.mark.parametrize("shape", [(2, 3), (0, 3), (2, 0), (0, 0)])
def test_a_size_of_zero_stays_zero_without_allowzero(shape):
    model = parse("g (float[a, b] x, int64[3] s) => (float[c, d, e] y) { y = Reshape<allowzero = 1>(x, s) }")
    x, sizes = random(*shape), (shape[1], 1, shape[0])
    results = run(ad.grad(model, opset=13), x=x, s=sizes, y_grad=x.reshape(sizes))
    assert_same(results, {"y": x.reshape(sizes), "x_grad": x})


@pytest.mark.parametrize("count", [0, 1, 2, 7, 64])
def test_a_sum_by_sorting_keeps_each_row_s_nan_and_rounding_to_itself(count):
    model = parse("g (float[4, 2] x, int64[n] i) => (float[n, 2] y) { y = Gather(x, i) }", 11)
    indices, seed = np.arange(count) ** 2 % 7 - 4, random(count, 2)
    seed[indices == -4] *= 1e20
    seed[indices == -3, 0] = np.nan
    np.add.at(expected := np.zeros((4, 2), np.float32), indices, seed)
    assert_same(run(ad.grad(model, opset=11), x=random(4, 2), i=indices, y_grad=seed), {"x_grad": expected})


@pytest.mark.parametrize("operator", ["Sum", "Max", "Mean", "L2", "LogSumExp"])
@pytest.mark.parametrize(("keeps", "is_idle"), [(0, 0), (0, 1), (1, 0)])
def test_axes_that_come_at_run_time(operator, keeps, is_idle):
    node = f"y = Reduce{operator}<keepdims = {keeps}, noop_with_empty_axes = {is_idle}>(x, axes)"
    model = parse(f"g (float[a, b, c] x, int64[k] axes) => (float[] y) {{ {node} }}")
    oldest, usual = ad.grad(model, opset=11), ad.grad(model)
    for axes in ([], [-1], [2, 0]):
        feeds = {"x": random(2, 3, 4), "axes": np.int64(axes)}
        feeds["y_grad"] = run(model, feeds)["y"]
        assert_same(run(oldest, feeds), run(usual, feeds))


@pytest.mark.parametrize(
    ("types", "nodes", "x"),
    [
        (
            "float[1, 1, 5, 5]",
            f"y = {pool}<kernel_shape = [2, 2], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(x)",
            random(1, 1, 5, 5),
        )
        for pool in ("MaxPool", "AveragePool")
    ]
    + [
        ("double[2, 3]", "y = MatMul(x, square)", random(2, 3, dtype=np.float64)),
        ("float16[1]", "y = Pow(x, odd)", np.float16([-1])),
        ("float[2]", "y = Unsqueeze(x, none)", random(2)),
    ],
)
def test_what_opset_11_would_change_or_cannot_run(types, nodes, x):
    stored = {"square": random(3, 3, dtype=np.float64), "odd": 2049, "none": np.int64([])}
    model = parse(f"g ({types} x) => ({types.partition('[')[0]}[] y) {{ {nodes} }}", 22, **stored)
    feeds = {"x": x, "y_grad": (y := run(model, x=x)["y"])}
    results = run(ad.grad(model, wrt="x", opset=11), feeds)
    assert_same(results, run(ad.grad(model, wrt="x"), feeds) | {"y": y})


def test_a_refusal_names_the_node_and_the_opset_that_would_do(tmp_path):
    text = 'g (float[n, 4] x) => (float[n, 6] y) { [edge] y = Pad<mode = "wrap">(x, pads) }'
    path = write(parse(text, pads=[0, 1, 0, 1]), tmp_path / "m.onnx")
    error = assert_refuses(tmp_path, "Pad node 'edge'", "grad", path, "--opset", "17", code=3)
    assert "opset 17 lacks its mode wrap. Give --opset 19 or later" in error


def test_a_loss_from_a_later_opset_raises_the_result_only_as_far_as_it_needs(tmp_path):
    def summary_and_opset(nodes):
        loss = parse(f"g (float[n, 32] y) => (float[n, m] l) {{ {nodes} }}", 23, pads=[0, 1, 0, 1])
        files = write(linear(opset=17), tmp_path / "m.onnx"), write(loss, tmp_path / "loss.onnx")
        done = succeeds("grad", files[0], "--loss", files[1], "-o", tmp_path / "g.onnx", "--verify")
        return "written at opset" in done.out, opset_of(tmp_path / "g.onnx")

    assert summary_and_opset("l = Mish(y)") == (False, 17)
    assert summary_and_opset('l = Pad<mode = "wrap">(y, pads)') == (True, 19)


def test_popart_has_only_its_own_opset():
    with pytest.raises(ad.UsageError, match="only opset 11"):
        ad.grad(EXAMPLES / "mlp.onnx", target="popart", dim={"batch": 2}, opset=13)
