"""What `Trainer` rewrites as it loads a step must give what the plain graph gives."""

import os
import re
import subprocess

import numpy as np
import onnx_ir as ir
import pytest
import scipy.special

import onnx_autodiff as ad
from onnx_autodiff.backends import blocked
from onnx_autodiff.backends.failures import RunError
from onnx_autodiff.backends.native import kernel
from onnx_autodiff.backends.native.operators import with_kernels
from onnx_autodiff.backends.session import TUNED, Runtime, Session
from onnx_autodiff.backends.tailoring import load_tailored
from onnx_autodiff.graph.load import working_copy
from onnx_autodiff.graph.marks import FACTOR, PRODUCT
from onnx_autodiff.prepare.pipeline import add_facts
from onnx_autodiff.shapes.facts import facts_of, set_facts
from tests.engine.programs import COUNTS
from tests.engine.test_fuzzer import IN_FLOAT32, MixedProgram, spelled
from tests.runtime.needs import require
from tests.runtime.tailored import VECTORS, assert_alike, on_x86, tailored
from tests.support.models import ROOT, parse, random, run
from tests.training.loop import Steps

SPECIAL = np.float32([0, -0.0, 1, -1, 0.5, np.inf, -np.inf, np.nan, 1e-40, 3e38])


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_arithmetic_rounds_as_the_nodes_do(name, dtype):
    formulas = [
        *(f"{operator}(x, b)" for operator in ("Add", "Sub", "Mul", "Div", "Max", "Min")),
        *(f"{operator}(x)" for operator in ("Neg", "Abs", "Sqrt", "Relu")),
        *("Sum(x, b, x)", "Clip(x, low, high)", "Clip(x, high, low)", "Pow(x, two)"),
    ]
    tests = [*(f"{test}(x, b)" for test in ("Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Equal")), "IsNaN(x)"]
    body = "".join(
        f"x{k} = Neg(a)  y{k} = {f.replace('x', f'x{k}').replace(f'Max{k}', 'Max')} " for k, f in enumerate(formulas)
    )
    body += "".join(
        f"t{k} = {f.replace('x', 'a')}  n{k} = Not(t{k})  z{k} = Where(n{k}, a, b) " for k, f in enumerate(tests)
    )
    outputs = ", ".join([*(f"y{k}" for k in range(len(formulas))), *(f"z{k}" for k in range(len(tests)))])
    text = f"g ({name}[n, m] a, {name}[n, m] b) => ({outputs}) {{ {body} }}"
    model = parse(text, low=dtype(-0.5), high=dtype(0.75), two=dtype(2))
    a, b = (np.array(x, dtype) for x in np.meshgrid(*[np.append(SPECIAL, random(200))] * 2))
    assert_alike(model, "elementwise", {"a": a, "b": b})


@pytest.mark.parametrize(
    ("operator", "function", "floor"),
    [
        ("Exp", np.exp, 1e-44),
        ("Sigmoid", scipy.special.expit, 1e-38),
        ("Tanh", np.tanh, 1e-44),
        ("Erf", scipy.special.erf, 1e-44),
        ("HardSigmoid", lambda x: np.clip(x * 0.2 + 0.5, 0, 1), 1e-7),
    ],
)
def test_functions_keep_their_digits(operator, function, floor):
    sizes = np.geomspace(1e-30, 200, 50_000)
    x = np.float32([*SPECIAL, *sizes, *-sizes, *np.linspace(-110, 110, 100_001)])
    model = parse(f"g (float[n] x) => (float[n] y) {{ a = Neg(x)  y = {operator}(a) }}")
    with np.errstate(over="ignore"):
        wanted = function(-x.astype(float)).astype(np.float32)
    np.testing.assert_allclose(tailored(model, "elementwise").run({"x": x})["y"], wanted, 5e-7, floor)


def test_softmax(vectors):
    text = "g (float[a, b, c] x) => (y, across) { s = Add(x, mask)  y = Softmax(s)  across = Softmax<axis = 1>(s) }"
    model = parse(text, mask=np.float32(0))
    session, rng = tailored(model, "softmaxes"), np.random.default_rng(0)
    for shape in [*((2, 9, c) for c in (1, 3, 4, 8, 16, 17, 70)), (40, 9, 128), (1, 9, 50_000)]:
        x = np.where(rng.random(shape) < 0.3, np.float32(-3e38), random(*shape) * 10 - 500)
        x[0, 0, -1], x[0, 1, 0], x[0, 2, -1], x[0, 3], x[0, 4] = np.nan, np.inf, -np.inf, -np.inf, -3e38
        with np.errstate(invalid="ignore"):
            wanted = scipy.special.softmax((x - x.max(-1, keepdims=True)).astype(float), -1)
        np.testing.assert_allclose(session.run({"x": x})["y"], wanted, 2e-6, 1e-44)
    assert_alike(
        model, "softmaxes", *({"x": random(*shape)} for shape in ((0, 2, 3), (2, 3, 0), (5, 6, 7))), tolerance=3e-7
    )


