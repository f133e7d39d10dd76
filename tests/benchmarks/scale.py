"""The time and memory that the command itself needs, on long graphs and large files."""

import tempfile
import warnings
from pathlib import Path

from tests.benchmarks.processes import call_in_process, cost_of_command, print_table

LAYER_NODES, BERT_LAYER_NODES = 5, 70


def write_layers(path, layers, width, external=""):
    """A residual MLP with a symbolic batch. External weights are written one at a time."""
    import numpy as np
    import onnx
    from onnx import helper, numpy_helper

    path, layers, width = Path(path), int(layers), int(width)
    generator, nodes, weights = np.random.default_rng(0), [], []
    for i in range(layers):
        nodes += [
            helper.make_node("MatMul", [f"h{i}", f"w{i}"], [f"product{i}"]),
            helper.make_node("Add", [f"product{i}", f"b{i}"], [f"linear{i}"]),
            helper.make_node("Tanh", [f"linear{i}"], [f"squashed{i}"]),
            helper.make_node("Mul", [f"squashed{i}", f"linear{i}"], [f"gated{i}"]),
            helper.make_node("Add", [f"h{i}", f"gated{i}"], [f"h{i + 1}"]),
        ]
        for name, shape in ((f"w{i}", (width, width)), (f"b{i}", (width,))):
            weight = numpy_helper.from_array(generator.random(shape, np.float32) / width, name)
            if external:
                with path.with_suffix(".data").open("ab") as data:
                    offset, length = data.tell(), data.write(weight.raw_data)
                weight = onnx.TensorProto(name=name, dims=shape, data_type=weight.data_type, raw_data=b"0")
                onnx.external_data_helper.set_external_data(weight, f"{path.stem}.data", offset, length)
                weight.ClearField("raw_data")
            weights.append(weight)
    ends = [[helper.make_tensor_value_info(f"h{i}", onnx.TensorProto.FLOAT, ["batch", width])] for i in (0, layers)]
    graph = helper.make_graph(nodes, "layers", *ends, weights)
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)]), path)


def write_bert(path, layers):
    """A narrow BERT with a symbolic batch and length, as TorchScript's exporter writes it."""
    import torch
    from transformers import BertConfig, BertModel

    from tests.benchmarks.workloads import FirstOutput

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "vocab_size": 100}
    bert = BertModel(BertConfig(num_hidden_layers=int(layers), attn_implementation="eager", **sizes), False).eval()
    for weight in bert.parameters():
        weight.data += 0.01 * torch.randn_like(weight)  # The exporter would merge equal ones.
    options = {"input_names": ["ids"], "dynamic_axes": {"ids": {0: "batch", 1: "tokens"}}, "opset_version": 17}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            FirstOutput(bert, ("input_ids",)), (torch.randint(100, (2, 8)),), path, dynamo=False, **options
        )


def download_minilm(path):
    from huggingface_hub import hf_hub_download

    Path(path).symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def best_run(runs, write, *arguments, command="grad"):
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "model.onnx"
        call_in_process(write, model, *arguments)
        return min((cost_of_command(command, model) for _ in range(runs)), key=lambda cost: cost.seconds)


def main():
    usage = min((cost_of_command("--help") for _ in range(5)), key=lambda cost: cost.seconds)
    minilm = best_run(3, download_minilm)
    verified = best_run(1, download_minilm, command="verify")
    short = best_run(3, write_layers, 10_000 // LAYER_NODES, 8)
    bert = best_run(3, write_bert, 10_000 // BERT_LAYER_NODES)
    long = best_run(3, write_layers, 100_000 // LAYER_NODES, 8)
    large = best_run(1, write_layers, 36, 4096, "external")
    results = [
        ("`--help`", usage, "0.3 s", usage.seconds < 0.3),
        ("`grad`, MiniLM", minilm, "5 s", minilm.seconds < 5),
        ("`verify`, MiniLM", verified, "60 s", verified.seconds < 60),
        ("`grad`, 10,000 nodes", short, "5 s", short.seconds < 5),
        ("`grad`, a BERT of 10,000 nodes", bert, "5 s", bert.seconds < 5),
        (
            "`grad`, 100,000 nodes",
            long,
            f"12 times that, {12 * short.seconds:.1f} s",
            long.seconds <= 12 * short.seconds,
        ),
        ("`grad`, 2.4 GB of external data", large, "600 MB", large.megabytes < 600),
    ]
    rows = [
        (name, f"{cost.seconds:.2f}", f"{cost.cpu_seconds:.2f}", f"{cost.megabytes:.0f}", limit, "yes" if met else "NO")
        for name, cost, limit, met in results
    ]
    print_table(("Command", "Seconds", "CPU seconds", "Peak MB", "Limit", "Met"), rows)
