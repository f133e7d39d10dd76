"""Each supported opset gives the source's own outputs, and the right gradient."""

import numpy as np
import onnx
import pytest

import onnx_autodiff as ad
from onnx_autodiff.graph.schemas import NEWEST_OPSET, OLDEST_OPSET
from tests.support.models import parse, random, run

CONSTANTS = {
    "zero": np.int64([0]),
    "one": np.int64([1]),
    "three": np.int64([3]),
    "pads": np.int64([0, 1, 0, 0, 0, 2]),
    "sizes": np.int64([1, 3]),
    "low": np.float32(-0.5),
    "scales": np.float32([1, 1, 2]),
    "no_region": np.float32([]),
    "gain": random(4),
    "variance": np.float32([1, 2, 3, 4]),
}
NEAREST = 'coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"'

# Each step, as it is written from each opset on. All keep the rank at 3.
STEPS = [
    {7: "{y} = BatchNormalization({x}, gain, gain, gain, variance)"},
    {7: "{y} = Clip<min = -0.5>({x})", 11: "{y} = Clip({x}, low)"},
    {7: "{y} = Dropout<ratio = 0.3>({x})", 12: "{y} = Dropout({x})"},
    {7: "rest, {y} = Split<axis = 1, split = [1, 3]>({x})", 13: "rest, {y} = Split<axis = 1>({x}, sizes)"},
    {7: "{y} = Pad<pads = [0, 1, 0, 0, 0, 2]>({x})", 11: "{y} = Pad({x}, pads)"},
    {7: "{y} = Slice<starts = [0], ends = [3], axes = [1]>({x})", 10: "{y} = Slice({x}, zero, three, one)"},
    {
        7: "{y} = Upsample<scales = [1.0, 1.0, 2.0]>({x})",
        9: "{y} = Upsample({x}, scales)",
        10: "{y} = Resize({x}, scales)",
        11: f"{{y}} = Resize<{NEAREST}>({{x}}, no_region, scales)",
    },
    {7: "{y} = Softmax<axis = 1>({x})"},  # Over all the trailing axes until opset 13.
    {
        7: "s = ReduceSum<axes = [1]>({x})  {y} = Mul(s, {x})",
        13: "s = ReduceSum({x}, one)  {y} = Mul(s, {x})",
    },
    {
        7: "m = ReduceMean<axes = [1]>({x})  {y} = Sub({x}, m)",
        18: "m = ReduceMean({x}, one)  {y} = Sub({x}, m)",
    },
    {
        7: "u = Unsqueeze<axes = [1]>({x})  {y} = Squeeze<axes = [1]>(u)",
        13: "u = Unsqueeze({x}, one)  {y} = Squeeze(u, one)",
    },
]


def chain(opset):
    forms = (step[max(since for since in step if since <= opset)] for step in STEPS)
    return "  ".join(form.format(x=f"v{i}", y=f"v{i + 1}") for i, form in enumerate(forms))


def assert_upgrades(model, opset):
    derived, x = ad.grad(model, wrt="v0"), random(2, 4, 5)
    onnx.checker.check_model(derived, full_check=True)
    assert {entry.domain: entry.version for entry in derived.opset_import}[""] == max(opset, 17)
    ((name, y),) = run(model, v0=x).items()
    np.testing.assert_allclose(run(derived, {"v0": x, f"{name}_grad": y})[name], y, atol=1e-7)
    ad.verify(model, derived).raise_for_failure()


@pytest.mark.parametrize("opset", range(OLDEST_OPSET, NEWEST_OPSET + 1))
def test_main_graph(opset):
    text = f"g (float[n, 4, 5] v0) => (float[n, 3, 14] v{len(STEPS)}) {{ {chain(opset)} }}"
    assert_upgrades(parse(text, opset, **CONSTANTS), opset)


@pytest.mark.parametrize("opset", [11, 12, 17])
def test_inside_a_function_inside_a_branch(opset):
    last, names = f"v{len(STEPS)}", ", ".join(CONSTANTS)
    text = f"""g (float[n, 4, 5] v0) => (float[n, 3, 14] y) {{ y = If(flag) <
            then_branch = t () => (float[n, 3, 14] p) {{ p = local.F(v0, {names}) }},
            else_branch = e () => (float[n, 3, 14] {last}) {{ {chain(opset)} }}> }}
        <domain: "local", opset_import: ["" : {opset}]> F (v0, {names}) => ({last}) {{ {chain(opset)} }}"""
    for flag in (True, False):
        assert_upgrades(parse(text, opset, flag=flag, **CONSTANTS), opset)
