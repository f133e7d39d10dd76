"""`onnx_autodiff.jax.function`, beside the same functions in JAX."""

import numpy as np
import pytest

import onnx_autodiff as ad
from tests.functions.models import DROPPING, TWO_RESULTS
from tests.support.models import EXAMPLES, input_names, output_names, random, run

pytestmark = pytest.mark.external
jax = pytest.importorskip("jax")
function = pytest.importorskip("onnx_autodiff.jax").function

TRANSFORMS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "grad": lambda f: jax.grad(f, (0, 1)),
    "jit of grad": lambda f: jax.jit(jax.value_and_grad(f)),
    "grad of jit": lambda f: jax.grad(jax.jit(f), 1),
    "vmap of grad": lambda f: lambda p, x: jax.vmap(jax.grad(f), (None, 0))(p, np.stack([x, 2 * x])),
    "grad of vmap": lambda f: jax.grad(lambda p, x: jax.vmap(f, (None, 0))(p, np.stack([x, 2 * x])).sum()),
    "grad of grad": lambda f: jax.grad(lambda p, x: (jax.grad(f, 1)(p, x) ** 2).sum()),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_it_follows_jax(name):
    apply, params = function(TWO_RESULTS, **{"of": ["y", "best"]} if name == "grad of grad" else {})

    def ours(params, x):
        return jax.numpy.sin(apply(params, x, rows=np.arange(len(x))[::-1])[0]).sum()

    def theirs(params, x):
        return jax.numpy.sin(jax.nn.gelu(x[::-1] @ params["net.0.weight"], False) @ params["net.1.weight"]).sum()

    for x in (random(5, 3), random(2, 3)):
        got, wanted = (jax.tree.leaves(TRANSFORMS[name](f)(params, x)) for f in (ours, theirs))
        for a, b in zip(got, wanted, strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["loop", "branch"])
def test_control_flow_under_jit(name):
    source = EXAMPLES / f"{name}.onnx"
    apply, params = function(source)
    shapes = ([size if isinstance(size, int) else 3 for size in x.shape] for x in ad.load(source).graph.inputs)
    feeds = {name: random(*shape) for name, shape in zip(input_names(source), shapes)}
    got = jax.jit(jax.grad(lambda p: sum(y.sum() for y in jax.tree.leaves(apply(p, **feeds)))))(params)
    wanted = run(ad.grad(source, loss=[f"{name}=sum" for name in output_names(source)]), feeds)
    for name, gradient in got.items():
        np.testing.assert_allclose(gradient, wanted[f"{name}_grad"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("key", [None, 7])
def test_a_mask_is_the_same_in_both_passes(key):
    apply, params = function(DROPPING)

    @jax.jit
    def both(x):
        y, pull = jax.vjp(lambda x: apply(params, x, key=key and jax.random.key(key)), x)
        return y, *pull(np.ones(200, np.float32))

    y, slope = both(random(200))
    assert 50 < np.count_nonzero(y) < 150 and np.array_equal(y, both(random(200))[0]) == bool(key)
    np.testing.assert_allclose(slope, y, rtol=1e-6)


def test_float64_is_never_rounded_in_silence():
    with pytest.raises(ad.UsageError, match="jax_enable_x64"):
        function(TWO_RESULTS, dtype="float64")
