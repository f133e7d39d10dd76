"""The options of `grad`, and the model that it returns."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnx_autodiff as ad
from tests.support.models import (
    as_proto,
    assert_is_gradient_of_linear,
    input_names,
    linear,
    op_types,
    output_names,
    parse,
    random,
    run,
    session,
    write,
)

ONES = np.ones(2, np.float32)
X = np.float32([2, 3])


def shapes(values):
    return {v.name: [d.dim_param or d.dim_value for d in v.type.tensor_type.shape.dim] for v in values}


def test_each_kind_of_argument_is_left_unchanged(tmp_path):
    proto = linear()
    path = write(linear(), tmp_path / "m.onnx")
    loaded = ad.load(path)
    before = as_proto(loaded)
    for model, kind in ((proto, onnx.ModelProto), (path, ir.Model), (str(path), ir.Model), (loaded, ir.Model)):
        derived = ad.grad(model)
        assert isinstance(derived, kind)
        assert_is_gradient_of_linear(derived)
    assert (proto, as_proto(loaded)) == (linear(), before)


def test_inner_values_as_wrt_and_of():
    assert_is_gradient_of_linear(ad.grad(linear(), wrt=["z", "x", "w"]), ["z_grad", "x_grad", "w_grad"])
    x, z_grad = random(3, 16), random(3, 32)
    results = run(ad.grad(linear(), wrt="p", of="z", expose="p"), x=x, z_grad=z_grad)
    assert list(results) == ["y", "p", "p_grad"]
    np.testing.assert_array_equal(results["p_grad"], z_grad)
    np.testing.assert_allclose(results["p"], x @ random(16, 32) / 4, atol=1e-5)


def test_seeds_of_outputs_that_feed_each_other_add_up():
    model = parse(
        "g (float[2] x) => (float[2] a, float[2] b, int64[1] n) { a = Mul(x, x)  b = Mul(a, x)  n = Shape(x) }"
    )
    assert run(ad.grad(model), x=X, a_grad=ONES, b_grad=10 * ONES)["x_grad"].tolist() == [124, 276]
    assert run(ad.grad(model, of="a"), x=X, a_grad=ONES)["x_grad"].tolist() == [4, 6]


def test_a_scalar_output_is_its_own_loss_unless_named():
    model = parse("g (float[2] x) => (float y) { y = ReduceSumSquare<keepdims = 0>(x) }")
    assert run(ad.grad(model), x=X)["x_grad"].tolist() == [4, 6]
    assert run(ad.grad(model, of="y"), x=X, y_grad=np.float32(2))["x_grad"].tolist() == [8, 12]


def test_nothing_is_built_for_paths_that_nobody_asked_about():
    assert op_types(ad.grad(linear(), wrt="b")).count("Gemm") == 0
    assert op_types(ad.grad(linear(), wrt="w")).count("Gemm") == 1


def test_stop_gradient():
    model = parse("g (float[2] x) => (float[2] y) { a = Mul(x, x)  y = Mul(a, x) }")
    results = run(ad.grad(model, stop_gradient="a"), x=X, y_grad=ONES)
    assert (results["y"].tolist(), results["x_grad"].tolist()) == ([8, 27], [4, 9])


def test_allow_zero():
    model = parse("g (float[n] x, float[m] k) => (float[n] y) { [cut] f = Floor(k)  s = ReduceSum(f)  y = Mul(x, s) }")
    with pytest.raises(ad.NotDifferentiableError, match=r"Floor node 'cut' in the main graph.*--allow-zero"):
        ad.grad(model, wrt=["x", "k"])
    with pytest.warns(ad.AutodiffWarning):
        derived = ad.grad(model, wrt=["x", "k"], allow_zero=True)
    results = run(derived, x=X, k=np.float32([1.5, 2.5, 0]), y_grad=ONES)
    assert (results["x_grad"].tolist(), results["k_grad"].tolist()) == ([3, 3], [0, 0, 0])


def test_straight_through():
    model = parse("g (float[2] x) => (float[2] y) { r = Round(x)  y = Mul(r, r) }")
    with pytest.raises(ad.NotDifferentiableError, match="--straight-through"):
        ad.grad(model)
    assert run(ad.grad(model, straight_through=True), x=X + 0.2, y_grad=ONES)["x_grad"].tolist() == [4, 6]


def test_weights_as_inputs(tmp_path):
    derived = ad.grad(write(linear(), tmp_path / "m.onnx", "m.data"), weights="inputs", freeze="b")
    assert input_names(derived) == ["x", "w", "y_grad"]
    path, state_file = ad.save(derived, tmp_path / "out.onnx")
    assert state_file.name == "out.state.safetensors"
    proto = as_proto(derived)
    for state in (ad.initial_state(derived), ad.initial_state(path), ad.initial_state(proto, source=linear())):
        assert_is_gradient_of_linear(path, ["w_grad"], **state)


@pytest.mark.parametrize(("options", "size"), [({}, "n"), ({"dim": "n=3"}, 3), ({"input_shape": "x:3,16"}, 3)])
def test_sizes(options, size):
    derived = ad.grad(linear(), wrt="x", **options)
    assert shapes(derived.graph.input) == {"x": [size, 16], "y_grad": [size, 32]}
    assert shapes(derived.graph.output) == {"y": [size, 32], "x_grad": [size, 16]}
    assert_is_gradient_of_linear(derived, ["x_grad"])


def test_an_input_whose_name_holds_a_colon():
    model = parse('g (float[a, b] "input:0") => (float[a, b] y) { y = Sin("input:0") }')
    assert shapes(ad.grad(model, input_shape="input:0:2,3").graph.input) == {"input:0": [2, 3], "y_grad": [2, 3]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim": "n"}, "takes NAME=N"),
        ({"dim": "n=-1"}, "takes NAME=N"),
        ({"dim": "batch=2"}, "The named ones: n"),
        ({"dim": "n=2", "input_shape": "x:3,16"}, "both as 2 and as 3"),
        ({"input_shape": "x=3,16"}, "takes NAME:SIZES"),
        ({"input_shape": "z:3,16"}, "no input 'z'"),
        ({"input_shape": "x:3,17"}, "does not fit"),
        ({"input_shape": "x:16"}, "does not fit"),
        ({"stop_gradient": "y"}, "both differentiated and stopped"),
        ({"weights": "outside"}, "one of embedded, inputs"),
        ({"stitch": "never"}, "recompute-minimal"),
        ({"target": "abacus"}, "one of onnxruntime, webgpu, openvino, popart"),
        ({"wrt": [3]}, "list of strings"),
        ({"by": "x"}, "no option 'by'"),
    ],
    ids=str,
)
def test_bad_options(options, message):
    with pytest.raises(ad.UsageError, match=message):
        ad.grad(linear(), **options)


@pytest.mark.parametrize("declared", ["n, 2", "?, 2", '"?", 2', '"None", 2'])
@pytest.mark.parametrize("rows", [(3, 3), (1, 3), (3, 1), (1, 0)])
def test_a_dimension_that_broadcasts_at_run_time(declared, rows):
    other = declared.replace("n,", "m,")
    derived = ad.grad(parse(f"g (float[{declared}] a, float[{other}] b) => (float[?, 2] y) {{ y = Mul(a, b) }}"))
    a, b = random(rows[0], 2), random(rows[1], 2, seed=1)
    g = random(*(a * b).shape, seed=2)
    results = run(derived, a=a, b=b, y_grad=g)
    for name, x, full in (("a_grad", a, g * b), ("b_grad", b, g * a)):
        np.testing.assert_allclose(
            results[name], full.sum(0, keepdims=True) if len(x) == 1 else full, 1e-5, strict=True
        )


def test_names_that_are_taken():
    model = parse("g (float[2] x, float[2] x_grad) => (float[2] y) { y_grad = Mul(x, x_grad)  y = Neg(y_grad) }")
    derived = ad.grad(model, wrt="x")
    assert (input_names(derived), output_names(derived)) == (["x", "x_grad", "y_grad"], ["y", "x_grad2"])
    assert run(derived, x=ONES, x_grad=X, y_grad=ONES)["x_grad2"].tolist() == [-2, -3]


def test_metadata():
    derived = ad.grad(linear(), wrt="[b]", weights="inputs")
    record = json.loads({entry.key: entry.value for entry in derived.metadata_props}["onnx_autodiff"])
    (transform,) = record["transforms"]
    assert (record["format"], transform["name"], transform["options"]["wrt"]) == (2, "grad", ["b"])
    assert [(port["name"], port["role"], port["value"]) for port in (*transform["inputs"], *transform["outputs"])] == [
        ("b", "weight", "b"),
        ("y_grad", "seed", "y"),
        ("b_grad", "gradient", "b"),
    ]


def test_one_refusal_lists_every_blocker():
    model = parse(
        """g (bool c, float[2] x) => (float[2] y) {
        [first] a = local.Secret(x)
        [guard] b = If(c) <then_branch = t () => (float[2] p) { [second] p = local.Other(x) },
                           else_branch = e () => (float[2] q) { q = Sin(x) }>
        d = local.F(x)  [harmless] e = local.Secret(k)  y = Sum(a, b, d, e, x) }
        <domain: "local", opset_import: ["" : 21, "local" : 1]> F (i) => (o) { [third] o = local.Secret(i) }""",
        k=ONES,
    )
    with pytest.raises(ad.NotDifferentiableError) as raised:
        ad.grad(model, wrt="x")
    assert {blocker.node: blocker.place for blocker in raised.value.blockers} == {
        "first": "the main graph",
        "second": "then_branch of If 'guard'",
        "third": "function 'F'",
    }
    assert str(raised.value).count("--stop-gradient") == 3
    assert ad.inspect(model, wrt="x").blockers == list(raised.value.blockers)


def test_an_unknown_operator_that_holds_a_subgraph():
    model = parse(
        """g (float[2] x, float[2] k) => (float[2] y) {
        [search] a = local.Search(k) <body = b (float[2] s) => (float[2] t) { u = Mul(s, k)  t = Sin(u) }>
        y = Mul(a, x) }"""
    )
    assert op_types(ad.grad(model, wrt="x")).count("Sin") == 1
    with pytest.raises(ad.NotDifferentiableError, match="Search node 'search'"):
        ad.grad(model, wrt="k")


def test_an_embedding_with_20000_equal_indices_is_exact_on_two_threads():
    model = parse("g (int64[b, t] ids) => (float[b, t, 64] y) { y = Gather(table, ids) }", table=random(10, 64))
    loaded, expected = session(ad.grad(model), threads=2), np.zeros((10, 64), np.float32)
    expected[7] = 20_000
    for _ in range(5):
        feeds = {"ids": np.full((100, 200), 7), "y_grad": np.ones((100, 200, 64), np.float32)}
        np.testing.assert_array_equal(loaded.run(["table_grad"], feeds)[0], expected)
