"""The speed of `fit` on two ranks against one process, at one thread each and the same global batch."""

import numpy as np

import onnx_autodiff as ad
from tests.benchmarks.processes import print_table
from tests.runtime.mpi import find_mpiexec, python_on_ranks
from tests.support.models import parse, random

BATCH, STEPS, EPOCHS, ROUNDS = 256, 8, 4, 3


def mlp():
    text = """g (float[N, 784] x) => (float[N, 10] y) {
        a = MatMul(x, w1)  b = Relu(a)  c = MatMul(b, w2)  d = Relu(c)  y = MatMul(d, w3) }"""
    return parse(text, w1=random(784, 512) / 28, w2=random(512, 512) / 23, w3=random(512, 10) / 23), (784,)


def cnn():
    text = """g (float[N, 3, 32, 32] x) => (float[N, 10] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, w1)  b = Relu(a)
        c = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (b, w2)  d = Relu(c)
        e = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (d, w3)  f = Relu(e)
        p = GlobalAveragePool(f)  q = Flatten(p)  y = MatMul(q, w4) }"""
    filters = {"w1": random(16, 3, 3, 3) / 5, "w2": random(32, 16, 3, 3) / 12, "w3": random(64, 32, 3, 3) / 17}
    return parse(text, **filters, w4=random(64, 10) / 8), (3, 32, 32)


WORKLOADS = {"MLP, 0.67 M weights": mlp, "CNN on 3x32x32, 24 K weights": cnn}


def print_speed(name):
    """Of the fastest epoch. Only rank 0 hears of the progress."""
    source, shape = WORKLOADS[name]()
    step, reports = ad.grad(source, loss=["cross-entropy"], optimizer="adam"), []
    data = {"x": random(BATCH * STEPS, *shape), "target": np.arange(BATCH * STEPS) % 10}
    state = ad.initial_state(step, source)
    ad.fit(step, data, state=state, epochs=EPOCHS, batch_size=BATCH, threads=1, progress=reports.append)
    if reports:
        print(max(report.examples_per_second for report in reports if report.is_complete))


def speed(name, ranks):
    outcome = python_on_ranks(ranks, f"from {__name__} import print_speed; print_speed({name!r})")
    assert outcome.code == 0, outcome.err
    return float(outcome.out)


def main():
    if not find_mpiexec():
        raise SystemExit("This benchmark needs mpi4py and mpiexec. Run `make install-mpi`.")
    rows = []
    for name in WORKLOADS:
        one, two = np.max([[speed(name, ranks) for ranks in (1, 2)] for _ in range(ROUNDS)], axis=0)
        rows.append((name, f"{one:,.0f}", f"{two:,.0f}", f"{two / one:.2f}"))
    print_table((f"Adam, batch {BATCH}", "One process, examples/s", "Two ranks", "Speed-up"), rows)
