"""The compiled products, Transposes and sums, beside the plain graph. One compiled model meets many sizes."""

import itertools

import numpy as np
import pytest

from onnx_autodiff.backends.failures import RunError
from onnx_autodiff.backends.native.operators import with_kernels
from onnx_autodiff.graph.load import working_copy
from onnx_autodiff.prepare.pipeline import add_facts
from tests.runtime.tailored import assert_alike, on_x86, tailored
from tests.support.models import parse, random

EDGES = [1, 2, 5, 6, 7, 16, 17, 33, 64, 65, 97, 130, 300]  # Around the sizes of vectors, tiles, panels and bands

GEMMS = """g (float[m, k] a, float[k, m] at, float[k, n] b, float[n, k] bt, float[n] row, float[m, 1] column,
        float[m, n] whole, float one) => (p, q, r, s, t, layer) {
    layer = Gemm<transB = 1>(a, bt, row)
    p = Gemm(a, b, row)  q = Gemm<transA = 1, alpha = -0.5>(at, b, column)  r = Gemm<transB = 1>(a, bt, whole)
    s = Gemm<transA = 1, transB = 1>(at, bt, one)  u = MatMul(a, b)  t = Transpose(u) }"""

ATTENTION = """g (float[b, m, h, k] x, float[b, n, h, k] y, float[b, 1, 1, n] mask, float[k, n] w, float[h, n, k] v)
        => (heads, swapped, sum, mixed) {
    q = Transpose<perm = [0, 2, 1, 3]>(x)  keys = Transpose<perm = [0, 2, 3, 1]>(y)
    scores = MatMul(q, keys)  masked = Add(mask, scores)
    values = MatMul(masked, v)  heads = Transpose<perm = [0, 2, 1, 3]>(values)
    again = MatMul(q, keys)  swapped = Transpose<perm = [0, 3, 1, 2]>(again)
    left = MatMul(q, w)  right = MatMul(q, keys)  sum = Add(left, right)  mixed = MatMul(x, w) }"""


def feeds_for(model, **sizes):
    shapes = {
        x.name: [sizes.get(d.dim_param, d.dim_value) for d in x.type.tensor_type.shape.dim] for x in model.graph.input
    }
    return {name: np.asarray(random(*shape, seed=k)) for k, (name, shape) in enumerate(shapes.items())}


def standard_operators(model):
    model = working_copy(model)
    add_facts(model)
    with with_kernels(model, [], 2):
        return [node.op_type for node in model.graph if not node.domain], len(model.graph)


@on_x86
def test_matrices_of_any_size(vectors):
    sizes = [*np.random.default_rng(0).choice(EDGES, (150, 3)), (0, 3, 3), (3, 0, 3), (3, 3, 0)]
    sizes += [(700, 650, 530), (40, 30, 2500), (9, 9000, 9)]
    model = parse(GEMMS)
    assert_alike(model, "products", *(feeds_for(model, m=m, n=n, k=k) for m, n, k in sizes), tolerance=3e-6)


@on_x86
def test_products_take_in_their_transposes_and_sums(vectors):
    model, draw = parse(ATTENTION), np.random.default_rng(0).choice
    assert standard_operators(model) == ([], 6)
    sizes = [(*draw([1, 2, 3], 2), *draw(EDGES[:10], 3)) for _ in range(100)] + [(0, 2, 3, 4, 5), (9, 4, 70, 70, 70)]
    assert_alike(model, "products", *(feeds_for(model, **dict(zip("bhmnk", own))) for own in sizes), tolerance=3e-6)


@on_x86
def test_sizes_that_broadcast_only_as_the_model_runs():
    model = parse("g (float[a, m, k] x, float[b, k, n] y, float[c, d, e] z) => (s) { p = MatMul(x, y)  s = Add(p, z) }")
    sizes = [dict(zip("abcmdne", own)) for own in itertools.product([1, 3], repeat=7)]
    assert_alike(model, "products", *(feeds_for(model, k=4, **own) for own in sizes), tolerance=3e-6)
    for y in (random(2, 4, 3), random(3, 5, 3)):
        with pytest.raises(RunError, match="do not fit"):
            tailored(model, "products").run({"x": random(3, 3, 4), "y": y, "z": random(1, 1, 1)})


