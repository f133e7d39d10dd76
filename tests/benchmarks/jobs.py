"""Whole AdamW steps through `Trainer`, beside PyTorch with its fused optimizer: time, and memory from loading on."""

import itertools
import pickle
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np

from tests.benchmarks.processes import THREADS, call_in_process, print_table
from tests.benchmarks.sides import Side, best_times, tuned_environment

RATE, LATER_LIMIT = 1e-4, 0.5
HEADER = ("Ours, ms", "/ PyTorch", "Limit", "Peak MB", "/ PyTorch", "Limit", "Met")


def job_named(name):
    from tests.benchmarks.job_models import JOBS, LONG_JOBS

    return (JOBS | LONG_JOBS)[name]


def write_step(name, folder):
    import onnx_autodiff as ad

    job, folder = job_named(name), Path(folder)
    job.export(folder / "model.onnx")
    ad.save(ad.grad(folder / "model.onnx", optimizer="adamw", **job.options), folder / "step.onnx")
    masks = [{"attention_mask": np.ones_like(batch["target"])} if job.precision else {} for batch in job.batches()]
    (folder / "batches.pickle").write_bytes(pickle.dumps([a | b for a, b in zip(job.batches(), masks)]))


def stepping(step, folder):
    batches, losses = itertools.cycle(pickle.loads(Path(folder, "batches.pickle").read_bytes())), []
    return lambda: losses.append(step(next(batches))), lambda: losses[:3]


def trainer_side(folder):
    from onnx_autodiff import Trainer

    yield
    trainer = Trainer(Path(folder, "step.onnx"), threads=THREADS)
    yield stepping(lambda batch: trainer.step(batch, RATE), folder)


def print_later_steps(folder):
    """The best time of a step of `fit` in its second and third epochs."""
    import onnx_autodiff as ad

    batches, ends = pickle.loads(Path(folder, "batches.pickle").read_bytes()), []
    data = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    options = {"epochs": 3, "batch_size": len(batches[0]["target"]), "threads": THREADS}
    ad.fit(
        Path(folder, "step.onnx"), data, progress=lambda at: ends.extend([perf_counter()] * at.is_complete), **options
    )
    print(min(np.diff(ends)) / len(batches))


def pytorch_side(name, folder):
    import peft
    import torch
    from transformers import BertModel, LlamaForCausalLM  # noqa: F401 (so that the code does not count as memory)

    from tests.benchmarks.job_models import ADAPTED

    torch.set_flush_denormal(True)
    torch.set_num_threads(THREADS)
    torch.optim.AdamW([torch.zeros(1)]).step()
    yield
    job = job_named(name)
    network = job.build().to(memory_format=torch.channels_last)
    if is_adapted := "lora" in job.options:
        network = peft.get_peft_model(network, peft.LoraConfig(r=8, lora_alpha=16, target_modules=ADAPTED))
    optimizer = torch.optim.AdamW(filter(lambda w: w.requires_grad, network.parameters()), RATE, fused=True)

    def step(batch):
        tensors = {name: torch.from_numpy(array) for name, array in batch.items()}
        target = tensors.pop("target")
        inputs = [x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in tensors.values()]
        if is_adapted:
            loss = network(inputs[0], labels=target).loss
        else:
            loss = torch.nn.functional.cross_entropy(network(*inputs), target)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    yield stepping(step, folder)


def compare(name):
    """PyTorch runs as installed and tuned. Its better time and its lower peak count."""
    job = job_named(name)
    with tempfile.TemporaryDirectory() as folder:
        call_in_process(write_step, name, folder)
        theirs = (Side(pytorch_side, name, folder, environment=own) for own in (None, tuned_environment(folder)))
        sides = [Side(trainer_side, folder), *theirs]
        (time, *times), (peak, *peaks) = best_times(sides, 10), [side.ask("memory with loading") for side in sides]
        losses = [
            side.ask("results")[: 1 if "lora" in job.options else 3] for side in sides
        ]  # Adapters start at random.
        for side in sides:
            side.close()
        later = float(call_in_process(print_later_steps, folder)) if "wrt" in job.options else None
    assert job.precision or np.allclose(losses[0], losses[1:], 2e-3, 0), f"the losses of {name} differ: {losses}"
    ratios = time / min(times), peak / min(peaks)
    is_met = all(limit is None or ratio <= limit for ratio, limit in zip(ratios, job.limits))
    cells = [(f"{ratio:.2f}", f"{limit or ''}") for ratio, limit in zip(ratios, job.limits)]
    yield job.title, f"{time * 1e3:,.1f}", *cells[0], f"{peak:,.0f}", *cells[1], "yes" if is_met else "NO"
    if later:
        ratio = later / min(times)
        figures = f"{later * 1e3:,.1f}", f"{ratio:.2f}", f"{LATER_LIMIT}", "", "", ""
        yield "The same in `fit`, after the first epoch", *figures, "yes" if ratio <= LATER_LIMIT else "NO"


def main(*names):
    from tests.benchmarks.job_models import JOBS

    print_table(("AdamW step", *HEADER), [row for name in names or JOBS for row in compare(name)])
