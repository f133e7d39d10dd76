"""Cutting a data set into batches."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnx_autodiff.data.arrays import read_arrays
from onnx_autodiff.data.dataset import Dataset
from onnx_autodiff.errors import UsageError
from onnx_autodiff.options.running import DataLike
from onnx_autodiff.runtime.batches import BATCH_SIZE, Batches, bounds_of, warn_of_short_batch
from onnx_autodiff.runtime.cutting import settle_doubt
from onnx_autodiff.runtime.encoded import Encoded
from onnx_autodiff.runtime.evaluation import Evaluator
from onnx_autodiff.runtime.layout import Batch, Layout
from onnx_autodiff.runtime.prefix import ByExample
from onnx_autodiff.runtime.ranks import Ranks
from onnx_autodiff.runtime.stepper import Stepper


def batches_of(
    data: DataLike | Dataset,
    subject: str,
    stepper: Stepper,
    evaluator: Callable[[], Evaluator],
    size: int | None,
    *,
    ranks: int = 1,
    is_held_out: bool = False,
) -> Batches:
    """Each batch will be shared by that many ranks. Of held-out data, no example is ever left out."""
    layout = stepper.layout
    fixed = layout.fixed and layout.fixed * ranks
    if fixed and size not in (None, fixed):
        each = f" on each of {ranks} ranks" * (ranks > 1)
        raise UsageError(f"the model takes batches of {layout.fixed}{each}. Give --batch-size {fixed}.")
    if ranks > 1 and not layout.examples.axes:
        raise UsageError("the data has no axis of examples, so ranks cannot share it. Train in one process.")
    if isinstance(data, Dataset):
        return Encoded(
            data,
            subject,
            layout,
            fixed or size or BATCH_SIZE,
            stepper.table_rows,
            stepper.prefix,
            is_held_out=is_held_out,
        )
    if isinstance(data, str | os.PathLike):
        data, subject = read_arrays(Path(data), layout.fields), str(data)
    size = (fixed or size or BATCH_SIZE) if isinstance(data, Mapping) else None

    def checked(given: object, name: str) -> Batch:
        def settle(arrays: Batch) -> None:
            if ranks > 1 or layout.count(arrays) > (size or layout.fixed or math.inf):
                settle_doubt(arrays, name, stepper, evaluator)

        return stepper.checked(given, name, size, settle)

    needed = None if is_held_out else fixed
    if size is not None:
        # The statistics of a batch need two examples on each rank.
        fewest = 2 * ranks if stepper.signature.step.statistics and not (fixed or is_held_out) else 1
        return _Arrays(checked(data, subject), subject, stepper, size, needed, fewest)
    if not isinstance(data, Iterable):
        raise UsageError(f"{subject} is a {type(data).__name__}. Give a path, arrays by input name, or batches.")
    return _Stream(data, subject, layout, checked, needed)


class _Arrays(Batches):
    """A last batch of fewer than `needed` examples is left out. One of fewer than `fewest` joins the one before."""

    def __init__(
        self, arrays: Batch, subject: str, stepper: Stepper, size: int, needed: int | None, fewest: int
    ) -> None:
        self._arrays, self._layout, prefix = arrays, stepper.layout, stepper.prefix
        self._ends = ByExample(prefix, arrays, self._layout, size) if prefix and prefix.axes else None
        self._count = count = self._layout.count(arrays)
        self._bounds = bounds_of(count, size, subject, is_needed=bool(needed))
        if count > size and 0 < count % size < fewest:
            del self._bounds[-2]
        self.length = len(self._bounds) - 1
        self.identity = {"number of examples": count, "--batch-size": size}

    def shares(
        self, ranks: Ranks, *, start: int = 0, order: Iterable[int] | None = None
    ) -> Iterator[tuple[Batch, int]]:
        examples = np.arange(self._count) if order is None else np.random.default_rng([*order]).permutation(self._count)
        for first, end in itertools.pairwise(self._bounds[start:]):
            own = examples[first:end][ranks.share(end - first)]
            share = self._arrays if self._layout.examples.doubt else self._layout.take(self._arrays, own)
            yield {**share, **self._ends[own]} if self._ends else share, len(own)


@dataclass
class _Stream(Batches):
    """Batches as the caller made them, in the caller's order."""

    batches: Iterable[object]
    subject: str
    layout: Layout
    checked: Callable[[object, str], Batch]
    needed: int | None

    def __post_init__(self) -> None:
        try:
            self.length = len(self.batches) if isinstance(self.batches, Sized) else None
        except TypeError:  # PyTorch's DataLoader has a length only if its data set does.
            self.length = None
        self.identity = {"number of batches": self.length}

    def shares(
        self, ranks: Ranks, *, start: int = 0, order: Iterable[int] | None = None
    ) -> Iterator[tuple[Batch, int]]:
        for batch in itertools.islice(self._usable(), start, None):
            own = ranks.share(self.layout.count(batch))
            yield batch if ranks.size == 1 else self.layout.take(batch, own), own.stop - own.start

    def _usable(self) -> Iterator[Batch]:
        is_empty = True
        for number, given in enumerate(self.batches, 1):
            batch = self.checked(given, f"batch {number:,} of {self.subject}")
            if self.needed and (count := self.layout.count(batch)) < self.needed:
                warn_of_short_batch(self.subject, count, self.needed)
            else:
                is_empty = False
                yield batch
        if is_empty:
            raise UsageError(f"{self.subject} gave no batch. Give a list, or what can be iterated for each epoch.")
