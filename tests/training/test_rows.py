"""A step skips the rows that cannot reach its loss. Its gradients are those of `grad` alone, which skips none."""

import numpy as np
import onnx
import pytest

import onnx_autodiff as ad
from onnx_autodiff.rows import chunks
from tests.support.models import input_names, nodes, op_types, parse, random, run
from tests.training.loop import Steps

WIDTH, VOCABULARY = 128, 1100
BIASES = {
    "added": "f = Cast<to=1>(m)  off = Sub(one, f)  bias = Mul(off, low)  masked = Add(scores, bias)",
    "chosen": "seen = Cast<to=9>(m)  masked = Where(seen, scores, low)",
    "mild": "f = Cast<to=1>(m)  off = Sub(f, one)  masked = Add(scores, off)",  # Padded keys still count.
    "none": "masked = Identity(scores)",
}
_MEAN = "u = Unsqueeze(attention_mask, two)  real = Cast<to=1>(u)  kept = Mul(h, real)"
ENDS = {
    "mean": ("[b, 3]", f"{_MEAN}  pooled = ReduceSum<keepdims=0>(kept, first)  logits = MatMul(pooled, head)"),
    "first": ("[b, 3]", "pooled = Gather<axis=1>(h, zero)  logits = MatMul(pooled, head)"),
    "all": ("[b, 3]", "pooled = ReduceMean<keepdims=0>(h, first)  logits = MatMul(pooled, head)"),
    "tags": ("[b, t, 3]", "logits = MatMul(h, head)"),
    "tokens": (f"[b, t, {VOCABULARY}]", "tied = Transpose(table)  logits = MatMul(h, tied)"),
}


def transformer(bias, end, dtype=np.float32):
    shape, last = ENDS[end]
    heads = "".join(
        f"{x}0 = MatMul(x, w{x})  {x}1 = Reshape({x}0, split)  {x} = Transpose<perm={perm}>({x}1)\n"
        for x, perm in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
    )
    text = f"""g (int64[b, t] input_ids, int64[b, t] attention_mask) => (float{shape} logits)
        <int64[4] split = {{0, 0, 4, 32}}, int64[3] join = {{0, 0, {WIDTH}}}, int64[2] middle = {{1, 2}},
         int64[1] first = {{1}}, int64[1] two = {{2}}, int64 zero = {{0}}> {{
        e = Gather(table, input_ids)  x = LayerNormalization(e, gain)  m = Unsqueeze(attention_mask, middle)
        {heads} scores = MatMul(q, k)  {BIASES[bias]}  p = Softmax(masked)  mixed = MatMul(p, v)
        back = Transpose<perm=[0, 2, 1, 3]>(mixed)  joined = Reshape(back, join)  o = MatMul(joined, wo)
        sum = Add(o, x)  wide = MatMul(sum, wu)  bent = Tanh(wide)  h = Add(bent, sum)  {last} }}"""
    weights = {f"w{name}": random(WIDTH, WIDTH, seed=seed) / 16 for seed, name in enumerate("qkvou")}
    weights |= {"table": random(VOCABULARY, WIDTH) / 8, "head": random(WIDTH, 3) / 16, "gain": 1 + random(WIDTH) / 8}
    weights |= {"one": np.float32(1), "low": np.float32(-10000)}
    used = {name: array.astype(dtype) for name, array in weights.items() if name in text}
    return parse(text if dtype is np.float32 else text.replace("float", "float16").replace("to=1>", "to=10>"), **used)


def batch_for(end, mask):
    rng, mask = np.random.default_rng(0), np.array(mask)
    labels = rng.integers(
        VOCABULARY if end == "tokens" else 3, size=mask.shape if end in ("tags", "tokens") else len(mask)
    )
    labels[..., 1::4] = -100
    return {"input_ids": rng.integers(VOCABULARY, size=mask.shape), "attention_mask": mask, "target": labels}