BROADCASTING = parse(
    """g (float[a, b, c] x, float[d, 1] column, float[e] row, float[f, 1, g] other) => (y, middle, z)
        <int64[1] zero = {0}> {
        sum = Add(x, column)  product = Mul(sum, row)  middle = Sub(product, other)  twice = Add(middle, middle)
        up = Unsqueeze(twice, zero)  y = Mul(up, middle)
        sizes = Shape(x)  sums = ReduceSum(x, zero)  wide = Expand(sums, sizes)  less = Sub(x, wide)  z = Abs(less) }"""
)


def test_any_size_may_be_one_or_none():
    def feeds(seed):
        rng = np.random.default_rng(seed)
        a, b, c = rng.choice([0, 1, 2, 5, 37, 64], 3, p=[0.05, 0.15, 0.2, 0.2, 0.2, 0.2])
        shapes = {"x": (a, b, c), "column": (b, 1), "row": (c,), "other": (a, 1, c)}
        arrays = {name: random(*np.where(rng.random(len(own)) < 0.3, 1, own)) for name, own in shapes.items()}
        return arrays | {"x": np.round(arrays["x"] * 64)}  # Its sums are exact in any order.

    assert_alike(BROADCASTING, "elementwise", *map(feeds, range(200)))
    with pytest.raises(RunError, match="broadcast"):
        tailored(BROADCASTING, "elementwise").run(feeds(0) | {"other": random(7, 1, 7), "x": random(3, 1, 3)})


def remaining_operators(model):
    add_facts(model := working_copy(model))
    with with_kernels(model, [], 2):
        return {node.op_type for node in model.graph if not node.domain}


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_a_loop_reads_and_writes_pieces_in_place(axis):
    shape = ["m", "n", 20]
    shape[axis] = 80
    text = f"""g (float[{", ".join(map(str, shape))}] x) => (y, spare) {{
        unread, a, b = Split<axis = {axis}>(x, sizes)  c = Slice(x, start, end, axis)
        sum = Add(a, c)  spare = Mul(sum, b)  minus = Neg(sum)  y = Concat<axis = {axis}>(minus, b, sum, minus) }}"""
    arrays = (random(*({"m": m, "n": n}.get(size, size) for size in shape)) for m, n in ((1, 1), (0, 3), (31, 47)))
    model = parse(text, sizes=np.int64([16, 32, 32]), start=np.int64([-40]), end=np.int64([72]), axis=np.int64([axis]))
    assert_alike(model, "elementwise", *({"x": x} for x in arrays))
    assert remaining_operators(model) == set()


@pytest.mark.parametrize(
    ("cut", "remaining"),
    [
        ("a = Slice(x, zero, far, one, two)  b = Neg(a)  y = Abs(b)", "Slice"),
        ("a = Slice(x, two, far, zero)  b = Neg(a)  y = Abs(b)", "Slice"),
        ("a = Slice(x, zero, two, one)  b = Neg(a)  y = Abs(b)", "Slice"),
        ("a = Neg(x)  b = Abs(a)  c = Slice(b, two, far, one)  y = Concat<axis = 1>(b, c)", "Concat"),
        (f"a = Neg(x)  b = Abs(a)  y = Concat<axis = 1>({', '.join('b' * 30)})", "Concat"),
    ],
)
def test_other_pieces_are_copied(cut, remaining):
    text = f"g (float[n, 64] x) => (y) {{ {cut} }}"
    model = parse(text, **{name: np.int64([k]) for name, k in {"zero": 0, "one": 1, "two": 2, "far": 99}.items()})
    assert_alike(model, "elementwise", {"x": random(5, 64)})
    assert remaining in remaining_operators(model)


def test_a_repeated_kernel_runs_once():
    text = """g (float[n, 99] x) => (y, b) {
        a = Transpose(x)  b = Transpose(x)  c = Transpose(x)  y = Concat<axis = 1>(a, b, c) }"""
    assert_alike(model := parse(text), "transposes", {"x": random(5, 99)})
    add_facts(model := working_copy(model))
    with with_kernels(model, [], 2):
        assert [y.name for node in model.graph for y in node.outputs] == ["a", "b", "y"]


