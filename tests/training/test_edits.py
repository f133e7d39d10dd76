"""A new head, added Dropout, rates by group, and training 8-bit weights."""

import json

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import onnx_autodiff as ad
from tests.support.command import succeeds
from tests.support.models import as_proto, input_names, op_types, output_names, parse, random, run, write
from tests.training.loop import Steps
from tests.tuning.models import cnn, encoder, mlp

TOKENS = {
    "input_ids": np.array([[1, 5, 12, 2], [1, 14, 2, 3]]),
    "attention_mask": np.array([[1, 1, 1, 1], [1, 1, 1, 0]]),
}
PIXELS, POINTS = {"pixels": random(2, 3, 8, 8)}, {"x": random(2, 2)}
VIT = """g (float[2, 3, 4] x) => (float[2, 4, 4] hidden) {
    t = Expand(token, sizes)  c = Concat<axis = 1>(t, x)  m = MatMul(c, w)  hidden = Tanh(m) }"""
SEGMENTER = "g (float[N, 3, H, W] pixels) => (float[N, 2, H, W] y) { a = Conv(pixels, k)  h = Relu(a)  y = Conv(h, j) }"


def masked_mean(hidden):
    mask = TOKENS["attention_mask"][..., None]
    return (hidden * mask).sum(1) / mask.sum(1)


def value_of(model, name, feeds):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    copy.graph.output.add(name=name)
    return run(copy, feeds)[name]


HEADS = {
    "behind a Softmax": (cnn(), PIXELS, {}, "f", None, "in place of Gemm"),
    "of an MLP at opset 9": (mlp(opset=9, ir_version=4), POINTS, {}, "h", None, "in place of MatMul"),
    "on a feature map": (cnn(), PIXELS, {"head_from": "b"}, "b", lambda x: x.mean((2, 3)), "the mean of 'b'"),
    "on an encoder": (encoder(), TOKENS, {}, "last_hidden_state", masked_mean, "where 'attention_mask' is 1"),
    "on each token": (encoder(), TOKENS, {"head_pooling": "none"}, "last_hidden_state", None, "reads 'last_hidden"),
    "on a class token": (
        parse(VIT, token=random(1, 1, 4), sizes=[2, 1, 4], w=random(4, 4)),
        {"x": random(2, 3, 4)},
        {},
        "hidden",
        lambda x: x[:, 0],
        "the first position of",
    ),
    "on each pixel": (
        parse(SEGMENTER, k=random(4, 3, 1, 1), j=random(2, 4, 1, 1)),
        PIXELS,
        {},
        "h",
        lambda x: np.moveaxis(x, 1, -1),
        "in place of Conv",
    ),
}


@pytest.mark.parametrize("name", HEADS)
def test_a_new_head(name, tmp_path):
    model, feeds, options, value, pool, note = HEADS[name]
    source, step = write(model, tmp_path / "m.onnx"), tmp_path / "step.onnx"
    flags = [f"--{key.replace('_', '-')}={given}" for key, given in options.items()]
    printed = succeeds(
        "grad", source, "--head=7", *flags, "--loss=cross-entropy", "--optimizer=sgd", "--verify", "-o", step
    )
    assert note in printed.out
    state = ad.initial_state(step)
    weight, bias = (random(*state[key].shape) for key in ("new_head.weight", "new_head.bias"))
    exported = ad.export(model, state | {"new_head.weight": weight, "new_head.bias": bias})
    onnx.checker.check_model(exported, full_check=True)
    assert (input_names(exported), output_names(exported)) == (list(feeds), ["logits"])
    assert exported.opset_import[0].version == model.opset_import[0].version
    features, logits = value_of(model, value, feeds), run(exported, feeds)["logits"]
    logits = np.moveaxis(logits, 1, -1) if logits.ndim == 4 else logits
    np.testing.assert_allclose(
        logits, (pool or np.asarray)(features) @ weight.reshape(7, -1).T + bias, rtol=1e-4, atol=1e-5
    )


def test_a_head_trains_beside_what_is_chosen_and_can_be_replaced_again():
    for options, trained in (({"wrt": "k2"}, {"k2"}), ({"lora": "k2"}, {"k2.lora_A", "k2.lora_B"})):
        steps = Steps(cnn(), head=2, loss="cross-entropy", optimizer="sgd", **options)
        assert {name for name in steps.state if "optimizer" not in name} == {
            *trained,
            "new_head.weight",
            "new_head.bias",
        }
        steps(**PIXELS, target=np.array([0, 1]))
        tuned = ad.export(cnn(), steps.state)
        np.testing.assert_allclose(
            run(tuned, PIXELS)["logits"], steps(**PIXELS, target=np.array([0, 1]))["logits"], atol=1e-5
        )
    again = ad.export(tuned, Steps(tuned, head=4, loss="mse", optimizer="sgd").state)
    assert (op_types(again).count("Gemm"), run(again, PIXELS)["logits"].shape) == (1, (2, 4))


