"""One side of a comparison, as a process that runs its step whenever it is asked to."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from tests.benchmarks.processes import ROOT, THREADS, load_session, resident_megabytes

_BUCKETS = 1 << 14


class Side:
    def __init__(self, function, *arguments, environment=None):
        code = f"import sys; from {__name__} import serve; from {function.__module__} import {function.__name__} as f"
        self._process = subprocess.Popen(
            [sys.executable, "-c", f"{code}; serve(f, *sys.argv[1:])", *map(str, arguments)],
            cwd=ROOT,
            env=os.environ | (environment or {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.times = []
        self.ask("time")

    def ask(self, question):
        print(question, file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def close(self):
        self._process.communicate()


def best_times(sides, seconds):
    """The sides take turns, so that they meet the same machine."""
    end = time.monotonic() + seconds
    while time.monotonic() < end or len(sides[0].times) < 5:
        for side in sides:
            time.sleep(0.1)  # The last side's threads are still spinning.
            side.times.append(side.ask("time"))
    return [min(side.times) for side in sides]


def serve(prepare, *arguments):
    """`prepare` yields once after its imports, and then the step, and a function that gives its results."""
    answers, sys.stdout = sys.stdout, sys.stderr
    stages = prepare(*arguments)
    next(stages)
    baseline = resident_megabytes("VmRSS")
    step, results = next(stages)
    loading = resident_megabytes("VmHWM")
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak, which loading must not set.

    def best_of_a_few():
        times = []
        while sum(times) < 0.2:
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
        return min(times)

    replies = {
        "time": best_of_a_few,
        "memory": lambda: resident_megabytes("VmHWM") - baseline,
        "memory with loading": lambda: max(resident_megabytes("VmHWM"), loading) - baseline,
        "results": results,
        "sketch": lambda: sum(sketch(*pair) for pair in results()).tolist(),
    }
    for question in sys.stdin:
        print(json.dumps(replies[question.strip()]()), file=answers, flush=True)


def sketch(weight, gradient):
    """A random projection that keeps distances. A weight's own bits place it, whatever its name and layout."""
    hashed = (np.ascontiguousarray(weight).view(np.uint32).ravel() * np.uint32(0x9E3779B1)) >> 17
    return np.bincount(hashed % _BUCKETS, np.where(hashed < _BUCKETS, 1, -1) * gradient.ravel(), _BUCKETS)


def onnxruntime_side(path, data, memory_pattern="on"):
    """A plain `run`, with the state fed back if there is one."""
    import onnxruntime  # noqa: F401
    import safetensors.numpy

    yield
    session, state_file = load_session(path, memory_pattern == "on"), Path(path).with_suffix(".state.safetensors")
    state = safetensors.numpy.load_file(state_file) if state_file.exists() else {}
    available = {**np.load(data), "learning_rate": np.array(1e-5, np.float32)}
    feeds = {value.name: available[value.name] for value in session.get_inputs() if value.name not in state}
    names, results = [value.name for value in session.get_outputs()], {}
    state = {value.name: state[value.name] for value in session.get_inputs() if value.name in state}

    def step():
        results.clear()
        results.update(zip(names, session.run(None, feeds | state)))
        state.update({name: results[f"{name}_next"] for name in state if f"{name}_next" in results})

    yield step, lambda: ((weight, results[f"{name}_grad"]) for name, weight in state.items() if weight.ndim)


def trainer_side(path, data):
    from onnx_autodiff import Trainer

    yield
    trainer, batch = Trainer(path, threads=THREADS), dict(np.load(data))
    yield lambda: trainer.step(batch, 1e-5), None


def pytorch_side(name, task, layout):
    import torch
    import transformers.models.bert.modeling_bert
    import transformers.models.gpt2.modeling_gpt2  # noqa: F401 (so that the code does not count as the step's memory)

    from tests.benchmarks.workloads import WORKLOADS

    torch.set_flush_denormal(True)
    torch.set_num_threads(THREADS)
    yield
    network, data = WORKLOADS[name].build()
    target, inputs = data.pop("target"), list(data.values())
    if layout == "channels_last" and inputs[0].ndim == 4:
        network.to(memory_format=torch.channels_last)
        inputs = [x.contiguous(memory_format=torch.channels_last) for x in inputs]
    optimizer = torch.optim.AdamW(network.parameters(), 1e-5, fused=True)

    def step():
        optimizer.zero_grad()
        y = network(*inputs)
        if target.is_floating_point():
            torch.nn.functional.mse_loss(y, target).backward()
        else:
            torch.nn.functional.cross_entropy(y.flatten(0, -2), target.flatten()).backward()
        if task == "adamw":
            optimizer.step()

    yield step, lambda: ((w.detach().numpy(), w.grad.numpy()) for w in network.parameters())


def tuned_environment(folder):
    """MKL takes its fast path on any vendor's CPU, and malloc keeps its pages."""
    library = Path(folder) / "any_vendor.so"
    source = "int mkl_serv_intel_cpu_true(void) { return 1; }"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, text=True, check=True)
    return {"LD_PRELOAD": str(library), "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
