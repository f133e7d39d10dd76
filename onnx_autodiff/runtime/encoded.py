"""Batches of a `Dataset`: grouped by length, and encoded while the step before them runs."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from onnx_autodiff.data.dataset import Dataset
from onnx_autodiff.data.spill import Spill
from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.runtime.batches import Batches, bounds_of
from onnx_autodiff.runtime.layout import Batch, Layout
from onnx_autodiff.runtime.lookups import check_indices
from onnx_autodiff.runtime.prefix import MOST_BYTES_KEPT, Prefix
from onnx_autodiff.runtime.ranks import Ranks

DIGEST = "digest of the data"  # Among a checkpoint's settings
_BATCHES_SORTED_TOGETHER = 16


class Encoded(Batches):
    """With a `prefix`, every epoch has the same batches in a new order, and their prefixes are kept on disk."""

    def __init__(
        self,
        data: Dataset,
        subject: str,
        layout: Layout,
        size: int,
        table_rows: dict[str, int],
        prefix: Prefix | None = None,
        *,
        is_held_out: bool,
    ) -> None:
        self._data, self._subject, self._layout, self._table_rows = data, subject, layout, table_rows
        self._prefix, self._is_held_out = prefix, is_held_out
        if layout.examples.doubt and layout.examples.is_refuted and size > 1:
            raise UsageError(
                f"{subject} cannot be put in batches, since the model mixes its examples: {layout.examples.doubt}. "
                "Use `grad` and `fit`, with arrays."
            )
        self._bounds = bounds_of(len(data), size, subject, is_needed=bool(layout.fixed) and not is_held_out)
        if not layout.fixed:  # A last batch of very few would take a full step on little evidence.
            self._bounds = [len(data) * index // (len(self._bounds) - 1) for index in range(len(self._bounds))]
        self.length = len(self._bounds) - 1
        self.identity = {"number of examples": len(data), DIGEST: data.digest, "--batch-size": size}
        self._kept: Spill[Batch] = Spill()
        self._places: dict[bytes, int] = {}

    def shares(
        self, ranks: Ranks, *, start: int = 0, order: Iterable[int] | None = None
    ) -> Iterator[tuple[Batch, int]]:
        owns = [examples[ranks.share(len(examples))] for examples in self._plan(order)[start:]]
        return zip(self._loaded(owns), map(len, owns))

    def whole(self, ranks: Ranks) -> Iterator[Batch]:
        return self._loaded(self._plan(None)[ranks.rank :: ranks.size])

    def _plan(self, order: Iterable[int] | None) -> list[Array]:
        """`order` starts with the run's seed."""
        lengths, bounds, seeds = self._data.lengths, self._bounds, [*(order or ())]
        if self._is_held_out:
            return np.split(np.argsort(lengths, kind="stable"), bounds[1:-1])
        rng = np.random.default_rng(seeds[:1] if self._prefix else seeds)
        examples = rng.permutation(len(lengths)) if seeds else np.arange(len(lengths))
        for first, end in itertools.pairwise([*bounds[:-1:_BATCHES_SORTED_TOGETHER], bounds[-1]] if seeds else ()):
            examples[first:end] = examples[first:end][np.argsort(lengths[examples[first:end]], kind="stable")]
        batches = [examples[first:end] for first, end in itertools.pairwise(bounds)]
        return [batches[i] for i in np.random.default_rng(seeds).permutation(len(batches))] if seeds else batches

    def _loaded(self, plan: list[Array]) -> Iterator[Batch]:
        with ThreadPoolExecutor(1) as worker:
            coming: Iterator[Future[Batch]] = (worker.submit(self._load, examples) for examples in plan)
            for examples, (now, _) in zip(plan, itertools.pairwise(itertools.chain(coming, [None]))):
                assert now is not None
                yield self._with_prefix(examples, now.result())

    def _load(self, examples: Array) -> Batch:
        if (place := self._places.get(examples.tobytes())) is not None:
            return self._kept[place]
        layout = self._layout
        arrays = self._data.batch(examples if len(examples) else np.zeros(1, int))
        batch = layout.converted(layout.checked({name: arrays[name] for name in layout.fields}, self._subject))
        check_indices(batch, self._table_rows, self._subject)
        return batch if len(examples) else layout.take(batch, slice(0))

    def _with_prefix(self, examples: Array, batch: Batch) -> Batch:
        is_runnable = len(examples) and self._layout.fixed in (None, len(examples))
        if self._prefix is None or not is_runnable or examples.tobytes() in self._places:
            return batch
        batch = self._prefix.completed(batch)
        if self._kept.size < MOST_BYTES_KEPT:
            self._kept.append(batch)
            self._places[examples.tobytes()] = len(self._kept) - 1
        return batch