def test_dropout_goes_where_a_transformer_had_it():
    options = {"head": 3, "loss": "cross-entropy", "optimizer": "sgd", "add_dropout": 0.3}
    steps, batch = Steps(encoder(), **options), TOKENS | {"target": np.array([0, 1])}
    (record,) = (edit for edit in ad_edits(steps.model) if edit["edit"] == "dropouts")
    assert record["values"] == ["p", "o", "e", "new_head/features"]
    assert len({float(steps(0, **batch)["loss"]) for _ in range(3)}) == 3
    assert "Dropout" not in op_types(ad.export(encoder(), steps.state))
    ad.verify(encoder(), steps.model).raise_for_failure()
    (record,) = (e for e in ad_edits(ad.grad(encoder(), wrt="gain", **options)) if e["edit"] == "dropouts")
    assert record["values"] == ["new_head/features"]


def ad_edits(step):
    return json.loads(as_proto(step).metadata_props[0].value)["transforms"][0]["edits"]


def test_rates_multiply_by_group():
    plain, scaled = (
        Steps(mlp(), loss="mse", optimizer="adamw", rate_scale=s) for s in ([], {"w*": 3, "w2": 0.5, "b1": 0})
    )
    start = plain.state
    for steps in (plain, scaled):
        steps(**POINTS, target=random(2, 3))
    for name, factor in {"w1": 3, "w2": 1.5, "b1": 0, "b2": 1}.items():
        np.testing.assert_allclose(
            scaled.state[name] - start[name], factor * (plain.state[name] - start[name]), atol=1e-6
        )
    ad.verify(mlp(), scaled.model).raise_for_failure()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rate_scale": "w1"}, "takes SELECTOR=F"),
        ({"rate_scale": "w1=2", "freeze": "w1"}, "no weight that trains"),
        ({"head": 2, "head_from": "w1"}, "no value that the main graph computes"),
        ({"head_from": "h"}, "needs --head"),
        ({"requantize": True}, "finds no 8-bit weight"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ad.UsageError, match=message):
        ad.grad(mlp(), loss="mse", optimizer="sgd", **options)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"pixels": random(32, 3, 8, 8)}])

    def get_next(self):
        return next(self.batches, None)


QUANTIZERS = {
    "dynamic": lambda *files: quantization.quantize_dynamic(*files, weight_type=quantization.QuantType.QUInt8),
    "QDQ": lambda *files: quantization.quantize_static(*files, Calibration(), per_channel=True, reduce_range=True),
}


@pytest.mark.parametrize("how", QUANTIZERS)
def test_an_int8_model_learns_and_stays_int8(how, tmp_path):
    original, source = write(cnn(opset=17), tmp_path / "float.onnx"), tmp_path / "int8.onnx"
    QUANTIZERS[how](original, source)
    teacher = cnn(opset=17)
    teacher.graph.initializer[2].CopyFrom(onnx.numpy_helper.from_array(random(8, 5) + random(8, 5, seed=1) / 2, "w"))
    step, data = (
        ad.grad(source, teacher=teacher, loss="kl", requantize=True, optimizer="adam"),
        {"pixels": random(32, 3, 8, 8)},
    )
    ad.verify(source, step).raise_for_failure()

    def stored(model):
        return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in as_proto(model).graph.initializer}

    before, untrained = stored(source), stored(ad.export(source, ad.initial_state(step)))
    assert all(np.array_equal(untrained[name], before[name]) for name in before)
    fitted = ad.fit(step, data, validation=data, epochs=40, learning_rate=0.003)
    tuned = ad.export(source, fitted.state)
    assert op_types(tuned) == op_types(source)
    assert {n: (x.dtype, x.shape) for n, x in stored(tuned).items()} == {
        n: (x.dtype, x.shape) for n, x in before.items()
    }
    assert not any(np.array_equal(stored(tuned)[name], before[name]) for name in ("k1_quantized", "w_quantized"))
    got, wanted = (run(model, data)["chances"] for model in (tuned, teacher))
    assert np.sum(wanted * np.log(wanted / np.maximum(got, 1e-3))) / 32 < fitted.before["loss"] / 3


def test_adapters_with_their_own_ranks_and_dropout():
    steps = Steps(
        mlp(), lora="@weights", lora_rank=3, lora_ranks={"w2": 1}, lora_dropout=0.5, loss="mse", optimizer="sgd"
    )
    assert [steps.state[f"{name}.lora_A"].shape for name in ("w1", "w2")] == [(3, 2), (1, 12)]
    batch = POINTS | {"target": random(2, 3)}
    assert len({float(steps(0, **batch)["loss"]) for _ in range(3)}) == 1  # Only the adapters drop, and they are zero.
    steps(0.1, **batch)
    assert len({float(steps(0, **batch)["loss"]) for _ in range(3)}) == 3
    wanted = np.mean((run(ad.export(mlp(), steps.state), POINTS)["y"] - batch["target"]) ** 2)
    assert ad.Trainer(steps.model, steps.state).evaluate(batch) == pytest.approx(wanted, 1e-5)
    ad.verify(mlp(), steps.model).raise_for_failure()
