"""Tensors that one run returns and the next takes. They stay where the provider computes."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping
from typing import Any

import onnxruntime as ort
from numpy.typing import NDArray

from onnx_autodiff.backends.session import Buffers, Session, view

Arrays = Mapping[str, NDArray[Any]]
Run = Callable[[Arrays], None]


class State(abc.ABC):
    buffers: Buffers  # The present state, which a later step may overwrite

    @abc.abstractmethod
    def arrays(self) -> dict[str, NDArray[Any]]:
        """As `buffers`, and not copied if they lie in main memory."""

    @abc.abstractmethod
    def runner(self, session: Session, reads: Buffers, writes: Buffers, following: Mapping[str, str]) -> Run:
        """A function that runs `session` on the present state, `reads` and its feeds.

        `reads` and `writes` lie in main memory. The outputs that `following` names, if any, then replace the state.
        """


class CpuState(State):
    """Two sets of buffers, which are bound once. Each step reads one and writes the other."""

    def __init__(self, arrays: Arrays) -> None:
        self._sides = [{name: view(array.copy()) for name, array in arrays.items()} for _ in range(2)]
        self._side, self.buffers = 0, self._sides[0]

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {name: buffer.numpy() for name, buffer in self.buffers.items()}

    def runner(self, session: Session, reads: Buffers, writes: Buffers, following: Mapping[str, str]) -> Run:
        bindings = [
            session.bind({**side, **reads}, {**writes, **{output: other[name] for name, output in following.items()}})
            for side, other in (self._sides, self._sides[::-1])
        ]

        def run(feeds: Arrays) -> None:
            session.run_bound(bindings[self._side], feeds)
            self._side ^= bool(following)
            self.buffers = self._sides[self._side]

        return run


class DeviceState(State):
    """The provider allocates each next state, in `memory` if it computes it there.

    Binding an input may copy it to where the provider reads it, so each run binds its inputs afresh.
    """

    def __init__(self, arrays: Arrays, memory: ort.OrtDevice | None) -> None:
        self.buffers = {name: view(array.copy()) for name, array in arrays.items()}
        self._memory, self._latest = memory, None
        self._session: Session | None = None  # It comes last, since its buffers must be freed before it is.

    def arrays(self) -> dict[str, NDArray[Any]]:
        if self._latest is None:
            return {name: buffer.numpy() for name, buffer in self.buffers.items()}
        return dict(zip(self.buffers, self._latest.copy_outputs_to_cpu()))  # Only a session can read any memory.

    def runner(self, session: Session, reads: Buffers, writes: Buffers, following: Mapping[str, str]) -> Run:
        on_device = session.outputs_on_device()
        places = {output: self._memory if output in on_device else None for output in following.values()}

        def run(feeds: Arrays) -> None:
            binding = session.bind({**self.buffers, **reads}, writes, places)
            session.run_bound(binding, feeds)
            if following:
                binding.clear_binding_inputs()  # It lives as long as its outputs do.
                self.buffers = dict(zip(following, binding.get_outputs()))
                self._latest, self._session = binding, session

        return run
