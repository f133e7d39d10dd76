"""Measuring the time and memory of other processes."""

import os
import platform
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
THREADS = 2


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    megabytes: float


def megabytes(max_rss):
    return max_rss / 1e6 if sys.platform == "darwin" else max_rss * 1024 / 1e6


def resident_megabytes(field):
    """This process's "VmRSS" or, for its peak, "VmHWM", on Linux."""
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024 / 1e6


def cost_of_command(*arguments):
    """What one run of `onnx-autodiff` takes, from the start of Python to its end."""
    command = [sys.executable, "-m", "onnx_autodiff", *map(str, arguments)]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, megabytes(usage.ru_maxrss))


def call_in_process(function, *arguments):
    """A child inherits its parent's peak memory, so whatever is large runs outside the parent."""
    code = f"import sys; from {function.__module__} import {function.__name__} as call; call(*sys.argv[1:])"
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def load_session(model, memory_pattern=True):
    """Default options, but for two threads and flushed denormals."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.enable_mem_pattern = THREADS, memory_pattern
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    return ort.InferenceSession(model, options)


def cpu_model():
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    return next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.processor())


def print_table(header, rows):
    """As Markdown, to paste into the docs."""
    widths = [max(map(len, column)) for column in zip(header, *rows)]
    for row in (header, ["-" * width for width in widths], *rows):
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths)) + " |")
    print(flush=True)
