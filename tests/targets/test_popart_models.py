"""Whole models for PopART: the examples, control flow, the signature, and what is refused."""

import numpy as np
import onnx
import pytest

import onnx_autodiff as ad
from onnx_autodiff.targets.popart.conformance import violations
from tests.support.models import EXAMPLES, input_names, nodes, op_types, parse, random, run
from tests.targets.support import assert_same_as_default

SIZES = {
    "branch": ["batch=2"],
    "cnn": ["batch=2", "height=8", "width=9"],
    "loop": ["batch=2", "steps=3"],
    "mlp": ["batch=2"],
    "transformer": ["batch=2", "tokens=5"],
}


def refusal(model, **options):
    with pytest.raises(ad.AutodiffError) as caught:
        ad.grad(model, target="popart", **options)
    return caught.value


@pytest.mark.parametrize("name", SIZES)
def test_the_examples_verify_after_a_round_trip_through_a_file(name, tmp_path):
    ad.save(ad.grad(EXAMPLES / f"{name}.onnx", target="popart", dim=SIZES[name]), tmp_path / "derived.onnx")
    written = onnx.load(tmp_path / "derived.onnx")
    assert (written.ir_version, [(entry.domain, entry.version) for entry in written.opset_import]) == (6, [("", 11)])
    assert violations(ad.load(tmp_path / "derived.onnx")) == []
    assert {"branch": "If", "loop": "Loop"}.get(name, "Constant") in op_types(written)
    assert not {"Shape", "ConstantOfShape"} & set(op_types(written))
    ad.verify(EXAMPLES / f"{name}.onnx", tmp_path / "derived.onnx").raise_for_failure()


def test_an_unfixed_size_is_named_with_its_flag():
    error = refusal(parse("g (float[batch, 3] a, float[?, 2] b) => (float[batch, 3] y) { y = Sin(a) }"))
    assert error.exit_code == 2
    assert "--dim batch=N --input-shape b:N,2" in str(error)


def test_integers_become_int32_in_the_signature_and_in_the_numbers():
    text = """g (int64[2] ids) => (float[2, 3] y, int64[2] best) {
        y = Gather(table, ids)  best = ArgMax<axis = 1, keepdims = 0>(y) }"""
    derived = assert_same_as_default(parse(text, table=random(4, 3)), {"ids": [3, -4]})
    types = {value.name: value.type.tensor_type.elem_type for value in (*derived.graph.input, *derived.graph.output)}
    assert types["ids"] == types["best"] == onnx.TensorProto.INT32


def test_a_constant_beyond_32_bits_is_refused_unless_it_stands_for_no_bound():
    text = "g (float[2] x, int64[2] k) => (float[2] y, int64[2] z) { y = Sin(x)  z = Min(k, most) }"
    assert "does not fit in 32 bits" in str(refusal(parse(text, most=2**40)))
    assert_same_as_default(parse(text, most=2**63 - 1), {"x": random(2), "k": [5, -9]})


def test_an_input_with_a_default_becomes_a_constant():
    model = parse("g (float[2] x, float[2] w) => (float[2] y) { y = Mul(x, w) }", w=random(2))
    assert input_names(assert_same_as_default(model, {"x": random(2)}, wrt=["w"])) == ["x", "y_grad"]


def test_weights_are_never_folded_and_never_reversed_by_a_slice():
    text = "g (float[4] x) => (float[4] y) { r = Slice(w, last, far, axis, last)  y = Mul(x, r) }"
    model = parse(text, w=random(4), last=[-1], far=[-9], axis=[0])
    derived = assert_same_as_default(model, {"x": random(4)})
    assert [node.op_type for node in nodes(derived) if "w" in node.input] == ["Gather"]


@pytest.mark.filterwarnings("ignore:no gradient reaches")
def test_a_constant_mask_is_folded_and_zeros_are_not_stored():
    text = """g (float[64, 64] x, float[64, 64] unused) => (float[64, 64] y) {
        s = Shape(x)  ones = ConstantOfShape<value = float[1] {1}>(s)  mask = Trilu(ones)  y = Mul(x, mask) }"""
    derived = assert_same_as_default(
        parse(text), {"x": random(64, 64), "unused": random(64, 64)}, wrt=["x", "unused"], allow_zero=True
    )
    assert set(op_types(derived)) <= {"Constant", "Expand", "Identity", "Mul"}
    assert derived.ByteSize() < 1.5 * 64 * 64 * 4


def test_a_shape_that_is_computed_in_floats_still_fixes_the_seed():
    text = """g (float[1, 1, 4] x) => (float[?, ?, ?] y) {
        s = Shape(x)  f = Cast<to = 1>(s)  more = Mul(f, factor)  t = Cast<to = 7>(more)  y = Resize(x, "", "", t) }"""
    assert_same_as_default(parse(text, factor=np.float32([1, 1, 1.6])), {"x": random(1, 1, 4)}, wrt=["x"])


