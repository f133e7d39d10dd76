"""What `finetune` found, assumed and chose, in words."""

from __future__ import annotations

from collections.abc import Iterator

from onnx_autodiff.errors import list_names
from onnx_autodiff.graph.state import HEAD_WEIGHTS
from onnx_autodiff.pipeline.summary import Summary
from onnx_autodiff.tuning.recipe import Case, Recipe


def notes_on(case: Case, held_out: int, recipe: Recipe, summary: Summary) -> Iterator[str]:
    task, options, grad, fit = case.task, case.options, recipe.grad, recipe.fit
    classes = f", with {len(task.classes):,} classes ({list_names(task.classes)})" if task.classes else ""
    several = ", several at once" if task.is_multi_label else ""
    yield f"The task is {task.name}{classes}{several}. {case.count:,} examples train, and {held_out:,} validate."
    if task.width and "head" not in grad:
        yield f"The model keeps its head, since the labels fit its output '{case.subject.output}'."
    yield from case.encoder.notes()
    yield from summary.notes

    yield f"{len(summary.wrt):,} weights train, with {sum(info.elements or 0 for info in summary.wrt):,} parameters."
    if "lora" in grad and not options["lora"]:
        yield f"They are adapters, on {len(grad['lora']):,} matrices."
    if "freeze" in grad and not options["freeze"]:
        yield f"{len(grad['freeze']):,} earlier weights stay frozen. --wrt changes that."
    if grad.get("requantize"):
        yield "The 8-bit weights train as floats, and are rounded to 8 bits again."
    rate = f"{fit['learning_rate']:g}"
    if "rate_scale" in grad and not options["rate_scale"]:
        rate += f" ({fit['learning_rate'] * grad['rate_scale'][HEAD_WEIGHTS[0]]:g} for the head)"
    yield (
        f"The optimizer is {grad['optimizer']}, at a learning rate of {rate}, on a {fit['schedule']} schedule with "
        f"{fit['warmup']:,} steps of warm-up."
    )
    size = fit["batch_size"] * grad["accumulate"]
    yield f"There are up to {fit['epochs']:,} epochs in batches of {size:,}, and the best by {fit['metric']} is kept."
