"""Runs that must end alike on any number of ranks."""

import numpy as np
from safetensors.numpy import save_file

import onnx_autodiff as ad
from onnx_autodiff.runtime.ranks import launched
from tests.runtime.problems import classifier, in_batches, labelled, with_modes
from tests.support.models import parse, random

TWO_HEADS = parse(
    "g (float[N, 4] x) => (float[N, 3] y, float[N, 3] z) { h = MatMul(x, w)  y = MatMul(h, a)  z = MatMul(h, b) }",
    w=random(4, 5) / 2,
    a=random(5, 3) / 2,
    b=random(5, 3, seed=1) / 2,
)
TOKENS = parse("g (int64[N, T] x) => (float[N, T, 5] y) { y = Gather(w, x) }", w=random(5, 5))


def masked(labels, seed=0):
    return np.where(random(*labels.shape, seed=seed) > 0, labels, -100)


def cases():
    """Each is a model, its data, and the options of `grad`. Batches of 8 leave 21 examples an odd last one."""
    (x, labels), tokens = labelled(21).values(), np.random.default_rng(0).integers(5, size=(21, 4))
    sparse, two = {"x": x, "target": masked(labels)}, {"x": x, "y_target": masked(labels)}
    return {
        "uneven": (classifier(), labelled(21), {"optimizer": "adam", "momentum": None, "clip_norm": 0.5}),
        "an empty share": (classifier(), labelled(17), {"accumulate": 2}),
        "sum": (classifier(), labelled(17), {"reduction": "sum"}),
        "ignored labels": (classifier(), sparse, {}),
        "no labels on one rank": (classifier(), [{"x": x[:4], "target": [-100, -100, 0, 1]}], {}),
        "an iterable": (classifier(), in_batches(sparse, 5), {}),
        "adapters": (classifier(), labelled(21), {"lora": ["w1"], "lora_rank": 2, "lora_alpha": 2}),
        "mse": (classifier(), {"x": x, "target": random(21, 3)}, {"loss": ["mse"]}),
        "causal-lm": (TOKENS, {"x": tokens, "target": masked(tokens)}, {"loss": ["causal-lm"]}),
        "labels and mse": (TWO_HEADS, two | {"z_target": random(21, 3)}, {"loss": ["y=cross-entropy", "z=mse*0.3"]}),
        "labels and a sum": (TWO_HEADS, sparse, {"loss": ["y=cross-entropy", "z=sum*0.01"]}),
        "two sets of labels": (
            TWO_HEADS,
            two | {"z_target": masked(labels, seed=1)},
            {"loss": ["y=cross-entropy", "z=cross-entropy"]},
        ),
    }


def fitted(source, data, options, **settings):
    step = ad.grad(source, **{"loss": ["cross-entropy"], "optimizer": "sgd", "momentum": 0.9} | options)
    return ad.fit(step, data, state=ad.initial_state(step, source), learning_rate=0.03, threads=1, **settings)


def outcome(source, data, options):
    result = fitted(source, data, options, epochs=3, batch_size=8, validation=data)
    return result.state | {"losses": np.array([(epoch.loss, epoch.validation_loss) for epoch in result.epochs])}


def write_outcomes(folder):
    rank = launched().rank
    for name, case in cases().items():
        save_file(outcome(*case), f"{folder}/{name}.{rank}")
    save_file(fitted(with_modes(), [labelled(7)], {}).state, f"{folder}/statistics.{rank}")
    # Each rank reaches one row of `w`, which then shows its mask.
    text = """g (float[N, 2] x) => (float[N, 200] y) <float half = {0.5}, bool on = {1}> {
        h = MatMul(x, w)  y = Dropout(h, half, on) }"""
    source = parse(text, w=np.zeros((2, 200), np.float32))
    save_file(fitted(source, [{"x": np.eye(2)}], {"loss": ["sum"]}).state, f"{folder}/masks.{rank}")
