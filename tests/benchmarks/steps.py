"""Forward plus backward, and the whole AdamW step, beside PyTorch."""

import tempfile
from pathlib import Path

import numpy as np

from tests.benchmarks.chart import bar_chart
from tests.benchmarks.processes import ROOT, call_in_process, print_table
from tests.benchmarks.sides import Side, best_times, onnxruntime_side, pytorch_side, tuned_environment
from tests.benchmarks.workloads import WORKLOADS

TASKS = {"gradient": ({"weights": "inputs"}, 1), "adamw": ({"optimizer": "adamw"}, 1.2)}
HEADER = ("Ours, ms", "/ stock", "/ tuned", "Limit", "Met", "Peak MB", "/ stock", "Pattern off, MB", "/ stock")


def write_models(name, folder):
    import onnx_autodiff as ad

    workload, folder = WORKLOADS[name], Path(folder)
    workload.export(folder / "model.onnx")
    data = {key: tensor.numpy() for key, tensor in workload.build()[1].items()}
    np.savez(folder / "data.npz", **data)
    loss = "mse" if data["target"].dtype.kind == "f" else "cross-entropy"
    for task, (options, _) in TASKS.items():
        ad.save(ad.grad(folder / "model.onnx", loss=loss, **options), folder / f"{task}.onnx")


def compare(name, task, folder, seconds=10):
    workload, limit = WORKLOADS[name], WORKLOADS[name].limit * TASKS[task][1]
    sides = [
        Side(onnxruntime_side, folder / f"{task}.onnx", folder / "data.npz"),
        Side(pytorch_side, name, task, "contiguous"),
        Side(pytorch_side, name, task, "channels_last", environment=tuned_environment(folder)),
    ]
    ours, stock, tuned = best_times(sides, seconds)
    sides.append(Side(onnxruntime_side, folder / f"{task}.onnx", folder / "data.npz", "off"))
    for _ in range(3):
        sides[-1].ask("time")
    peak, stock_peak, _, lean_peak = (side.ask("memory") for side in sides)
    if task == "gradient":
        got, *references = (np.array(side.ask("sketch")) for side in sides[:3])
        error = max(np.linalg.norm(got - expected) / np.linalg.norm(expected) for expected in references)
        assert error < workload.tolerance, f"the gradient of {name} is {error:.1e} from PyTorch's"
    for side in sides:
        side.close()
    times = f"{ours * 1e3:.0f}", f"{ours / stock:.2f}", f"{ours / tuned:.2f}", f"{limit:.2f}"
    memory = f"{peak:.0f}", f"{peak / stock_peak:.2f}", f"{lean_peak:.0f}", f"{lean_peak / stock_peak:.2f}"
    return workload.title, *times, "yes" if ours <= limit * tuned else "NO", *memory


def main(*names):
    rows = {task: [] for task in TASKS}
    for name in names or WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            call_in_process(write_models, name, folder)
            for task in TASKS:
                rows[task].append(compare(name, task, Path(folder)))
    print_table(("Forward + backward", *HEADER), rows["gradient"])
    print_table(("AdamW step", *HEADER), rows["adamw"])
    (ROOT / "build").mkdir(exist_ok=True)
    (ROOT / "build" / "steps.svg").write_text(
        bar_chart({row[0]: list(map(float, row[2:4])) for row in rows["gradient"]})
    )
