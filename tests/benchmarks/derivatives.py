"""Jacobians and Hessians of a small network beside `torch.func`, and forward mode beside the forward pass."""

import io
import tempfile
import timeit
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import func, nn

import onnx_autodiff as ad
from tests.benchmarks.processes import THREADS, load_session, print_table
from tests.benchmarks.workloads import WORKLOADS

INPUTS, WIDTH, OUTPUTS = 16, 64, 8
LIMITS = {1: 1, 64: 2}  # By batch size: our time over PyTorch's
JVP_LIMIT = 3
JVP_BY = {"mlp": "x", "minilm": "/embeddings/word_embeddings/Gather_output_0"}


def best_times(*runs, rounds=7):
    """They take turns, so that they meet the same machine."""
    counts = [max(1, round(0.1 / min(timeit.repeat(run, number=1, repeat=3)))) for run in runs]
    times = [[min(timeit.repeat(run, number=1, repeat=n)) for run, n in zip(runs, counts)] for _ in range(rounds)]
    return np.min(times, axis=0)


def runner(model, feeds):
    """It returns the last output."""
    session = load_session(model)
    taken = {value.name: feeds[value.name] for value in session.get_inputs()}
    return lambda: session.run(None, taken)[-1]


def small_network():
    torch.manual_seed(0)
    hidden = [layer for size in (INPUTS, WIDTH, WIDTH) for layer in (nn.Linear(size, WIDTH), nn.Tanh())]
    network, file = nn.Sequential(*hidden, nn.Linear(WIDTH, OUTPUTS)).requires_grad_(False), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        options = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "batch"}}}
        torch.onnx.export(network, (torch.randn(2, INPUTS),), file, dynamo=False, **options)
    return network, onnx.load_from_string(file.getvalue())


def beside_torch_func():
    """PyTorch gets the faster of its modes, and no `vmap` for one example."""
    network, model = small_network()

    def total(x):
        return network(x).sum()

    tasks = {
        "Jacobian": (ad.jacobian(model, batched=True), [func.jacrev(network), func.jacfwd(network)]),
        "Hessian": (ad.hessian(model, loss="sum", batched=True), [func.hessian(total), func.jacrev(func.grad(total))]),
    }
    for name, (derived, modes) in tasks.items():
        for batch, limit in LIMITS.items():
            x = torch.randn(batch, INPUTS)
            ours = runner(derived.SerializeToString(), {"x": x.numpy()})
            theirs = [lambda f=f, x=x: func.vmap(f)(x) if len(x) > 1 else f(x[0])[None] for f in modes]
            np.testing.assert_allclose(ours(), theirs[0](), rtol=1e-3, atol=1e-6)
            seconds, *others = best_times(ours, *theirs)
            ratio = seconds / min(others)
            times = f"{seconds * 1e6:.0f}", f"{min(others) * 1e6:.0f}", f"{ratio:.2f}"
            yield f"{name}, batch {batch}", *times, f"{limit}", "yes" if ratio < limit else "NO"


def beside_the_forward_pass(folder):
    rng = np.random.default_rng(0)
    for name, by in JVP_BY.items():
        workload, source = WORKLOADS[name], folder / f"{name}.onnx"
        workload.export(source)
        feeds = {key: tensor.numpy() for key, tensor in workload.build()[1].items()}
        shape = feeds["x" if name == "mlp" else "target"].shape
        feeds[f"{by}_tangent"] = rng.standard_normal(shape, np.float32)
        ad.save(ad.jvp(source, wrt=by), folder / "jvp.onnx")
        forward, both = best_times(runner(source, feeds), runner(folder / "jvp.onnx", feeds))
        times = f"{forward * 1e3:.1f}", f"{both * 1e3:.1f}", f"{both / forward:.2f}"
        yield workload.title, *times, f"{JVP_LIMIT}", "yes" if both <= JVP_LIMIT * forward else "NO"


def main():
    torch.set_num_threads(THREADS)
    header = (f"tanh MLP {INPUTS}-3x{WIDTH}-{OUTPUTS}", "Ours, µs", "`torch.func`, µs", "Ratio", "Limit", "Met")
    print_table(header, list(beside_torch_func()))
    with tempfile.TemporaryDirectory() as folder:
        header = ("`jvp` by the input", "Forward, ms", "`jvp`, ms", "Ratio", "Limit", "Met")
        print_table(header, list(beside_the_forward_pass(Path(folder))))
