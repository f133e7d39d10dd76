"""Whole fine-tuning jobs: a network in PyTorch, its batches, and how our side gets its file. None has dropout."""

import contextlib
import itertools
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn

from tests.benchmarks import workloads

SMOLLM, ADAPTED = "HuggingFaceTB/SmolLM2-135M-Instruct", ["q_proj", "v_proj"]


def smollm():
    from transformers import LlamaForCausalLM

    return LlamaForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32, use_cache=False)


class MeanPooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = workloads.minilm(), nn.Linear(384, 4)

    def forward(self, input_ids, attention_mask):
        real = attention_mask.unsqueeze(2).float()
        return self.head((self.encoder(input_ids, attention_mask) * real).sum(1) / real.sum(1))


def resnet_top():
    """Its last stage has batch norms again, and is all that trains beside the head."""
    network = workloads.resnet18().requires_grad_(False)
    network[-1] = nn.Linear(512, 10)
    for block in network[9:11].requires_grad_():
        first, relu, second = block.body
        block.body = nn.Sequential(first, nn.BatchNorm2d(512), relu, second, nn.BatchNorm2d(512))
        first.bias = second.bias = None
    return network.train()


def small_cnn():
    stages = ([nn.Conv2d(a, b, 3, padding="same"), nn.ReLU(), nn.MaxPool2d(2)] for a, b in ((1, 16), (16, 32)))
    return nn.Sequential(*itertools.chain(*stages), nn.Flatten(), nn.Linear(32 * 49, 64), nn.ReLU(), nn.Linear(64, 10))


def small_mlp():
    return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))


def answers(length, rows=4):
    def batch(rng):
        ids = rng.integers(1000, 30000, (rows, length))
        return {"input_ids": ids, "target": np.where(np.arange(length) < length // 2, -100, ids)}

    return batch


def padded_texts(rng):
    mask = np.arange(128) < rng.permutation(np.linspace(16, 128, 16).round())[:, None]
    ids = rng.integers(1000, 30000, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "target": rng.integers(4, size=16)}


def arrays(*shape):
    return lambda rng: {"x": rng.standard_normal(shape, np.float32), "target": rng.integers(10, size=shape[0])}


@dataclass(frozen=True)
class Job:
    """`limits` are for our time and our memory over PyTorch's. With a `precision`, genai's builder writes the file."""

    title: str
    network: Callable
    batch: Callable
    limits: tuple[float | None, float]
    options: dict = field(default_factory=lambda: {"loss": "cross-entropy"})
    precision: str | None = None

    def build(self):
        torch.manual_seed(0)
        network = self.network()
        return network if self.network is resnet_top else network.eval()

    def batches(self):
        return [self.batch(np.random.default_rng(seed)) for seed in range(4)]

    def export(self, path):
        if self.precision:
            from tests.comparisons.decoders import build

            with contextlib.redirect_stdout(sys.stderr):
                build(SMOLLM, path.parent, self.precision)
            return
        inputs = {name: torch.from_numpy(array) for name, array in self.batches()[0].items() if name != "target"}
        given = self.build(), tuple(inputs.values()), path
        names = {"input_names": list(inputs), "output_names": ["logits"], "opset_version": 18}
        with warnings.catch_warnings(action="ignore"):
            if "x" in inputs:
                kept = {"training": torch.onnx.TrainingMode.PRESERVE, "do_constant_folding": False}
                torch.onnx.export(*given, dynamo=False, dynamic_axes={"x": {0: "batch"}}, **kept, **names)
            else:
                torch.onnx.export(
                    *given, dynamic_shapes=[{0: "batch", 1: "tokens"}] * len(inputs), verbose=False, **names
                )


_LORA = {"loss": "causal-lm", "lora": [f"*.{name}" for name in ADAPTED]}
JOBS = {
    "smollm": Job("SmolLM2-135M, LoRA, 4x128 tokens", smollm, answers(128), (0.9, 0.8), _LORA),
    "minilm": Job("MiniLM, all weights, 16 padded texts", MeanPooled, padded_texts, (0.8, 0.9)),
    "resnet": Job(
        "ResNet-18's last stage and head, 16x224x224",
        resnet_top,
        arrays(16, 3, 224, 224),
        (0.8, 1),
        {"loss": "cross-entropy", "wrt": ["9.*", "10.*", "13.*"]},
    ),
    "cnn": Job("A small CNN, 32x28x28", small_cnn, arrays(32, 1, 28, 28), (0.9, 1)),
    "mlp": Job("MLP 784-256-256-10, batch 32", small_mlp, arrays(32, 784), (0.8, 1)),
}
LONG_JOBS = {
    "float32": Job("SmolLM2-135M, LoRA, 4x512 tokens", smollm, answers(512), (None, 1), _LORA),
    "int4": Job("The same in int4", smollm, answers(512), (None, 0.5), _LORA | {"lora": "*.qkv_proj"}, "int4"),
}
