"""What every source of batches has in common."""

from __future__ import annotations

import abc
import itertools
import warnings
from collections.abc import Iterable, Iterator

from onnx_autodiff.errors import AutodiffWarning, UsageError
from onnx_autodiff.runtime.layout import Batch
from onnx_autodiff.runtime.ranks import Ranks

BATCH_SIZE = 32


class Batches(abc.ABC):
    """`length` is the number in an epoch, if that is known. `identity` must not change in a resumed run."""

    length: int | None
    identity: dict[str, object]

    @abc.abstractmethod
    def shares(
        self, ranks: Ranks, *, start: int = 0, order: Iterable[int] | None = None
    ) -> Iterator[tuple[Batch, int]]:
        """This rank's part of each batch from `start` on, and the examples in it. `order` seeds a shuffle."""

    def whole(self, ranks: Ranks) -> Iterator[Batch]:
        """The ranks take whole batches in turn."""
        return (batch for batch, _ in itertools.islice(self.shares(Ranks()), ranks.rank, None, ranks.size))


def bounds_of(count: int, size: int, subject: str, *, is_needed: bool) -> list[int]:
    """Where the batches start and end. If that size `is_needed`, a short last one is left out."""
    if is_needed and count < size:
        raise UsageError(f"{subject} holds {count} examples, and the model takes {size} at a time.")
    if is_needed and count % size:
        warn_of_short_batch(subject, count % size, size)
    return [*range(0, count, size), count][: -1 if is_needed and count % size else None]


def warn_of_short_batch(subject: str, count: int, size: int) -> None:
    message = f"the model takes only batches of {size}, so a batch of {count} in {subject} is left out."
    warnings.warn(message, AutodiffWarning, stacklevel=2)
