"""`make bench`. Arguments choose benchmarks, or single workloads of `steps`."""

import subprocess
import sys

from tests.benchmarks.processes import ROOT, THREADS, cpu_model

BENCHMARKS = ("jobs", "steps", "memory", "lora", "language", "loops", "derivatives", "bridge", "parallel", "scale")
ON_REQUEST = ("tuning",)  # It needs data from Debian's packages.


def run(benchmark, *arguments):
    """In a process of its own, since a child's peak memory starts from its parent's."""
    code = f"import sys; from tests.benchmarks.{benchmark} import main; main(*sys.argv[1:])"
    subprocess.run([sys.executable, "-c", code, *arguments], cwd=ROOT, check=True)


print(f"{cpu_model()}, {THREADS} threads\n", flush=True)
chosen = sys.argv[1:] or BENCHMARKS
if workloads := [name for name in chosen if name not in BENCHMARKS + ON_REQUEST]:
    run("steps", *workloads)
for name in filter((BENCHMARKS + ON_REQUEST).__contains__, chosen):
    run(name)
