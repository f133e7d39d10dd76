"""`finetune` with default options on real data, beside the same recipe in PyTorch, and beside a linear probe."""

import json
import shutil
import tempfile
import warnings
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import onnx_autodiff as ad
from tests.benchmarks import tuning_data, tuning_torch
from tests.benchmarks.processes import THREADS, cost_of_command, print_table

JOBS = {
    "topics": ("Topics of fortunes, MiniLM", tuning_torch.MINILM, tuning_data.topics),
    "resnet-18": ("Fashion-MNIST, ResNet-18", "microsoft/resnet-18", tuning_data.clothes),
    "resnet-50": ("Fashion-MNIST, ResNet-50", "microsoft/resnet-50", tuning_data.clothes),
    "vit": ("Fashion-MNIST, ViT-B/16", "google/vit-base-patch16-224", tuning_data.clothes),
    "pairs": ("Halves of fortunes, MiniLM", tuning_torch.MINILM, tuning_data.halves),
    "tags": ("Punctuation in fortunes, MiniLM", tuning_torch.MINILM, tuning_data.punctuation),
    "table": ("Digits as 64 columns, an MLP", "mlp", tuning_data.digits),
}
MOST_BEHIND, MOST_SECONDS = 2, 180


def onnx_model(name, folder):
    if name == tuning_torch.MINILM:
        return "Xenova/all-MiniLM-L6-v2"
    folder.mkdir()
    x = torch.zeros((2, 64) if name == "mlp" else (2, 3, 224, 224))
    names = {"input_names": ["x"], "output_names": ["logits"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(tuning_torch.published(name).eval(), (x,), folder / "model.onnx", dynamo=False, **names)
    for file in ("config.json", "preprocessor_config.json") * (name != "mlp"):
        shutil.copyfile(hf_hub_download(name, file), folder / file)
    return folder


def measure(title, name, write, folder):
    suffix, tuned = write(folder), folder / "tuned"
    train, test, model = folder / f"train{suffix}", folder / f"test{suffix}", onnx_model(name, folder / "model")
    seconds = cost_of_command("finetune", model, "--data", train, "-o", tuned).seconds
    recipe, state = json.loads((tuned / "recipe.json").read_text()), load_file(tuned / "state.safetensors")
    metric = recipe["fit"]["metric"]
    ours = 100 * ad.evaluate(tuned, test).metrics[metric]
    matrices = sum(x.ndim > 1 and key.endswith(".exp_avg") and "new_head" not in key for key, x in state.items())
    theirs, frozen = tuning_torch.scores(name, train, test, recipe, matrices)
    is_met = ours >= 100 * theirs - MOST_BEHIND and ours >= 100 * (frozen or 0) - 1e-6 and seconds < MOST_SECONDS
    frozen = ad.evaluate(model, test).metrics[metric] if frozen is None else frozen
    numbers = (f"{x:.1f}" for x in (ours, 100 * theirs, 100 * frozen))
    return [title, metric, *numbers, f"{seconds:.0f}", "yes" if is_met else "NO"]


def main(*jobs):
    torch.set_num_threads(THREADS)
    rows = []
    for job in jobs or JOBS:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            rows.append(measure(*JOBS[job], Path(folder)))
    print_table(["Job", "Metric, %", "`finetune`", "PyTorch", "Frozen", "Seconds", "Met"], rows)
