"""Forms with many settings, on seeded random ones, and the forms for integers, which no gradient passes."""

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from tests.rules.case import Case, declare_outputs
from tests.support.models import op_types, random, run
from tests.targets.support import assert_same_as_default

DRAWS = 8


def check(case, fed_settings=False, **options):
    model = declare_outputs(case.model(fed_settings=fed_settings), run(case.model(), case.feeds()), with_ranks=True)
    return assert_same_as_default(model, case.feeds(fed_settings), wrt=list(case.wrt), allow_zero=True, **options)


def ints(rng, low, high, count=2):
    return rng.integers(low, high + 1, count).tolist()


def padding(rng, kernel):
    mode = rng.choice(["pads", "pads", "SAME_UPPER", "SAME_LOWER", "VALID"])
    return f"pads = {[int(rng.integers(size)) for size in kernel * 2]}" if mode == "pads" else f'auto_pad = "{mode}"'


def pool(rng):
    name, kernel = rng.choice(["MaxPool", "AveragePool", "LpPool"]), ints(rng, 1, 4)
    counted = f"count_include_pad = {rng.integers(2)}, " * (name == "AveragePool")
    windows = f"strides = {ints(rng, 1, 3)}, dilations = {ints(rng, 1, rng.integers(1, 3))}, {padding(rng, kernel)}"
    text = f"y = {name}<{counted}kernel_shape = {kernel}, ceil_mode = {rng.integers(2)}, {windows}>(x)"
    return Case(text, x=(2, 2, *ints(rng, 7, 10)))


