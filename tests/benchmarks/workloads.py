"""The networks that are timed, in PyTorch, and their exports. None has dropout, and batch norm is folded away."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn


class Residual(nn.Module):
    def __init__(self, body, shortcut=None, after=None):
        super().__init__()
        self.body, self.shortcut, self.after = body, shortcut or nn.Identity(), after or nn.Identity()

    def forward(self, x):
        return self.after(self.body(x) + self.shortcut(x))


class FirstOutput(nn.Module):
    def __init__(self, inner, keywords=()):
        super().__init__()
        self.inner, self.keywords = inner, keywords

    def forward(self, *inputs):
        return (self.inner(**dict(zip(self.keywords, inputs))) if self.keywords else self.inner(*inputs))[0]


def conv(inputs, outputs, kernel, stride=1, groups=1, gain=1.0):
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups)
    nn.init.normal_(layer.weight, std=gain * (2 / layer.weight[0].numel()) ** 0.5)
    return layer


def classifier(layers, width):
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000))


def mlp():
    return nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))


def resnet18():
    layers, width = [conv(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for wider in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = wider // width
        body = nn.Sequential(conv(width, wider, 3, stride), nn.ReLU(True), conv(wider, wider, 3, gain=0.3))
        layers.append(Residual(body, conv(width, wider, 1, stride) if stride > 1 else None, nn.ReLU(True)))
        width = wider
    return classifier(layers, width)


def mobilenet_v2():
    layers, width = [conv(3, 32, 3, 2), nn.ReLU6(True)], 32
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]
    for expansion, outputs, repeats, first_stride in stages:
        for stride in (first_stride, *[1] * (repeats - 1)):
            inner = width * expansion
            widen = [conv(width, inner, 1), nn.ReLU6(True)] * (expansion > 1)
            body = nn.Sequential(
                *widen, conv(inner, inner, 3, stride, inner), nn.ReLU6(True), conv(inner, outputs, 1, gain=0.5)
            )
            layers.append(Residual(body) if (stride, width) == (1, outputs) else body)
            width = outputs
    return classifier([*layers, conv(width, 1280, 1), nn.ReLU6(True)], 1280)


def minilm():
    from transformers import BertModel

    bert = BertModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False)
    return FirstOutput(bert, ("input_ids", "attention_mask", "token_type_ids"))


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=6, use_cache=False))
    for weight in model.parameters():
        weight.data += 0.01 * torch.randn_like(weight)  # The exporter would merge equal ones.
    return FirstOutput(model, ("input_ids",))


def tokens(*shape):
    return torch.randint(1000, 30000, shape)


@dataclass(frozen=True)
class Workload:
    """`data` gives a network's inputs by name, then the target. `limit` is both passes' time over PyTorch's."""

    title: str
    network: Callable
    data: Callable
    limit: float
    tolerance: float = 1e-3
    exporter: str = "torchscript"
    batch_axis: int = 0

    def build(self):
        torch.manual_seed(0)
        network = self.network().eval()
        return network, self.data(network)

    def export(self, path):
        network, data = self.build()
        names = [name for name in data if name != "target"]
        inputs = tuple(data[name] for name in names)
        with warnings.catch_warnings(action="ignore"):
            if self.exporter == "published":
                from huggingface_hub import hf_hub_download

                path.symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
            elif self.exporter == "dynamo":
                sizes = (tuple({0: "batch"} for _ in names),)
                torch.onnx.export(network, inputs, path, input_names=names, dynamic_shapes=sizes, verbose=False)
            else:
                axes = {name: {self.batch_axis: "batch"} for name in (*names, "y")}
                options = {"input_names": names, "output_names": ["y"], "dynamic_axes": axes, "opset_version": 17}
                torch.onnx.export(network, inputs, path, dynamo=False, **options)


def rows_off_the_kinks(network):
    """One Relu that rounds to the other side of zero would move the gradient by more than the tolerance."""
    x, exact = torch.randn(512, 784), copy.deepcopy(network).double()
    before_relu = [exact[:index](x.double()) for index, layer in enumerate(exact) if isinstance(layer, nn.ReLU)]
    clear = torch.cat(before_relu, 1).abs().amin(1) > 1e-5
    return {"x": x[clear][:256], "target": torch.randint(10, (256,))}


def images(_):
    return {"x": torch.randn(8, 3, 224, 224), "target": torch.randint(1000, (8,))}


def sentences(_):
    ids = tokens(8, 128)
    masks = {"attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}
    return {"input_ids": ids, **masks, "target": torch.randn(8, 128, 384)}


WORKLOADS = {
    "mlp": Workload("MLP 784-1024-1024-10, batch 256", mlp, rows_off_the_kinks, 1.1),
    "minilm": Workload("MiniLM, 8x128 tokens", minilm, sentences, 1.1, exporter="published"),
    "gpt2": Workload(
        "GPT-2, 6 layers, 2x128 tokens",
        gpt2,
        lambda _: {"input_ids": tokens(2, 128), "target": tokens(2, 128)},
        1.1,
        exporter="dynamo",
    ),
    "resnet": Workload("ResNet-18, 8x224x224", resnet18, images, 1.1, 1e-2),
    "mobilenet": Workload("MobileNetV2, 8x224x224", mobilenet_v2, images, 1.6, 1e-2),
    "lstm": Workload(
        "LSTM 2x256, 100 steps, batch 32",
        lambda: FirstOutput(nn.LSTM(128, 256, 2)),
        lambda _: {"x": torch.randn(100, 32, 128), "target": torch.randn(100, 32, 256)},
        1.1,
        batch_axis=1,
    ),
}
