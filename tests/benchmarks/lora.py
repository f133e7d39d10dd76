"""The peak memory of `fit` on distilgpt2 at 1x128 tokens: training it whole, and with adapters."""

import tempfile
from pathlib import Path

from tests.benchmarks.processes import THREADS, call_in_process, cost_of_command, print_table
from tests.comparisons.distilgpt2 import LAYERS, write_files

STEPS = 10
SIDES = {
    "All weights, float32": ("float32.onnx",),
    "LoRA, float32": ("float32.onnx", "--lora", LAYERS),
    "LoRA, 4-bit": ("4-bit.onnx", "--lora", LAYERS),
}


def peak_megabytes(folder, source, *options):
    step, data, state = folder / "step.onnx", folder / "text.npz", folder / "trained.safetensors"
    cost_of_command("grad", folder / source, *options, "--loss", "causal-lm", "--optimizer", "adamw", "-o", step)
    settings = "--batch-size", 1, "--epochs", STEPS, "--threads", THREADS
    return cost_of_command("fit", step, "--data", data, *settings, "-o", state).megabytes


def main():
    with tempfile.TemporaryDirectory() as folder:
        call_in_process(write_files, folder, 1, 128)
        peaks = [peak_megabytes(Path(folder), *side) for side in SIDES.values()]
    rows = [(name, f"{peak:,.0f}", f"{peak / peaks[0]:.2f}") for name, peak in zip(SIDES, peaks)]
    print_table(("distilgpt2, AdamW, 1x128 tokens", "Peak memory, MB", "Of the first"), rows)
