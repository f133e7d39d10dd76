"""`make bench`. Arguments choose benchmarks, or single workloads of `steps`."""

import importlib
import sys

from tests.benchmarks.processes import THREADS, cpu_model

BENCHMARKS = ("steps", "memory", "lora", "loops", "derivatives", "parallel", "scale")

print(f"{cpu_model()}, {THREADS} threads\n")
chosen = sys.argv[1:] or BENCHMARKS
if workloads := [name for name in chosen if name not in BENCHMARKS]:
    importlib.import_module("tests.benchmarks.steps").main(*workloads)
for name in filter(BENCHMARKS.__contains__, chosen):
    importlib.import_module(f"tests.benchmarks.{name}").main()
