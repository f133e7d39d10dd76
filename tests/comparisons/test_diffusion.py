"""onnxruntime has no CPU kernel for the fused operators of diffusion models, so PyTorch is their reference."""

import numpy as np
import pytest

import onnx_autodiff as ad
from tests.support.models import parse, random, run

pytestmark = pytest.mark.external
torch = pytest.importorskip("torch")
F = torch.nn.functional

BLOCK = """g (float[N, 5, 4, 3] x) => (float[N, 6, 4] y) <int64[3] sizes = {0, 6, 8}> {
    c = com.microsoft.NhwcConv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w, b)
    n = com.microsoft.GroupNorm<groups = 2, activation = 1, epsilon = 0.001>(c, gamma, beta)
    t = Transpose<perm = [0, 3, 1, 2]>(n)
    m = com.microsoft.GroupNorm<groups = 4, activation = 0, channels_last = 0>(t, gamma, beta)
    r = Reshape(m, sizes)  s = com.microsoft.BiasSplitGelu(r, b)  y = com.microsoft.BiasAdd(s, shift, s) }"""
WEIGHTS = {"w": random(8, 3, 3, 3), "b": random(8), "shift": random(4)}
WEIGHTS |= {"gamma": random(8, seed=1), "beta": random(8, seed=2)}


def block(x, w, b, shift, gamma, beta):
    c = F.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), b, 2, 1)
    m = F.group_norm(F.silu(F.group_norm(c, 2, gamma, beta, 1e-3)), 4, gamma, beta)
    value, gate = (m.reshape(-1, 6, 8) + b).chunk(2, -1)
    return 2 * value * F.gelu(gate) + shift


def test_a_block():
    x, seed = random(2, 5, 4, 3), random(2, 6, 4)
    got = run(ad.grad(parse(BLOCK, **WEIGHTS), wrt=["x", "@weights"]), x=x, y_grad=seed)
    leaves = {name: torch.tensor(array, requires_grad=True) for name, array in {"x": x, **WEIGHTS}.items()}
    (y := block(**leaves)).backward(torch.tensor(seed))
    np.testing.assert_allclose(got["y"], y.detach(), rtol=1e-4, atol=1e-5)
    for name, leaf in leaves.items():
        np.testing.assert_allclose(got[f"{name}_grad"], leaf.grad, rtol=1e-3, atol=1e-4)
