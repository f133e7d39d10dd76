"""Forward plus backward, and the whole AdamW step, beside PyTorch."""

import tempfile
from pathlib import Path

import numpy as np

from tests.benchmarks.processes import call_in_process, print_table
from tests.benchmarks.sides import Side, best_times, onnxruntime_side, pytorch_side, trainer_side, tuned_environment
from tests.benchmarks.workloads import WORKLOADS

TASKS = {"gradient": {"weights": "inputs"}, "adamw": {"optimizer": "adamw"}}
HEADER = ("Ours, ms", "/ PyTorch", "Limit", "Met", "Peak MB", "/ PyTorch")


def write_models(name, folder):
    import onnx_autodiff as ad

    workload, folder = WORKLOADS[name], Path(folder)
    workload.export(folder / "model.onnx")
    data = {key: tensor.numpy() for key, tensor in workload.build()[1].items()}
    np.savez(folder / "data.npz", **data)
    loss = "mse" if data["target"].dtype.kind == "f" else "cross-entropy"
    for task, options in TASKS.items():
        ad.save(ad.grad(folder / "model.onnx", loss=loss, **options), folder / f"{task}.onnx")


def compare(name, task, folder, seconds=10):
    """The gradient model runs in a plain session, and the step model through `Trainer`."""
    workload, files, is_step = WORKLOADS[name], (folder / f"{task}.onnx", folder / "data.npz"), task == "adamw"
    sides = [
        Side(trainer_side if is_step else onnxruntime_side, *files),
        Side(pytorch_side, name, task, "contiguous"),
        Side(pytorch_side, name, task, "channels_last", environment=tuned_environment(folder)),
    ]
    (ours, *theirs), limit = best_times(sides, seconds), 1 if is_step else workload.limit
    peak, stock_peak, _ = (side.ask("memory") for side in sides)
    peaks = [peak]
    if not is_step:
        got, *references = (np.array(side.ask("sketch")) for side in sides)
        error = max(np.linalg.norm(got - expected) / np.linalg.norm(expected) for expected in references)
        assert error < workload.tolerance, f"the gradient of {name} is {error:.1e} from PyTorch's"
        sides.append(Side(onnxruntime_side, *files, "off"))
        for _ in range(3):
            sides[-1].ask("time")
        peaks.append(sides[-1].ask("memory"))
    for side in sides:
        side.close()
    ratio = ours / min(theirs)
    memory = [cell for own in peaks for cell in (f"{own:.0f}", f"{own / stock_peak:.2f}")]
    return (
        workload.title,
        f"{ours * 1e3:.0f}",
        f"{ratio:.2f}",
        f"{limit:.1f}",
        "yes" if ratio <= limit else "NO",
        *memory,
    )


def main(*names):
    rows = {task: [] for task in TASKS}
    for name in names or WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            call_in_process(write_models, name, folder)
            for task in TASKS:
                rows[task].append(compare(name, task, Path(folder)))
    print_table(("Forward + backward", *HEADER, "Pattern off, MB", "/ PyTorch"), rows["gradient"])
    print_table(("AdamW step", *HEADER), rows["adamw"])