def test_half_precision_avoids_clip_and_the_fill_of_pad():
    text = "g (float16[3] x) => (float16[5] y) { c = Clip(x, low, high)  y = Pad(c, pads, high) }"
    model = parse(text, low=np.float16(-0.5), high=np.float16(0.5), pads=[1, 1])
    assert "Clip" not in op_types(assert_same_as_default(model, {"x": np.float16([-1, 0.25, 2])}, wrt=["x"]))


def test_reserved_words_are_renamed_inside_and_refused_in_the_signature():
    inner = parse("g (float[2] x) => (float[2] y) { Step___1 = Sin(x)  y = Cos(Step___1) }")
    assert not any(
        "___" in name for node in nodes(assert_same_as_default(inner, {"x": random(2)})) for name in node.output
    )
    assert "keeps for itself" in str(refusal(parse("g (float[2] Step___x) => (float[2] y) { y = Sin(Step___x) }")))


def test_dropout_really_drops_and_its_gradient_uses_the_same_mask():
    model = parse("g (float[4000] x) => (float[4000] y) { y = Dropout(x, p, on) }", p=np.float32(0.25), on=True)
    derived = ad.grad(model, wrt=["x"], target="popart")
    results = run(derived, x=np.ones(4000, np.float32), y_grad=np.ones(4000, np.float32))
    assert "Dropout" not in op_types(derived)
    assert 0.2 < np.mean(results["y"] == 0) < 0.3
    np.testing.assert_allclose(results["x_grad"], results["y"])
    np.testing.assert_allclose(results["y"].max(), 1 / 0.75)


def looping(body, trips="n", going="go", carried="float[3]"):
    text = f"""g (float[3] x) => ({carried} y) {{
        y = Loop({trips}, {going}, x)
            <body = step (int64 i, bool c, {carried} h) => (bool d, {carried} k) {{ {body} }}> }}"""
    return parse(text, n=6, go=True, w=np.float32([1.5, -2, 0.5]), limit=np.float32(9), axis=[0])


UNTIL_LARGE = "k = Mul(h, w)  top = ReduceMax<keepdims = 0>(k)  d = Less(top, limit)"


@pytest.mark.parametrize("stitch", ["safe-add-fwd-outputs", "recompute-minimal", "recompute-all-non-inputs"])
@pytest.mark.parametrize("scale", [1e-3, 1.0, 50.0])
def test_a_loop_that_may_stop_early_stays_a_loop(stitch, scale):
    feeds = {"x": np.float32([1, 2, 3]) * np.float32(scale)}
    derived = assert_same_as_default(looping(UNTIL_LARGE), feeds, wrt=["x", "w"], stitch=stitch)
    assert op_types(derived).count("Loop") == 2


@pytest.mark.parametrize("going", ["go", '""'])
def test_a_loop_may_read_its_counter_and_leave_out_its_condition(going):
    model = looping("d = Identity(c)  f = Cast<to = 1>(i)  a = Add(h, f)  k = Sin(a)", going=going)
    assert op_types(assert_same_as_default(model, {"x": random(3)}, wrt=["x"])).count("Loop") == 2


def test_a_while_loop_that_only_counts_gets_a_trip_count():
    text = """g (float[3] x) => (float[?, 3] y) {
        last, end, y = Loop(, go, x, zero) <body =
            step (int64 i, bool c, float[3] h, int64 t) => (bool d, float[3] k, int64 u, float[3] row) {
                k = Sin(h)  row = Mul(k, h)  u = Add(t, two)  d = Less(u, seven) }> }"""
    derived = assert_same_as_default(parse(text, go=True, zero=0, two=2, seven=7), {"x": random(3)})
    assert op_types(derived).count("Loop") == 2
    assert [dim.dim_value for dim in derived.graph.output[0].type.tensor_type.shape.dim] == [4, 3]


def test_a_counter_may_be_compared_as_a_float_unless_the_bound_is_fed():
    model = looping("f = Cast<to = 1>(i)  d = Less(f, limit)  a = Div(h, limit)  b = Sin(a)  k = Add(b, h)", trips='""')
    assert op_types(assert_same_as_default(model, {"x": random(3)}, wrt=["x"])).count("Loop") == 2
    assert "decides how many trips" in str(refusal(model, wrt=["limit"], weights="inputs"))


def test_a_loop_of_no_trips_is_left_out():
    model = looping("d = Identity(c)  k = Sin(h)", trips="none")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(0), "none"))
    assert "Loop" not in op_types(assert_same_as_default(model, {"x": random(3)}, wrt=["x"]))


def test_per_sample_gradients():
    ad.verify(EXAMPLES / "mlp.onnx", per_sample=True, target="popart", dim=["batch=2"]).raise_for_failure()


def test_a_loop_inside_a_branch():
    text = """g (float[3] x, bool c) => (float[3] y) { y = If(c) <
        then_branch = a () => (float[3] p) { p = Loop(n, go, x) <body =
            step (int64 i, bool e, float[3] h) => (bool d, float[3] k) { d = Identity(e)  k = Sin(h) }> },
        else_branch = b () => (float[3] q) { q = Cos(x) }> }"""
    for taken in (True, False):
        assert_same_as_default(parse(text, n=3, go=True), {"x": random(3), "c": taken})


