"""The processes that `mpiexec` started, or this one alone."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from onnx_autodiff.errors import AutodiffError, UsageError
from onnx_autodiff.graph.tensors import Array

_T = TypeVar("_T")
_Failure = TypeVar("_Failure", bound=BaseException)

_ELEMENTS_AT_ONCE = 1 << 24  # MPI counts in 32 bits, and copies what it reduces.
_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")  # From the launchers of Open MPI and of MPICH
_SHARED = "is_raised_on_every_rank"


class Ranks:
    """One process. All ranks must call each method at the same point."""

    rank, size = 0, 1
    threads: int | None = None

    def share(self, count: int) -> slice:
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def total(self, numbers: Sequence[float]) -> list[float]:
        self.add_up(array := np.array(numbers, np.float64))
        return list(array.tolist())

    def add_up(self, array: Array) -> None:
        """Replace a flat array by its sum over the ranks."""

    def gathered(self, own: _T) -> list[_T]:
        """What each rank gave."""
        return [own]

    def from_first(self, make: Callable[[], _T]) -> _T:
        """Only rank 0 calls `make`, since machines need not share their files."""
        return make()

    def agree(self, facts: object, subject: str) -> None:
        """Refuse to go on unless all ranks give equal facts."""

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """For work without communication. An expected failure of any rank is raised on all."""
        yield

    @contextlib.contextmanager
    def job(self) -> Iterator[None]:
        """A rank that fails alone ends the others when it exits, since they would wait for it forever."""
        yield


class _MpiRanks(Ranks):
    def __init__(self) -> None:
        from mpi4py import MPI
        from mpi4py.util import pkl5

        self._in_place, self._world = MPI.IN_PLACE, pkl5.Intracomm(MPI.COMM_WORLD)
        self.rank, self.size = self._world.rank, self._world.size
        machine = self._world.Split_type(MPI.COMM_TYPE_SHARED)
        self.threads = max((os.cpu_count() or 1) // machine.size, 1)
        machine.Free()

    def add_up(self, array: Array) -> None:
        for start in range(0, array.size, _ELEMENTS_AT_ONCE):
            self._world.Allreduce(self._in_place, array[start : start + _ELEMENTS_AT_ONCE])

    def gathered(self, own: _T) -> list[_T]:
        return list(self._world.allgather(own))

    def from_first(self, make: Callable[[], _T]) -> _T:
        with self.failing_together():
            made = make() if self.rank == 0 else None
        result: _T = self._world.bcast(made)
        return result

    def agree(self, facts: object, subject: str) -> None:
        everyone = self.gathered(facts)
        if odd := [rank for rank, theirs in enumerate(everyone) if theirs != everyone[0]]:
            raise shared(UsageError(f"rank {odd[0]} differs from rank 0 in {subject}. Give every rank the same."))

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        failure = None
        try:
            yield
        except AutodiffError as error:
            failure = error
        failures = {rank: error for rank, error in enumerate(self._world.allgather(failure)) if error is not None}
        for rank, first in failures.items():
            raise shared(type(first)(f"rank {rank}: {first}") if rank else first) from failure

    @contextlib.contextmanager
    def job(self) -> Iterator[None]:
        from mpi4py.run import set_abort_status

        try:
            yield
        except BaseException as error:
            if not is_shared(error):
                set_abort_status(error.exit_code if isinstance(error, AutodiffError) else error)
            raise


def launched() -> Ranks:
    sizes = [int(os.environ[name]) for name in _SIZES if name in os.environ]
    if sizes[:1] == [1] or not (sizes or "PMIX_RANK" in os.environ):
        return Ranks()
    try:
        ranks = _MpiRanks()
    except (ImportError, RuntimeError) as error:  # The second is for a missing library.
        remedy = "Install the extra [mpi] with `pip install mpi4py`, and MPICH or Open MPI"
        raise UsageError(f"training under mpiexec needs mpi4py ({str(error).splitlines()[0]}). {remedy}.") from error
    if sizes and sizes[0] != ranks.size:
        remedy = "Use the mpiexec of the MPI library that mpi4py loads"
        raise UsageError(f"mpiexec started {sizes[0]} processes, but MPI sees {ranks.size}. {remedy}.")
    return ranks


def shared(error: _Failure) -> _Failure:
    """Mark a failure that every rank raises."""
    setattr(error, _SHARED, True)
    return error


def is_shared(error: BaseException) -> bool:
    return hasattr(error, _SHARED)