def convolution(rng):
    name, kernel, group = rng.choice(["Conv", "ConvTranspose"]), ints(rng, 1, 3), int(rng.integers(1, 3))
    windows = f"strides = {ints(rng, 1, 3)}, dilations = {ints(rng, 1, rng.integers(1, 3))}, {padding(rng, kernel)}"
    w = (6, 4 // group) if name == "Conv" else (4, 6 // group)
    return Case(f"y = {name}<group = {group}, {windows}>(x, w, b)", x=(2, 4, *ints(rng, 5, 8)), w=(*w, *kernel), b=(6,))


def resize(rng):
    mode = rng.choice(["nearest", "linear", "cubic"])
    frame = rng.choice(["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"])
    rounding = rng.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
    attributes = (
        f'mode = "{mode}", coordinate_transformation_mode = "{frame}", nearest_mode = "{rounding}", '
        f"antialias = {int(mode != 'nearest' and rng.random() < 0.3)}, "
        f"exclude_outside = {int(mode == 'cubic' and rng.random() < 0.3)}"
    )
    x = (1, 2, *ints(rng, 4, 12))
    if rng.integers(2):
        return Case(f'y = Resize<{attributes}>(x, "", "", sizes)', x=x, sizes=[1, 2, *ints(rng, 1, 20)])
    return Case(f'y = Resize<{attributes}>(x, "", s)', x=x, s=[1, 1, *(rng.integers(3, 30, 2) / 10).tolist()])


def slicing(rng):
    bounds = {"starts": ints(rng, -9, 9), "ends": ints(rng, -9, 9), "steps": rng.choice([-3, -1, 1, 2], 2).tolist()}
    text = "part = Slice(x, starts, ends, axes, steps)  square = Mul(part, part)  y = ReduceSum(square)"
    return Case(text, x=(6, 7), axes=[-1, 0], **bounds)


def pad(rng):
    mode = rng.choice(["constant", "edge", "reflect", "wrap"])
    return Case(f'y = Pad<mode = "{mode}">(x, pads)', x=(6, 7), pads=ints(rng, -1, 3, 4))


def einsum(rng):
    size_of = dict(zip("abcd", ints(rng, 1, 3, 4)))
    terms = ["".join(rng.choice(list("abcd"), rng.integers(1, 4))) for _ in range(rng.integers(1, 4))]
    result = "".join(label for label in rng.permutation(sorted(set("".join(terms)))) if rng.integers(2))
    operands = {f"x{index}": tuple(size_of[label] for label in term) for index, term in enumerate(terms)}
    return Case(f'y = Einsum<equation = "{",".join(terms)}->{result}">({", ".join(operands)})', **operands)


def drawn(family, seed):
    """The first case that onnxruntime itself can run."""
    rng = np.random.default_rng(seed)
    while True:
        case = family(rng)
        try:
            y = run(case.model(), case.feeds())["y"]
        except (Fail, InvalidArgument, RuntimeException):
            continue
        if y.size and np.abs(y).max() < 1e30:
            return case


@pytest.mark.parametrize("seed", range(DRAWS))
@pytest.mark.parametrize("family", [pool, convolution, resize, slicing, pad, einsum])
def test_random_settings(family, seed):
    check(drawn(family, seed))


A, B = np.array([[-7, 0, 3], [2**24 + 1, -1, 5]]), np.array([2, -3, 5])
BYTES = np.uint8([[200, 0, 3], [255, 1, 77]])


@pytest.mark.parametrize(
    ("text", "values"),
    [
        *((f"k = {name}(a, b)", {"a": A, "b": B}) for name in ("Max", "Min", "Mod", "Div", "MatMul")),
        *((f"k = Bitwise{name}(a, b)", {"a": a, "b": a[::-1]}) for name in ("And", "Or", "Xor") for a in (A, BYTES)),
        *((f"k = {name}(a, b)", {"a": A, "b": B}) for name in ("GreaterOrEqual", "LessOrEqual")),
        *((f"k = {name}(a)", {"a": np.int32(A)}) for name in ("Relu", "BitwiseNot", "Sign", "Abs", "ReduceMax")),
        *((f"k = {name}(a, b)", {"a": BYTES, "b": BYTES[::-1]}) for name in ("Add", "Max", "Less")),
        ("k = BitwiseNot(a)", {"a": BYTES}),
        ('s = Constant<value = uint8 {3}>()  k = BitShift<direction = "LEFT">(a, s)', {"a": BYTES}),
        ("axis = Constant<value_int = -1>()  k = CumSum<exclusive = 1, reverse = 1>(a, axis)", {"a": A}),
        ("three = Constant<value_int = 3>()  k = Pow(a, three)", {"a": B}),
        ("low = Constant<value_int = 1>()  k = Clip(a, low)", {"a": A}),
        ("k = ArgMax<axis = -1, select_last_index = 1>(a)", {"a": np.float32([[1, 4, 4], [2, 2, 0]])}),
        ("k = Xor(a, b)", {"a": A > 0, "b": B > 0}),
        ("k = ReduceMax(a)", {"a": A > 0}),
        ("pads = Constant<value_ints = [1, 0, 0, 2]>()  k = Pad(a, pads)", {"a": A > 0}),
        ("k = Round(a)", {"a": np.float32([-2.5, -1.5, -0.5, 0.49999997, 0.5, 1.5, 2.5, 2.6, np.inf])}),
        ("k = Asinh(a)", {"a": np.float32([-1e6, -1, 0, 3])}),
        ("k = Hardmax<axis = 0>(a)", {"a": np.float32(A)}),
        ("k = IsInf<detect_positive = 0>(a)", {"a": np.float32([-np.inf, np.inf, np.nan, 1])}),
        ("k = GreaterOrEqual(a, a)", {"a": np.float32([np.nan, np.inf, 1])}),
        ("k = MatMulInteger(a, b)", {"a": BYTES, "b": BYTES.T.copy()}),
        ("k = QuantizeLinear<axis = 1>(a, s, z)", {"a": random(2, 3), "s": [0.1, 0.01, 0.001], "z": BYTES[1]}),
    ],
    ids=lambda item: item if isinstance(item, str) else str(item["a"].dtype),
)
def test_operators_beside_the_gradient(text, values):
    case = Case(f"{text}  y = Sin(x)", x=(2,), **values)
    model = case.model(fed_settings=True)
    model.graph.output.add(name="k")
    declare_outputs(model, run(model, case.feeds(True)), with_ranks=True)
    assert_same_as_default(model, case.feeds(True), wrt=["x"])


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_scatter_at_indices_that_cover_part_of_the_data(reduction):
    text = f'y = ScatterElements<axis = 1, reduction = "{reduction}">(x, at, updates)'
    check(Case(text, x=(3, 4), updates=(2, 2), at=[[-1, 0], [2, 1 if reduction == "none" else 2]]), fed_settings=True)


def test_the_gradient_of_gather_is_a_product_with_one_hot_rows():
    derived = check(Case("y = Gather(table, ids)", table=(7, 3), ids=[[1, -1], [1, 6]]), fed_settings=True)
    assert {"OneHot", "MatMul"} <= set(op_types(derived))


def test_the_gradient_of_max_pool_takes_memory_in_proportion_to_the_image():
    derived = check(Case("y = MaxPool<kernel_shape = [3, 3], strides = [2, 2]>(x)", x=(2, 3, 41, 41)))
    sizes = [np.prod([dim.dim_value for dim in v.type.tensor_type.shape.dim]) for v in derived.graph.value_info]
    assert "MaxPool" in op_types(derived)
    assert max(sizes) <= 5 * 2 * 3 * 41 * 41