def test_sizes_are_read_as_an_old_opset_means_them():
    text = """g (float[n, 9, 9] x) => (a, y) {
        m = ReduceMean<axes = [1], keepdims = 0>(x)  a = Neg(m)  u = Unsqueeze<axes = [1]>(a)
        b = Sub(x, u)  y = Abs(b) }"""
    assert_alike(parse(text, opset=11), "elementwise", {"x": random(9, 9, 9)}, {"x": random(2, 9, 9)})


def test_a_long_chain_with_many_operands():
    names = [f"x{k}" for k in range(60)]
    body = "".join(f"s{k} = {'Add' if k % 2 else 'Mul'}(s{k - 1}, x{k}) " for k in range(1, 60)).replace("s0", "x0")
    model = parse(f"g ({', '.join(f'float[n] {x}' for x in names)}) => (s59, s7, s30) {{ {body} }}")
    assert_alike(model, "elementwise", {x: random(99, seed=k) for k, x in enumerate(names)})


@pytest.mark.filterwarnings("ignore:no gradient reaches")
@pytest.mark.parametrize("seed", range(int(os.environ.get("FUZZ_SEEDS", 30))))
def test_the_fuzzers_graphs(seed, monkeypatch):
    monkeypatch.setattr(kernel, "MAX_CONTENT", 1)
    source = spelled(MixedProgram(seed).text(), IN_FLOAT32)
    feeds = {"x": random(2, seed=seed), "w": random(2, seed=seed + 1)} | {k: np.array(n) for k, n in COUNTS.items()}
    feeds |= {f"{y.name}_grad": random(2, seed=k) for k, y in enumerate(source.graph.output)}
    assert_alike(ad.grad(source, wrt=["x", "w"], allow_zero=True), None, feeds, tolerance=1e-5)


def windows(seed):
    draw = np.random.default_rng(seed).integers
    kernel, strides = draw(1, 6, 2), draw(1, 4, 2)
    image = (np.maximum(draw(1, [9, 45]), kernel) + strides - 1) // strides * strides + [0, draw(0, 2)]
    pads = draw(0, np.tile(kernel, 2))
    return image, kernel, f"kernel_shape = {kernel.tolist()}, strides = {strides.tolist()}, pads = {pads.tolist()}"


@pytest.mark.parametrize("seed", range(16))
def test_max_pool_and_its_gradient(seed):
    (height, width), _, settings = windows(seed)
    text = f"""g (float[n, 3, {height}, {width}] x) => (float[n, 3, ?, ?] y) {{
        y = MaxPool<{settings}, ceil_mode = {seed % 2}>(x) }}"""
    ties = np.random.default_rng(seed).choice(SPECIAL, (5, 3, height, width))
    feeds = [{"x": x, "y_grad": random(*run(parse(text), x=x)["y"].shape)} for x in (random(1, 3, height, width), ties)]
    assert_alike(ad.grad(parse(text), wrt="x"), "windows", *feeds)


def depthwise(seed):
    (height, width), kernel, settings = windows(seed)
    text = (
        f"g (float[n, 3, {height}, {width}] x) => (float[n, 3, ?, ?] y) {{ y = Conv<{settings}, group = 3>(x, w, b) }}"
    )
    source, x = parse(text, w=random(3, 1, *kernel), b=random(3)), random(2, 3, height, width)
    derived = ad.grad(source, wrt=["x", "@weights"], weights="inputs")
    return derived, ad.initial_state(derived, source) | {"x": x, "y_grad": random(*run(source, x=x)["y"].shape)}


@pytest.mark.parametrize("seed", range(16))
def test_depthwise_convolutions_and_their_gradients(seed):
    model, feeds = depthwise(seed)
    assert_alike(model, "windows", feeds, tolerance=1e-5)


@pytest.mark.parametrize(
    ("key", "text"), [(PRODUCT, '[3, ["); abort(", 1]]'), (PRODUCT, "[]"), (PRODUCT, "[3, [1e999]]"), (FACTOR, "input")]
)
def test_damaged_marks_leave_the_nodes_as_they_are(key, text):
    model, feeds = depthwise(0)
    for entry in (entry for node in model.graph.node for entry in node.metadata_props if entry.key == key):
        entry.value = text
    assert "windows" not in load_tailored(working_copy(model), Runtime())[1]
    assert_alike(model, None, feeds, tolerance=1e-5)


def test_marked_nodes_of_another_type_stay_as_they_are():
    model = working_copy(depthwise(0)[0])
    add_facts(model)
    for value in (value for node in model.graph if FACTOR in node.metadata_props for value in node.inputs):
        set_facts(value, facts_of(value).shaped(facts_of(value).shape, ir.DataType.DOUBLE))
    with with_kernels(model, [], 2) as (kinds, _):
        assert kinds and "windows" not in kinds


