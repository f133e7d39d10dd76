"""`--dtype`, `--free-batch` and `--input`."""

import math

import numpy as np
import pytest
import scipy.special

import onnx_autodiff as ad
from tests.support.models import EXAMPLES, input_names, parse, random, run

X = np.concatenate([np.linspace(-7, 7, 1001), [1e-9, -40, 40]])
FUNCTIONS = {
    "Erf": (scipy.special.erf, X),
    "Gelu": (lambda x: x * scipy.special.ndtr(x), X),
    "Softplus": (lambda x: np.logaddexp(x, 0), X),
    "Sigmoid": (scipy.special.expit, X),
    **{name: (getattr(np, name.lower()), X) for name in ("Cos", "Sinh", "Cosh", "Tanh")},
    "Tan": (np.tan, X / 30),
    **{f"A{name}": (getattr(np, f"arc{name}"), X) for name in ("tan", "sinh")},
    **{f"A{name}": (getattr(np, f"arc{name}"), np.linspace(-1, 1, 99)) for name in ("sin", "cos")},
    "Atanh": (np.arctanh, X / 41),
    "Acosh": (np.arccosh, np.abs(X) + 1),
}


@pytest.mark.parametrize("operator", FUNCTIONS)
def test_special_functions_keep_their_digits(operator):
    (function, x), model = FUNCTIONS[operator], parse(f"g (float[n] x) => (float[n] y) {{ y = {operator}(x) }}")
    got = run(ad.grad(model, dtype="float64"), x=x, y_grad=x)["y"]
    np.testing.assert_allclose(got, function(x), rtol=1e-13, atol=1e-13)


@pytest.mark.parametrize("name", ["cnn", "transformer", "loop", "branch"])
def test_a_model_verifies_in_float64(name):
    report = ad.verify(EXAMPLES / f"{name}.onnx", dtype="float64")
    assert report.status == "pass" and report.rtol == 1e-5


def test_a_size_that_is_worked_out_in_floats_stays():
    text = """g (float[n] x) => (float[m] y) <float factor = {1.4}> {
        n = Shape(x)  real = Cast<to=1>(n)  more = Mul(real, factor)  whole = Floor(more)  size = Cast<to=7>(whole)
        total = ReduceSum(x)  y = Expand(total, size) }"""
    assert run(ad.grad(parse(text), dtype="float64", loss="sum"), x=np.ones(5))["y"].shape == (7,)


def test_a_step_in_float64_is_exported_to_its_source():
    source = EXAMPLES / "mlp.onnx"
    trainer = ad.Trainer(ad.grad(source, loss="mse", optimizer="sgd", dtype="float64"))
    batch = {"x": random(8, 4), "target": random(8, 3)}
    losses = [trainer.step(batch, 0.1) for _ in range(5)]
    y = run(ad.export(source, trainer.state), x=batch["x"])["y"]
    assert {array.dtype.name for array in trainer.state.values()} == {"float64", "int32"}
    assert (
        np.mean((y - batch["target"]) ** 2) == pytest.approx(trainer.evaluate(batch), 1e-5) and losses[-1] < losses[0]
    )


def fixed(body, size=1, output="6"):
    text = f"""g (float[{size}, 2, 6] x) => (float[{size}, {output}] y)
        <int64[2] rows = {{{size}, -1}}, int64[3] steps = {{2, {size}, 6}}, int64[2] merged = {{{2 * size}, 6}},
         int64[3] whole = {{{size}, 2, 6}}, int64[1] one = {{1}}, int64[1] zero = {{0}}> {{ {body} }}"""
    stored = {"w": (6, 6), "token": (1, 1, 6), "lw": (1, 24, 6), "lr": (1, 24, 6), "state": (1, 1, 6)}
    weights = {name: random(*shape) for name, shape in stored.items() if f" {name}," in body or f" {name})" in body}
    weights |= {"token": weights["token"].repeat(size, 0)} if "token" in weights else {}
    weights |= {"state": weights["state"].repeat(size, 1)} if "state" in weights else {}
    return parse(text, **weights)


BODIES = {
    "flattened": ("h = MatMul(x, w)  y = Reshape(h, rows)", "12"),
    "merged": ("m = Reshape(x, merged)  h = MatMul(m, w)  y = Reshape(h, whole)", "2, 6"),
    "time first": (
        "t = Transpose<perm=[1, 0, 2]>(x)  m = Reshape(t, merged)  h = MatMul(m, w)  s = Reshape(h, steps)"
        "y = Transpose<perm=[1, 0, 2]>(s)",
        "2, 6",
    ),
    "class token": ("h = MatMul(x, w)  y = Concat<axis=1>( token, h)", "3, 6"),
    "recurrent": (
        "t = Transpose<perm=[1, 0, 2]>(x)  all, last = LSTM<hidden_size=6>(t, lw, lr, , , state)"
        "  y = Reshape(last, rows)",
        "6",
    ),
}


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("name", BODIES)
def test_a_freed_batch_gives_each_examples_own(name, size):
    source, x = fixed(BODIES[name][0], size, BODIES[name][1]), random(6, 2, 6)
    whole, each = (ad.grad(source, wrt="x", loss="sum", free_batch=free) for free in (True, False))
    got, parts = run(whole, x=x), [run(each, x=part) for part in np.split(x, 6 // size)]
    for key in ("y", "x_grad"):
        np.testing.assert_allclose(got[key], np.concatenate([part[key] for part in parts]), atol=1e-5)
    ad.verify(source, whole).raise_for_failure()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("h = MatMul(x, w)  y = Softmax<axis=0>(h)", "is not what the source gives"),
        ("s = Squeeze(x, zero)  h = MatMul(s, w)  y = Unsqueeze(h, zero)", "fails on 2 examples"),
    ],
)
def test_a_batch_that_cannot_be_freed_is_refused(body, message):
    with pytest.raises(ad.UsageError, match=message):
        ad.grad(fixed(body, 1, "2, 6"), free_batch=True)


def test_an_inner_value_becomes_an_input():
    text = "g (float[n, 3] x) => (float[n, 2] y) { a = MatMul(x, w)  h = Tanh(a)  y = MatMul(h, v) }"
    source, h = parse(text, w=random(3, 4), v=random(4, 2)), random(5, 4)
    derived = ad.jacobian(source, input="h", batched=True, dim={"n": 5})
    assert input_names(derived) == ["h"] and ad.verify(source, derived).status == "pass"
    np.testing.assert_allclose(run(derived, h=h)["y_jacobian_h"], np.tile(random(4, 2).T, (5, 1, 1)))
    step = ad.grad(source, input="h", loss="mse", optimizer="sgd")
    trainer = ad.Trainer(step, ad.initial_state(step, source))
    trainer.step({"h": h, "target": random(5, 2)}, 0.1)
    tuned = run(ad.export(source, trainer.state), x=random(1, 3))["y"]
    np.testing.assert_allclose(tuned, np.tanh(random(1, 3) @ random(3, 4)) @ trainer.state["v"], rtol=1e-5)
    with pytest.raises(ad.UsageError, match="is an input or an output already"):
        ad.grad(source, input="x")


def test_a_sign_passes_straight_through():
    source = parse("g (float[3] x) => (float[3] y) { s = Sign(x)  y = Mul(s, w) }", w=np.float32([1, 2, math.e]))
    derived = ad.grad(source, wrt="x", straight_through=True, loss="sum")
    np.testing.assert_allclose(run(derived, x=np.float32([-2, 0.5, 3]))["x_grad"], [1, 2, math.e], rtol=1e-6)
    ad.verify(source, derived).raise_for_failure()
