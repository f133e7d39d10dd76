"""The stage for `--input`, `--free-batch` and `--dtype`, which make the source another function."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import cast

import numpy as np
import onnx_ir as ir

from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph.edit import copy_model
from onnx_autodiff.graph.names import TOKEN_MASK
from onnx_autodiff.graph.scopes import name_of, required_inputs
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.options.transforms import TARGETS, Options
from onnx_autodiff.prepare.pipeline import refresh_facts
from onnx_autodiff.prepare.recast.cut import cut_at
from onnx_autodiff.prepare.recast.free_batch import batched_inputs, free_batch
from onnx_autodiff.prepare.recast.retype import retype
from onnx_autodiff.prepare.sizes import fix_sizes
from onnx_autodiff.shapes.facts import facts_of
from onnx_autodiff.targets.convert import convert
from onnx_autodiff.targets.target import target_named

RECASTING = ("input", "free_batch", "dtype")

Run = Callable[[Mapping[str, Array]], list[object]]

_BATCHES, _OTHER_SIZES = (1, 2, 5), (16, 64, 224)
_TOLERANCES = {2: 2e-2, 4: 1e-3, 8: 1e-6}  # By the bytes of a float
_EXPORT_AGAIN = "Export the model with a symbolic batch, or leave the option out"


def recast(model: ir.Model, options: Options) -> None:
    """Sizes are fixed last, since the options for them may name a new input or the freed batch."""
    if options["input"]:
        cut_at(model, options["input"])
        refresh_facts(model)
    if options["dtype"]:
        retype(model, ir.DataType.from_numpy(np.dtype(options["dtype"])))
    if options["free_batch"] and batched_inputs(model):
        fixed = copy_model(model)
        free_batch(model)
        _check_alike(fixed, model)
    fix_sizes(model.graph, options["dim"], options["input_shape"])
    refresh_facts(model)


def _check_alike(fixed: ir.Model, freed: ir.Model) -> None:
    """A batch must give what the source gives for each of its examples."""
    from onnx_autodiff.backends.failures import RunError

    inputs, rng, (theirs, ours) = batched_inputs(fixed), np.random.default_rng(0), map(_runner, (fixed, freed))
    names, size = set(map(name_of, inputs)), cast(int, (facts_of(inputs[0]).shape or ())[0])
    for other in _OTHER_SIZES:
        feeds = {
            name_of(x): _drawn(x, max(_BATCHES) if x.name in names else None, other, rng)
            for x in required_inputs(fixed.graph)
        }

        def rows(chosen: list[int], feeds: dict[str, Array] = feeds) -> dict[str, Array]:
            return {name: array[chosen] if name in names else array for name, array in feeds.items()}

        with contextlib.suppress(RunError):
            alone = [theirs(rows([index] * size)) for index in range(max(_BATCHES))]
            break
    else:
        raise UsageError(f"--free-batch cannot check its result: the source refuses made-up inputs. {_EXPORT_AGAIN}.")
    for count in _BATCHES:
        try:
            results = ours(rows(list(range(count))))
        except RunError as error:
            raise UsageError(f"--free-batch: the model fails on {count} examples: {error}. {_EXPORT_AGAIN}.") from error
        for y, got, *own in zip(freed.graph.outputs, results, *alone[:count]):
            if not _is_made_of(np.asarray(got), list(map(np.asarray, own)), size):
                raise UsageError(
                    f"--free-batch: in a batch of {count}, '{y.name}' is not what the source gives for each example. "
                    f"{_EXPORT_AGAIN}."
                )


def _runner(model: ir.Model) -> Run:
    from onnx_autodiff.backends.loading import load_consuming
    from onnx_autodiff.backends.session import Runtime

    convert(copy := copy_model(model), target_named(TARGETS[0]))
    session = load_consuming(copy, Runtime())
    return lambda feeds: list(session.run(feeds).values())


def _drawn(x: ir.Value, examples: int | None, other: int, rng: np.random.Generator) -> Array:
    """Any table has the rows 0 and 1."""
    facts = facts_of(x)
    shape = [size if isinstance(size, int) else other for size in facts.shape or ()]
    shape[:1] = [examples] if examples else shape[:1]
    numbers = rng.random(shape) if facts.is_float else rng.integers(bool(TOKEN_MASK.fullmatch(name_of(x))), 2, shape)
    return np.asarray(numbers, facts.dtype.numpy())


def _is_made_of(whole: Array, parts: list[Array], repeats: int) -> bool:
    """Along some axis. Each part holds its example that many times."""
    for axis in (axis for axis, size in enumerate(parts[0].shape) if size % repeats == 0):
        wanted = np.concatenate([np.split(part, repeats, axis)[0] for part in parts], axis)
        if wanted.shape == whole.shape and whole.dtype.kind != "f":
            return whole.dtype.kind == "O" or np.mean(whole == wanted) > 0.99  # Rounding may break a tie otherwise.
        if wanted.shape == whole.shape:
            scale = np.abs(wanted, dtype=float).max(where=np.isfinite(wanted), initial=0)
            if np.allclose(whole, wanted, 0, _TOLERANCES[whole.itemsize] * scale, equal_nan=True):
                return True
    return False
