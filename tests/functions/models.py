"""Small models for the bridges."""

import numpy as np

from tests.support.models import parse, random

WEIGHTS = {"net.0.weight": random(3, 4), "net.1.weight": random(4, 2, seed=1)}
TWO_RESULTS = parse(
    """g (float[n, 3] x, int64[n] rows) => (float[n, 2] y, float[n, 4] root, int64[n] best) {
        picked = Gather(x, rows)  a = MatMul(picked, "net.0.weight")  h = Gelu(a)  y = MatMul(h, "net.1.weight")
        positive = Relu(a)  root = Sqrt(positive)  best = ArgMax<axis=1, keepdims=0>(y) }""",
    **WEIGHTS,
)
DROPPING = parse(
    "g (float[n] x) => (float[n] y) <float half = {0.5}, bool on = {1}> { s = Exp(x)  y = Dropout(s, half, on) }"
)
NORMALIZING = parse(
    "g (float[n, 3] x) => (float[n, 3] y) { y = BatchNormalization<momentum=0.9>(x, scale, bias, mean, variance) }",
    scale=random(3),
    bias=random(3, seed=1),
    mean=random(3, seed=2),
    variance=np.float32([1, 2, 3]),
)