MASKS = {
    "right": [[1] * 7, [1, 1, 1, 0, 0, 0, 0], [1] * 5 + [0] * 2],
    "left": [[0, 0, 1, 1, 1], [0, 1, 1, 1, 1], [0, 0, 0, 0, 1]],
    "an empty example": [[0, 0, 0], [1, 1, 0], [1, 1, 1]],
    "nothing": [[0, 0]],
}


def loss_for(end):
    return "causal-lm" if end == "tokens" else "cross-entropy"


@pytest.mark.parametrize(("end", "chunk"), [*((end, 2) for end in ENDS), ("tokens", 99)])
@pytest.mark.parametrize("bias", BIASES)
def test_a_step_has_the_gradients_of_the_whole_graph(bias, end, chunk, monkeypatch):
    monkeypatch.setattr(chunks, "_MOST_SCORES", 0)
    monkeypatch.setattr(chunks, "_FEWEST_ROWS", chunk)
    source, options = transformer(bias, end), {"loss": loss_for(end)}
    whole, (step, _) = ad.grad(source, **options), ad.grad(source, **options, optimizer="sgd", split=True)
    assert "NonZero" not in op_types(whole) and ("NonZero" in op_types(step)) == ((bias, end) != ("none", "all"))
    assert ("Loop" in op_types(step)) == (end == "tokens")
    assert ("loss_only" in input_names(step)) == (end in ("tags", "tokens"))
    state = {name: array for name, array in ad.initial_state(step, source).items() if name in input_names(step)}
    for name, mask in MASKS.items():
        wanted = run(whole, batch := batch_for(end, mask))
        for switch in [{}, {"loss_only": True}] if "loss_only" in input_names(step) else [{}]:
            got = run(step, batch | state | switch)
            for key in wanted.keys() - ({"logits"} if switch else set()):
                np.testing.assert_allclose(got[key], wanted[key], 1e-4, 1e-5, err_msg=f"{key} with {name}")


@pytest.mark.parametrize(
    ("bias", "rows"), [("added", [15] * 5), ("mild", [15, 15, 15, 21, 21]), ("none", [15] * 3 + [21] * 2)]
)
def test_only_what_is_proven_is_skipped(bias, rows):
    source = transformer(bias, "mean")
    step, _ = ad.grad(source, loss="cross-entropy", optimizer="sgd", split=True)
    products = [node.output[0] for node in nodes(step) if node.op_type == "MatMul" and node.input[1][0] == "w"]
    step.graph.output.extend(onnx.ValueInfoProto(name=name) for name in products)
    state = {name: array for name, array in ad.initial_state(step, source).items() if name in input_names(step)}
    got = run(step, batch_for("mean", MASKS["right"]) | state)
    assert sorted(got[name].size // WIDTH for name in products) == rows


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("options", [{}, {"lora": "w*"}, {"label_smoothing": 0.1, "checkpoint": "auto"}])
def test_the_trainer_follows_a_loop_that_reads_the_outputs(options, dtype):
    source, batch = transformer("added", "tokens", dtype), batch_for("tokens", MASKS["right"])
    steps = Steps(source, loss="causal-lm", optimizer="sgd", **options)
    trainer = ad.Trainer(steps.model, steps.state)
    wanted = [steps(0.1, **batch)["loss"] for _ in range(12)]
    np.testing.assert_allclose(
        [trainer.step(batch, 0.1) for _ in wanted], wanted, 1e-5 if dtype is np.float32 else 1e-2
    )
    assert wanted[-1] < wanted[0] and trainer.evaluate(batch) == pytest.approx(steps(**batch)["loss"], 1e-2)


def test_verify_checks_the_switch():
    source = transformer("added", "tokens")
    step = ad.grad(source, loss="causal-lm", optimizer="sgd")
    report = ad.verify(source, step)
    assert report.status == "pass" and "skipped rows do not count" in [check.name for check in report.checks]
    (either,) = [node for node in nodes(step) if node.op_type == "Not" and node.input[0] == "loss_only"]
    for node in nodes(step):
        if node.op_type == "Or" and either.output[0] in node.input:
            node.input[:] = [either.output[0]] * 2
    assert [check.name for check in ad.verify(source, step).checks if check.status == "fail"] == [
        "skipped rows do not count"
    ]
