"""What `--checkpoint auto` saves and costs on a deep transformer."""

import tempfile
import warnings
from pathlib import Path

import numpy as np

from tests.benchmarks.processes import call_in_process, load_session, print_table
from tests.benchmarks.sides import Side, best_times

# A batch at which activations outweigh the gradients and the new weights, which are part of the peak too.
LAYERS, WIDTH, BATCH, TOKENS = 24, 256, 16, 256
VARIANTS = {"plain": None, "lean": "auto"}


def write_models(folder, dropout):
    import torch
    from transformers import BertConfig, BertModel

    import onnx_autodiff as ad
    from tests.benchmarks.workloads import FirstOutput

    folder, ratios = (
        Path(folder),
        dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), float(dropout)),
    )
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_attention_heads": 4, "vocab_size": 1000}
    bert = BertModel(BertConfig(num_hidden_layers=LAYERS, attn_implementation="eager", **sizes, **ratios), False)
    for weight in bert.parameters():
        weight.data += 0.01 * torch.randn_like(weight)
    ids = torch.randint(1000, (BATCH, TOKENS))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            FirstOutput(bert, ("input_ids",)).train(),
            (ids,),
            folder / "model.onnx",
            input_names=["ids"],
            dynamic_axes={"ids": {0: "batch"}},
            training=torch.onnx.TrainingMode.TRAINING,
            opset_version=17,
            dynamo=False,
        )
    np.savez(folder / "data.npz", ids=ids.numpy(), target=torch.randn(BATCH, TOKENS, WIDTH).numpy())
    for name, checkpoint in VARIANTS.items():
        step = ad.grad(folder / "model.onnx", loss="mse", optimizer="sgd", checkpoint=checkpoint)
        ad.save(step, folder / f"{name}.onnx")


def first_step(path, data):
    """At a rate of 1, the change in each weight is its gradient. The state fixes dropout's masks."""
    import safetensors.numpy

    yield
    session, state = (
        load_session(path, False),
        safetensors.numpy.load_file(Path(path).with_suffix(".state.safetensors")),
    )
    feeds, weights = (
        {**state, **np.load(data), "learning_rate": np.array(1, np.float32)},
        [n for n in state if state[n].ndim],
    )

    def step():
        return session.run([f"{name}_next" for name in weights], feeds)

    yield step, lambda: ((state[name], state[name] - following) for name, following in zip(weights, step()))


def compare(dropout, folder):
    call_in_process(write_models, folder, dropout)
    sides = [Side(first_step, folder / f"{name}.onnx", folder / "data.npz") for name in VARIANTS]
    plain_time, lean_time = best_times(sides, 10)
    weights = (folder / "plain.state.safetensors").stat().st_size / 1e6
    plain, lean = (side.ask("memory") - weights for side in sides)
    expected, got = (np.array(side.ask("sketch")) for side in sides)
    assert np.linalg.norm(got - expected) <= 1e-5 * np.linalg.norm(expected), "the gradients differ"
    for side in sides:
        side.close()
    return f"{dropout}", f"{plain:.0f}", f"{lean:.0f}", f"{plain / lean:.1f}", f"{lean_time / plain_time:.2f}"


def main():
    with tempfile.TemporaryDirectory() as folder:
        rows = [compare(dropout, Path(folder)) for dropout in (0, 0.1)]
    print_table(
        ("Dropout", "Peak beyond the weights, MB", "With `--checkpoint auto`", "Times less", "Time ratio"), rows
    )
