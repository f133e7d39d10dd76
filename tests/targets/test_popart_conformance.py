"""The checker, on models written by hand: one that conforms, and one that does not for each kind of rule."""

import numpy as np
import onnx
import pytest

from onnx_autodiff.graph.proto import from_proto
from onnx_autodiff.targets.popart.conformance import Rule, violations

PLAIN = "g (float[2, 3] x) => (float[2, 3] y) { y = Relu(x) }"


def model_of(text, opset=11, ir_version=6):
    return onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["" : {opset}]> {text}')


def graph(nodes, y="float[2, 3]", inputs=""):
    return f"g (float[2, 3] x{inputs}) => ({y} y) {{ {nodes} }}"


def longs(name, *items):
    return f"{name} = Constant<value = int64[{len(items)}] {{{', '.join(map(str, items))}}}>()"


def branches(then, otherwise="b () => (float[2, 3] q) { q = Neg(x) }"):
    return graph(f"y = If(c) <then_branch = {then}, else_branch = {otherwise}>", inputs=", bool c")


def loop(body, trips="n", going="go", inputs="", following="float[2, 3]"):
    return graph(
        f"""n = Constant<value = int64 {{3}}>()  go = Constant<value = bool {{1}}>()
        y = Loop({trips}, {going}, x) <body = step (int64 i, bool c, float[2, 3] h) => (bool d, {following} k) {{
            d = Identity(c) {body} }}>""",
        inputs=inputs,
    )


def image(nodes, y):
    return f"g (float[1, 1, 4] x, float[1, 1, 2] w) => ({y}) {{ {nodes} }}"


REVERSAL = f"{longs('s', -1)} {longs('e', -9)} {longs('a', 0)} {longs('t', -1)}"
TABLE = "c = Constant<value = float[2, 3] {1, 2, 3, 4, 5, 6}>()"

RESHAPING = "a () => (float[2, 3] p) { p = Reshape(h, s) }"
NESTED_IF = f"k = If(c) <then_branch = {RESHAPING}, else_branch = b () => (float[2, 3] q) {{ q = Neg(h) }}>"

CONFORMING = [
    loop(NESTED_IF.replace("p = ", f"{longs('s', 2, 3)} p = ")),
    loop("k = Reshape(h, s)").replace("n = ", f"{longs('s', 2, 3)} n = ", 1),
    branches(RESHAPING.replace("(h", "(x")).replace("y = If", f"{longs('s', 2, 3)} y = If"),
    PLAIN,
    graph(f"{REVERSAL} y = Slice(x, s, e, a, t)"),
    graph(f"{longs('a', 1, 2)} {longs('b', 1, 1)} s = Add(a, b) y = Reshape(x, s)"),
    graph("k = ArgMax(x) y = Cast<to = 6>(k)", y="int32[1, 3]"),
    loop("j = Cast<to = 6>(i)  f = Cast<to = 1>(j)  k = Add(h, f)"),
    branches("a () => (float[2, 3] p) { p = Identity(x) }"),
]