def test_a_node_that_cannot_run_at_the_fixed_sizes_is_refused():
    assert "no window fits" in str(refusal(EXAMPLES / "cnn.onnx", dim=["batch=1", "height=0", "width=0"]))
    assert "index 7 lies outside" in str(refusal(parse("g (float[5] x) => (float y) { y = Gather(x, at) }", at=7)))


def test_a_short_loop_whose_state_grows_is_unrolled():
    model = looping("d = Identity(c)  s = Sin(h)  k = Concat<axis = 0>(s, w)", carried="float[?]")
    assert "Loop" not in op_types(assert_same_as_default(model, {"x": random(3)}, wrt=["x", "w"]))
    with pytest.raises(ad.AutodiffError, match="--stop-gradient"):
        ad.grad(model, wrt=["x"], stop_gradient=["s"], target="popart")


def test_a_trip_count_may_be_computed_in_floats():
    text = """g (float[3] x) => (float[?] y) {
        size = Size(x)  f = Cast<to = 1>(size)  half = Div(f, two)  up = Ceil(half)  n = Cast<to = 7>(up)
        y = Loop(n, go, x) <body = step (int64 i, bool c, float[?] h) => (bool d, float[?] k) {
            d = Identity(c)  s = Sin(h)  k = Concat<axis = 0>(s, h) }> }"""
    assert_same_as_default(parse(text, two=np.float32(2), go=True), {"x": random(3)})


def test_a_scan_that_no_gradient_passes_becomes_a_loop_too():
    text = """g (float[4] x, float[4] z) => (float[4] y) {
        r = Scan<num_scan_inputs = 1, body = b (float a) => (float s) { s = Cos(a) }>(z)  y = Mul(x, r) }"""
    assert "Loop" in op_types(assert_same_as_default(parse(text), {"x": random(4), "z": random(4, seed=1)}, wrt=["x"]))


def test_a_function_is_inlined_at_each_of_its_shapes():
    text = """g (float[2, 3] a, float[5] b) => (float[2, 3] y, float[5] z) { y = local.f(a)  z = local.f(b) }
        <domain: "local", opset_import: ["" : 21]> f (p) => (q) { s = Softmax<axis = 0>(p)  q = Mul(s, p) }"""
    assert not assert_same_as_default(parse(text), {"a": random(2, 3), "b": random(5)}).functions


def test_a_sequence_of_constants_is_not_folded_into_a_tensor():
    text = "g (float[2] x) => (float[4] y) { s = SequenceEmpty()  t = SequenceInsert(s, x)  u = SequenceInsert(t, x) "
    error = refusal(parse(text + "y = ConcatFromSequence<axis = 0>(u) }"))
    assert {blocker.reason for blocker in error.blockers} == {"PopART has no sequences or optionals"}


def test_a_pure_while_loop_is_refused():
    (blocker,) = refusal(looping(UNTIL_LARGE, trips='""'), wrt=["x"]).blockers
    assert (blocker.operator, blocker.reason) == ("Loop", "it has no limit on its trips")


def test_every_node_at_fault_is_listed():
    text = """g (float[4] x) => (float[4] y, int64[1, ?] found, float[4] wide, float[4] first) {
        y = Sin(x)
        [search] found = NonZero(x)
        [up] d = Cast<to = 11>(x)  [down] wide = Cast<to = 1>(d)
        [pack] s = SequenceConstruct(x, y)  [pick] first = SequenceAt(s, zero) }"""
    error = refusal(parse(text, zero=0), wrt=["x"], of=["y"])
    reasons = {blocker.node: blocker.reason for blocker in error.blockers}
    assert error.exit_code == 3
    assert set(reasons) == {"search", "up", "down", "pack", "pick"}
    assert "depends on the data" in reasons["search"] and "float64" in reasons["up"] and "sequences" in reasons["pack"]


def test_a_range_too_long_to_fold_is_made_at_run_time():
    text = """g (float[2] x, int32[2] at) => (float[2] y, int32[2] z) {
        y = Sin(x)  all = Range(start, end, step)  z = Gather(all, at) }"""
    model = parse(text, start=np.int32(5), end=np.int32(2**25 + 9), step=np.int32(2))
    assert assert_same_as_default(model, {"x": random(2), "at": np.int32([12345, -1])}).ByteSize() < 100_000


def test_an_empty_cache_leaves_the_signature():
    text = (
        "g (float[2, 3] x, float[past, 3] cache) => (float[?, 3] y) { k = Mul(x, w)  y = Concat<axis = 0>(cache, k) }"
    )
    model = parse(text, w=random(3))
    derived = ad.grad(model, target="popart", dim=["past=0"])
    assert input_names(derived) == ["x", "y_grad"]
    ad.verify(model, derived).raise_for_failure()