@on_x86
@pytest.mark.parametrize(("seed", "vectors"), [*enumerate(VECTORS * 6)], indirect=["vectors"])
def test_convolutions_and_their_gradients(seed, vectors):
    (height, width), kernel, settings = windows(seed)
    channels, filters = (3, 7, 70)[seed // 3 % 3], (2, 19)[seed // 9]
    text = f"""g (float[n, {channels}, {height}, {width}] x) => (float[n, {filters}, ?, ?] y) {{
        y = Conv<{settings}>(x, w{", b" * (seed % 2)}) }}"""
    source = parse(text, w=random(filters, channels, *kernel), **{"b": random(filters)} if seed % 2 else {})
    derived = ad.grad(source, wrt=["x", "@weights"], weights="inputs")
    images = (random(count, channels, height, width) for count in (1, 5))
    feeds = [
        ad.initial_state(derived, source) | {"x": x, "y_grad": random(*run(source, x=x)["y"].shape)} for x in images
    ]
    assert_alike(derived, "convolutions", *feeds, tolerance=1e-5)


@on_x86
@pytest.mark.parametrize(("seed", "vectors"), [*enumerate(VECTORS * 2)], indirect=["vectors"])
def test_frozen_convolutions(seed, vectors):
    draw = np.random.default_rng(seed).integers
    (height, width), (channels, filters), pads = draw(14, 40, 2), 16 * draw(4, 8, 2), draw(0, 3, 4).tolist()
    text = f"""g (float[n, {channels}, {height}, {width}] x) => (y) {{
        y = Conv<pads = {pads}>(x, w{", b" * (seed % 2)}) }}"""
    model = parse(text, w=random(filters, channels, 3, 3), **{"b": random(filters)} if seed % 2 else {})
    assert_alike(model, "winograd", *({"x": random(n, channels, height, width)} for n in (1, 5, 0)), tolerance=1e-5)


@on_x86
def test_onnxruntime_still_fuses_a_frozen_residual_block(tmp_path):
    if blocked._block() is None:
        pytest.skip("onnxruntime has no blocked layout for this processor")
    text = """g (float[n, 64, 14, 14] x) => (y) {
        a = Conv(x, narrow)  b = Conv<pads = [1, 1, 1, 1]>(a, wide)  c = Conv(b, narrow)
        d = BatchNormalization(c, ones, ones, ones, ones)  e = Add(d, a)  f = Relu(e)  y = GlobalAveragePool(f) }"""
    weights = {"narrow": random(64, 64, 1, 1), "wide": random(64, 64, 3, 3), "ones": np.ones(64, np.float32)}
    add_facts(model := working_copy(parse(text, **weights)))
    with with_kernels(model, [], 2) as (kinds, libraries):
        runtime = Runtime(custom_ops=tuple(libraries))
        options = runtime.options(TUNED)
        options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
        Session(ir.to_proto(model).SerializeToString(), runtime, options)
    assert kinds == {"winograd"}
    assert {"Add", "Relu"}.isdisjoint(node.op_type for node in ir.load(tmp_path / "optimized.onnx").graph)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("start", ["start = Identity(x)", "sizes = Shape(x)  start = ConstantOfShape(sizes)"])
def test_scatters(axis, start):
    shape = ["a", "b", "c"]
    shape[axis] = "n"
    model = parse(
        f"""g (float[a, b, c] x, int64[{", ".join(shape)}] indices, float[{", ".join(shape)}] updates) => (y) {{
            {start}  y = ScatterElements<axis = {axis}, reduction = "add">(start, indices, updates) }}"""
    )
    sizes = [9 if size == "n" else 4 for size in shape]
    feeds = {
        "x": random(4, 4, 4),
        "indices": np.random.default_rng(0).integers(-4, 4, sizes),
        "updates": random(*sizes),
    }
    assert_alike(model, "scatters", feeds, tolerance=1e-6)
    for index in (4, -5):
        with pytest.raises(RunError, match="out of range"):
            tailored(model, "scatters").run(feeds | {"indices": np.full(sizes, index)})


def test_a_scatter_into_a_large_table():
    text = """g (float[a, b] x, int64[n, b] indices, float[n, b] updates) => (y) {
        y = ScatterElements<reduction = "add">(x, indices, updates) }"""
    indices = np.random.default_rng(0).integers(70_001, size=(9, 33))
    assert_alike(parse(text), "scatters", {"x": random(70_001, 33), "indices": indices, "updates": random(9, 33)})


@pytest.mark.parametrize(
    "settings", ["pads = [1, 0, 2, 1], strides = [2, 1]", 'auto_pad = "SAME_UPPER"', "dilations = [2, 3]"]
)
def test_blocked_convolutions(settings, monkeypatch):
    if blocked._block() is None:
        pytest.skip("onnxruntime has no blocked layout for this processor")
    text = (
        f"""g (float[n, 16, h, 9] x, float[32, 16, 3, 2] w, float[32] b) => (y) {{ y = Conv<{settings}>(x, w, b) }}"""
    )
    feeds, calls = {"x": random(3, 16, 7, 9), "w": random(32, 16, 3, 2), "b": random(32)}, []
    monkeypatch.setattr(
        blocked, "make_names_unique", lambda model, real=blocked.make_names_unique: calls.append(real(model))
    )
    assert_alike(parse(text), None, feeds, tolerance=1e-5)
    assert calls


NETWORK = parse(
    """g (float[n, 16, 12, 12] x) => (float[n, 5] y) <float low = {0}, float high = {6}> {
        a = Conv<pads = [1, 1, 1, 1]>(x, dense, bias)  b = Gelu(a)
        c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
        d = Conv(c, wide)  e = Clip(d, low, high)  f = Conv<pads = [1, 1, 1, 1], group = 24>(e, each)
        h = BatchNormalization(f, scale, shift, mean, variance)  i = Sigmoid(h)  j = Mul(h, i)
        k = Flatten(j)  y = MatMul(k, head) }""",
    dense=random(16, 16, 3, 3) / 12,
    bias=random(16),
    wide=random(24, 16, 1, 1) / 4,
    each=random(24, 1, 3, 3) / 3,
    scale=random(24),
    shift=random(24, seed=1),
    mean=random(24, seed=2),
    variance=np.ones(24, np.float32),
    head=random(864, 5) / 30,
)
DATA = {"x": random(40, 16, 12, 12), "target": np.arange(40) % 5}


@pytest.mark.parametrize(
    "options", [{}, {"checkpoint": "auto"}, {"opset": 11}, {"target": "webgpu"}, {"dtype": "float64"}]
)
def test_a_whole_step(options):
    steps = Steps(NETWORK, loss="cross-entropy", optimizer="sgd", **options)
    trainer = ad.Trainer(steps.model, steps.state)
    batch = DATA | {"x": DATA["x"].astype(options.get("dtype", "float32"))}
    for _ in range(3):
        assert trainer.step(batch, 0.02) == pytest.approx(steps(0.02, **batch)["loss"], 1e-5)
    for name, array in trainer.state.items():
        np.testing.assert_allclose(array, steps.state[name], 0, 1e-5, err_msg=name)


def test_a_resumed_run_ends_with_the_same_bytes(tmp_path):
    step = ad.grad(NETWORK, loss="cross-entropy", optimizer="adamw")
    options = {"batch_size": 16, "threads": 2, "state": ad.initial_state(step, NETWORK)}
    for epochs in (1, 2):
        resumed = ad.fit(step, DATA, epochs=epochs, output=tmp_path / "out", resume=True, **options)
    unbroken = ad.fit(step, DATA, epochs=2, **options)
    on_x86_only = ["convolutions", "products"] * kernel.IS_TUNED
    assert unbroken.compiled == sorted(
        ["elementwise", "scatters", "sums", "transposes", "update", "windows", *on_x86_only]
    )
    assert {name: x.tobytes() for name, x in resumed.state.items()} == {
        n: x.tobytes() for n, x in unbroken.state.items()
    }


@pytest.mark.external
def test_the_places_in_onnxruntimes_table_are_those_of_its_header(tmp_path):
    header = require(next((ROOT / "build" / "cpp-libraries").rglob("onnxruntime_c_api.h"), None), "`make install-cpp`")
    places = re.findall(r"^    (\w+) = (\d+),$", (ROOT / "onnx_autodiff/backends/native/operators.c").read_text(), re.M)
    checks = [("OrtApi", *place) for place in places] + [("OrtCustomOp", "KernelComputeV2", 18)]
    lines = [f"static_assert(offsetof({kind}, {name}) == {place} * sizeof(void *));" for kind, name, place in checks]
    (tmp_path / "places.cc").write_text("\n".join([f'#include "{header}"', "#include <cstddef>", *lines]))
    assert len(places) == 17
    subprocess.run(["c++", "-std=c++17", "-fsyntax-only", tmp_path / "places.cc"], check=True)