@on_x86
def test_what_is_not_finite_stays_in_its_row_and_column():
    model = parse(GEMMS)
    feeds = feeds_for(model, m=7, n=19, k=300)
    feeds["a"][6, 299], feeds["b"][0, 18], feeds["bt"][3, 7] = np.nan, np.inf, -np.inf
    assert_alike(model, "products", feeds, tolerance=3e-6)


@on_x86
def test_the_number_of_threads_changes_no_bit():
    model = parse(
        GEMMS.replace("s, t) {", "s, t, v, w) { v = ReduceSumSquare(a)  w = ReduceSum(b, zero)"), zero=np.array([0])
    )
    sessions = [tailored(model, "products", threads) for threads in (1, 2, 6)]
    for m, n, k in ((300, 130, 1100), (20, 700, 600), (9, 5, 90_000)):
        results = [[y.tobytes() for y in own.run(feeds_for(model, m=m, n=n, k=k)).values()] for own in sessions]
        assert results[0] == results[1] == results[2]


def test_transposes(vectors):
    perms = [list(perm) for perm in itertools.permutations(range(4))]
    body = "".join(f"y{k} = Transpose<perm = {perm}>(x) " for k, perm in enumerate(perms))
    body += "u = Unsqueeze(y7, zero)  z = Transpose(u)"
    outputs = ", ".join(f"y{k}" for k in range(len(perms)))
    model = parse(f"g (float[a, b, c, d] x) => ({outputs}, z) {{ {body} }}", zero=np.array([0]))
    sizes = [*np.random.default_rng(0).choice([1, 1, 2, 3, 16, 17, 21], (80, 4)), (2, 0, 3, 4), (1, 3, 300, 270)]
    assert_alike(model, "transposes", *({"x": random(*shape)} for shape in sizes))


@pytest.mark.parametrize(("operator", "opset"), [("ReduceSum", 18), ("ReduceSumSquare", 18), ("ReduceMean", 13)])
def test_sums(operator, opset, vectors):
    all_axes = [[0], [2], [0, 1], [-1, -2], [0, 2], [1], [0, 1, 2]]
    body, stored = f"z = {operator}(x) ", {}
    for k, axes in enumerate(all_axes):
        stored |= {f"axes{k}": np.array(axes)} if opset == 18 else {}
        call = f"keepdims = {k % 2}>(x, axes{k})" if opset == 18 else f"keepdims = {k % 2}, axes = {axes}>(x)"
        body += f"y{k} = {operator}<{call} "
    outputs = ", ".join(f"y{k}" for k in range(len(all_axes)))
    model = parse(f"g (float[a, b, c] x) => ({outputs}, z) {{ {body} }}", opset=opset, **stored)
    assert standard_operators(model)[0] == [operator]  # The one over the middle axis
    sizes = [*np.random.default_rng(0).choice([1, 2, 9, 16, 37], (60, 3)), (0, 3, 4), (3, 0, 4), (3, 4, 0)]
    sizes += [(300, 2, 700), (2, 3, 70_001)]
    whole_numbers = (np.round(random(*shape)) for shape in sizes)  # Their sums are exact in any order.
    assert_alike(model, "sums", *({"x": x} for x in whole_numbers), tolerance=2e-7)


def test_a_product_that_is_only_summed_is_not_stored(vectors):
    text = """g (float[a, b, c] x, float[a, b, c] y, float[c] row) => (rows, columns, squares, cubes, scaled) {
        p = Mul(x, y)  rows = ReduceSum(p, last)  q = Mul(y, x)  columns = ReduceMean(q, first)
        r = Pow(x, two)  squares = ReduceSum(r, last)  s = Pow(x, three)  cubes = ReduceSum(s, last)
        t = Mul(x, row)  scaled = ReduceSum(t, last) }"""
    model = parse(text, last=np.array([2]), first=np.array([0]), two=np.float32(2), three=np.float32(3))
    assert standard_operators(model)[0] == ["Pow", "Mul"]
    all_feeds = (feeds_for(model, a=a, b=b, c=c) for a, b, c in ((1, 1, 1), (9, 3, 37), (300, 2, 700), (2, 3, 70_001)))
    whole_numbers = ({name: np.round(x) for name, x in feeds.items()} for feeds in all_feeds)
    assert_alike(model, "sums", *whole_numbers, tolerance=2e-7)
