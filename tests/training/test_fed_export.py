"""`export --weights inputs` gives a model that, when it is fed a state, computes what that state's export does."""

import numpy as np
import onnx
import pytest
import safetensors.numpy

import onnx_autodiff as ad
from onnx_autodiff.graph.tensors import all_tensors
from tests.runtime.problems import with_modes
from tests.support.command import assert_refuses, succeeds
from tests.support.models import input_names, linear, parse, random, run, write
from tests.training.loop import Steps, batch, mlp
from tests.training.test_export import HEAD, SOURCES, TARGET, X
from tests.training.test_lora import INTEGER_LAYERS, LAYERS


def overridable(source, name="w"):
    source.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2]))
    return source


def assert_predicts_as_the_export(source, data, atol=1e-5, **options):
    """The model is exported from the starting state, so nothing that it stores can stand in for the trained one."""
    steps = Steps(source, **{"loss": "mse", "optimizer": "adam"} | options)
    fed, start = ad.export(source, steps.state, weights="inputs"), ad.export(source, steps.state)
    for sign in (1, -1) * 6:
        steps(0.02, **data | {"x": sign * data["x"]})
    onnx.checker.check_model(fed, full_check=True)
    assert fed.opset_import == source.opset_import
    trained = {name: x for name, x in steps.state.items() if "exp_avg" not in name and "optimizer." not in name}
    assert set(input_names(fed)) == {"x", *trained}
    for x in (data["x"], -data["x"]):
        found, expected = run(fed, trained, x=x), run(ad.export(source, steps.state), x=x)
        assert found.keys() == expected.keys()
        for name in expected:
            np.testing.assert_allclose(found[name], expected[name], atol=atol, rtol=0, strict=True)
        assert abs(found["y"] - run(start, x=x)["y"]).max() > 10 * atol


PLACES = {
    **SOURCES,
    "also an input": overridable(parse(f"{HEAD} {{ y = Mul(x, w) }}", w=random(2))),
    "IR version 3": overridable(parse(f"{HEAD} {{ y = Mul(x, w) }}", 8, 3, w=random(2))),
    "named like a port": parse(f"{HEAD} {{ target2 = Tanh(x)  y = Mul(target2, target) }}", target=random(2)),
    "attribute of a call": parse(f"""{HEAD} {{
        h = local.F<w = float[2] {{1, 2}}>(x)  y = local.F<w = float[2] {{3, 4}}>(h) }}
        <domain: "local", opset_import: ["" : 21]>
        F <w> (a) => (b) {{ c = Constant<value: tensor = @w>()  b = Mul(a, c) }}"""),
    "in a loop": parse(f"""{HEAD} <int64 n = {{3}}, bool go = {{1}}> {{ y = Loop(n, go, x) <body =
        b (int64 i, bool c, float[N, 2] h) => (bool d, float[N, 2] t) <float[2] w = {{1, 2}}> {{
            d = Identity(c)  m = Mul(h, w)  t = Tanh(m) }}> }}"""),
}


@pytest.mark.parametrize("source", PLACES.values(), ids=PLACES)
def test_wherever_the_source_stores_a_weight(source):
    assert_predicts_as_the_export(source, {"x": X, "target": TARGET})


@pytest.mark.parametrize("wrt", ["@weights", "*intercepts"])
def test_a_linear_classifier_keeps_its_labels(wrt):
    source = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 15, "ai.onnx.ml" : 1]>
        g (float[N, 2] x) => (int64[N] label, float[N, 3] y) {
            label, y = ai.onnx.ml.LinearClassifier<classlabels_ints = [7, 8, 9], post_transform = "SOFTMAX",
                coefficients = [1.0, 2.0, -3.0, 1.0, 0.5, -1.0], intercepts = [0.0, 1.0, 0.5]>(x) }""")
    assert_predicts_as_the_export(source, {"x": X, "target": random(5, 3)}, wrt=wrt)


def test_untied_weights():
    source = parse(f"{HEAD} {{ h = Add(x, b)  t = Tanh(h)  y = Add(t, b) }}", b=np.zeros(2, np.float32))
    assert_predicts_as_the_export(source, {"x": X, "target": TARGET}, untie="@weights")


def test_running_statistics_and_dropout():
    assert_predicts_as_the_export(with_modes(), {"x": random(8, 4), "target": random(8, 3)})


@pytest.mark.parametrize("options", [{}, {"lora": "w1"}], ids=["weights", "adapters"])
def test_float16_takes_the_float32_state(options):
    assert_predicts_as_the_export(mlp(np.float16), batch(0, dtype=np.float16), atol=3e-3, **options)


@pytest.mark.parametrize(("nodes", "shape", "stored", "_"), LAYERS.values(), ids=LAYERS)
def test_adapters(nodes, shape, stored, _):
    source = parse(f"g (float{list(shape)} x) => (float[{', '.join('?' * len(shape))}] y) {{ {nodes} }}", 11, **stored)
    data = {"x": random(*shape), "target": 0 * run(source, x=random(*shape))["y"]}
    assert_predicts_as_the_export(source, data, atol=1e-4, lora=next(iter(stored)), lora_rank=2, lora_alpha=3)


@pytest.mark.parametrize(("nodes", "levels", "shape", "_"), INTEGER_LAYERS.values(), ids=INTEGER_LAYERS)
def test_adapters_on_integers(nodes, levels, shape, _):
    text = f"g (float{list(shape)} x) => (float[{', '.join('?' * len(shape))}] y) {{ {nodes} }}"
    source = parse(text, w_quantized=levels.astype(np.uint8), s=np.float32(0.01))
    data = {"x": random(*shape), "target": 0 * run(source, x=random(*shape))["y"]}
    assert_predicts_as_the_export(source, data, lora="w")


@pytest.mark.parametrize(("wrt", "stored", "files"), [("w", ["b"], 1), ("b", ["w"], 2), ("@weights", [], 1)])
def test_only_the_frozen_tensors_are_written(wrt, stored, files, tmp_path):
    source, state = write(linear(), tmp_path / "source.onnx", "weights"), tmp_path / "step.state.safetensors"
    succeeds("grad", source, "--loss=mse", "--optimizer=adam", "--wrt", wrt, "-o", tmp_path / "step.onnx")
    written = succeeds("export", source, state, "--weights=inputs", "-o", tmp_path / "fed.onnx", "--json").json
    assert len(written["files"]) == files
    assert [tensor.name for tensor in all_tensors(ad.load(tmp_path / "fed.onnx"))] == stored
    arrays, x = safetensors.numpy.load_file(state), random(3, 16)
    found = run(tmp_path / "fed.onnx", {name: arrays[name] for name in written["replaced"]}, x=x)
    np.testing.assert_allclose(found["y"], run(source, x=x)["y"], atol=1e-6)
    assert_refuses(tmp_path, "one of embedded, inputs", "export", source, state, "--weights=x", "-o", tmp_path / "no")
