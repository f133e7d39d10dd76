"""The cost of `onnx_autodiff.torch.Module`: MiniLM's forward and backward passes through it, and as one model."""

import tempfile
from pathlib import Path

import numpy as np

from tests.benchmarks.processes import THREADS, call_in_process, print_table
from tests.benchmarks.sides import Side, best_times, onnxruntime_side

LIMIT = 1.15


def write_files(folder):
    import onnx_autodiff as ad
    from tests.benchmarks.job_models import JOBS

    job, folder = JOBS["minilm"], Path(folder)
    job.export(folder / "model.onnx")
    ad.save(ad.grad(folder / "model.onnx", loss="cross-entropy", weights="inputs"), folder / "gradient.onnx")
    np.savez(folder / "batch.npz", **job.batches()[0])


def module_side(folder):
    import torch

    from onnx_autodiff.torch import Module

    torch.set_num_threads(THREADS)
    yield
    module = Module(Path(folder, "model.onnx"), threads=THREADS)
    batch = {name: torch.from_numpy(array) for name, array in np.load(Path(folder, "batch.npz")).items()}
    target = batch.pop("target")

    def step():
        module.zero_grad()
        torch.nn.functional.cross_entropy(module(**batch), target).backward()

    yield step, lambda: ((w.detach().numpy(), w.grad.numpy()) for w in module.parameters())


def main():
    with tempfile.TemporaryDirectory() as folder:
        call_in_process(write_files, folder)
        sides = Side(module_side, folder), Side(onnxruntime_side, f"{folder}/gradient.onnx", f"{folder}/batch.npz")
        bridged, whole = best_times(sides, 20)
        got, wanted = (np.array(side.ask("sketch")) for side in sides)
        for side in sides:
            side.close()
    assert np.linalg.norm(got - wanted) < 1e-3 * np.linalg.norm(wanted), "the gradients differ"
    ratio = bridged / whole
    row = (
        "MiniLM, 16x128 tokens",
        f"{bridged * 1e3:,.0f}",
        f"{ratio:.2f}",
        f"{LIMIT}",
        "yes" if ratio <= LIMIT else "NO",
    )
    print_table(("Forward and backward", "Module, ms", "/ one model", "Limit", "Met"), [row])