FAULTY = [
    (Rule.VERSION, "imports ai.onnx 13", model_of(PLAIN, opset=13)),
    (Rule.VERSION, "IR version is 8", model_of(PLAIN, ir_version=8)),
    (Rule.STRUCTURE, "not valid at opset 11", graph("y = Add(x, k)", inputs=", int32[2, 3] k")),
    (Rule.STRUCTURE, "has functions", PLAIN + '<domain: "local", opset_import: ["" : 11]> f (a) => (b) { b = Neg(a) }'),
    (Rule.STRUCTURE, "comes before", "g (float x) => (float y) <float h> { y = Neg(h)  h = Neg(x) }"),
    (Rule.STRUCTURE, "has an initializer", "g (float x = {1}) => (float y) { y = Neg(x) }"),
    (Rule.OPERATOR, "no such operator", graph("y = Hardmax(x)")),
    (Rule.TYPE, "input 'x' holds float64", "g (double[2] x) => (double[2] y) { y = Neg(x) }"),
    (Rule.TYPE, "input 'k' holds int64", graph("y = Gather(x, k)", inputs=", int64[2] k")),
    (Rule.TYPE, "input 1 may not hold int64", graph(f"{longs('k', 1, 0)} y = Gather(x, k)")),
    (Rule.TYPE, "result holds int64", graph("k = Cast<to = 7>(x)  y = Cast<to = 1>(k)")),
    (Rule.TYPE, "may not hold int64", graph("k = ArgMax(x)  j = Neg(k)  y = Cast<to = 6>(j)", y="int32[1, 3]")),
    (Rule.TYPE, "may not hold int64", loop("j = Neg(i)  f = Cast<to = 1>(j)  k = Add(h, f)")),
    (Rule.TYPE, "is not a tensor", "g (seq(float) x) => (seq(float) x) { }"),
    (Rule.SHAPE, "no fixed shape", "g (float[n] x) => (float[n] y) { y = Neg(x) }"),
    (Rule.SHAPE, "no elements", graph("e = Constant<value = float[0, 3] {}>()  y = Concat<axis = 0>(e, x)")),
    (Rule.SHAPE, "fewer than 3 axes", graph("y = BatchNormalization(x, s, s, s, s)", inputs=", float[3] s")),
    (Rule.ATTRIBUTE, "dilations", image("y = ConvTranspose<dilations = [2]>(x, w)", "float[1, 1, 6] y")),
    (
        Rule.ATTRIBUTE,
        "count_include_pad",
        image("y = AveragePool<kernel_shape = [1], count_include_pad = 1>(x)", "float[1, 1, 4] y"),
    ),
    (Rule.ATTRIBUTE, "axis=-1", graph("y = Gather<axis = -1>(x, k)", inputs=", int32[3] k")),
    (Rule.ATTRIBUTE, "attribute seed", graph("y = RandomUniformLike<seed = 1.0>(x)")),
    (Rule.ATTRIBUTE, "lacks the attribute axis", graph(f"{longs('k', 3)} y, at = TopK(x, k)")),
    (Rule.OPERAND, "2 outputs", image("y, at = MaxPool<kernel_shape = [1]>(x)", "float[1, 1, 4] y")),
    (Rule.OPERAND, "empty name", loop("k = Neg(h)", going='""')),
    (Rule.CONSTANT, "not known at import", graph("y = Clip(x, low)", inputs=", float low")),
    (Rule.CONSTANT, "not known at import", graph(f"{longs('a', -2, -3)} s = Neg(a)  y = Reshape(x, s)")),
    (Rule.CONSTANT, "not known at import", loop("k = Neg(h)", trips="m", inputs=", int64 m")),
    (
        Rule.CONSTANT,
        "may not hold float16",
        "g (float16[2] x) => (float16[2] y) { one = Constant<value = float {1}>() "
        "low = Cast<to = 10>(one)  y = Clip(x, low) }",
    ),
    (Rule.SUBGRAPH, "only in the main graph", loop("s = Shape(h)  k = Reshape(h, s)")),
    (Rule.SUBGRAPH, "initializers", branches("a () => (float[2, 3] p) <float two = {2}> { p = Mul(x, two) }")),
    (Rule.SUBGRAPH, "2 graphs are named 'b'", branches("b () => (float[2, 3] p) { p = Abs(x) }")),
    (Rule.SUBGRAPH, "outer value", branches("a () => (float[2, 3] x) { }")),
    (Rule.SUBGRAPH, "different shapes", branches("a () => (float[4, 3] p) { p = Concat<axis = 0>(x, x) }")),
    (Rule.SUBGRAPH, "changes shape", loop("k = Concat<axis = 0>(h, h)", following="float[4, 3]")),
    (Rule.NAME, "Gradient___", "g (float Gradient___x) => (float y) { y = Neg(Gradient___x) }"),
    (Rule.NAME, "lossScaling_", "g (float x) => (float my_lossScaling_) { my_lossScaling_ = Neg(x) }"),
    (Rule.STORAGE, "int32_data", graph("m = Constant<value = bool[3] {1, 0, 1}>()  y = Where(m, x, x)")),
    (Rule.STORAGE, "past their end", graph("m = Constant<value = bool[3] {1, 0, 1}>()  y = Where(m, x, x)")),
    (Rule.CONSTANT, "1 is not known at import", loop(f"{longs('s', 2, 3)} {NESTED_IF}")),
    (Rule.MISREAD, "never drops", graph("y = Dropout(x)")),
    (Rule.MISREAD, "do not wrap", graph("k = Constant<value = int32[2] {0, -1}>()  y = Gather(x, k)")),
    (Rule.MISREAD, "slices a constant", graph(f"{REVERSAL} {TABLE} r = Slice(c, s, e, a, t)  y = Add(x, r)")),
    (
        Rule.MISREAD,
        "off by default",
        graph(f"{longs('s', 0)} {longs('e', 2)} y = Slice(x, s, e, s, e)", y="float[1, 3]"),
    ),
    (Rule.MISREAD, "by Identity", "g (float[2, 1] x) => (float[2, 1] y) { y = ReduceL2<axes = [1]>(x) }"),
    (Rule.MISREAD, "negative pads", graph(f"{longs('p', 1, 0, -1, 0)} y = Pad(x, p)")),
    (Rule.MISREAD, "fewer entries", graph(f"{longs('s', 3)} y = Expand(x, s)")),
    (
        Rule.MISREAD,
        "instead of stacking",
        graph("y = Scan<num_scan_inputs = 1, body = b (float[3] r) => (float[3] s) { s = Neg(r) }>(x)"),
    ),
]


def with_raw_booleans(model):
    for node in model.graph.node:
        if node.output == ["go"]:
            node.attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(np.array(True)))
    return model


@pytest.mark.parametrize("text", CONFORMING, ids=range(len(CONFORMING)))
def test_a_conforming_model_has_no_violation(text):
    assert violations(from_proto(with_raw_booleans(model_of(text)))) == []


@pytest.mark.parametrize(("rule", "words", "model"), FAULTY, ids=[f"{rule}: {words}" for rule, words, _ in FAULTY])
def test_each_fault_is_found(rule, words, model):
    found = violations(from_proto(model_of(model) if isinstance(model, str) else model))
    assert any(violation.rule is rule and words in violation.reason for violation in found), found


def test_every_kind_of_rule_has_a_failing_example():
    assert {rule for rule, _, _ in FAULTY} == set(Rule)
