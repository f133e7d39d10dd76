"""Tensors that one run returns and the next takes. They stay where the provider computes."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
from numpy.typing import NDArray

from onnx_autodiff.backends.loading import load_consuming
from onnx_autodiff.backends.session import Buffers, Runtime, Session, view
from onnx_autodiff.backends.tailoring import load_tailored
from onnx_autodiff.backends.update import APPLIES, Update

Arrays = Mapping[str, NDArray[Any]]
Run = Callable[[Arrays], None]

_FEWEST_COMPILED = 1 << 12  # Elements of the state. Below that, compiling takes longer than it is likely to save.


class State(abc.ABC):
    buffers: Buffers  # The present state, which a later step may overwrite

    @property
    def compiled(self) -> list[str]:
        """The kinds of work that have run as kernels for this machine."""
        return []

    @abc.abstractmethod
    def arrays(self) -> dict[str, NDArray[Any]]:
        """As `buffers`, and not copied if they lie in main memory."""

    def load(self, model: ir.Model, following: Mapping[str, str], runtime: Runtime) -> Session:
        """It consumes `model`, for a `runner` with the same `following`."""
        return load_consuming(model, runtime)

    @abc.abstractmethod
    def runner(self, session: Session, reads: Buffers, writes: Buffers, following: Mapping[str, str]) -> Run:
        """A function that runs `session` on the present state, `reads` and its feeds.

        `reads` and `writes` lie in main memory. The outputs that `following` names, if any, then replace the state.
        """


class CpuState(State):
    """It exists once, and is updated in place."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = {name: np.require(array, requirements=["C", "A", "W"]) for name, array in arrays.items()}
        self.buffers = {name: view(array) for name, array in {**self._arrays, APPLIES: np.array(False)}.items()}
        self._may_compile = sum(array.size for array in arrays.values()) >= _FEWEST_COMPILED
        self._update: Update | None = None  # Unless it is a kernel of its step
        self._kinds: set[str] = set()

    @property
    def compiled(self) -> list[str]:
        return sorted(self._kinds)

    def arrays(self) -> dict[str, NDArray[Any]]:
        return dict(self._arrays)

    def load(self, model: ir.Model, following: Mapping[str, str], runtime: Runtime) -> Session:
        update = Update(model, following, runtime) if following else None
        if self._may_compile:
            session, kinds = load_tailored(model, runtime, update)
            self._kinds |= kinds
        else:
            session = load_consuming(model, runtime)
        if following and "update" not in self._kinds:
            self._update = update
        return session

    def runner(self, session: Session, reads: Buffers, writes: Buffers, following: Mapping[str, str]) -> Run:
        lasting, update = {**self.buffers, **reads, **writes}, self._update
        inputs = {**self.buffers, **reads, APPLIES: view(np.array(True))}
        if not following or update is None:
            return functools.partial(session.run_bound, session.bind(inputs, writes))
        binding = session.bind(inputs, {})
        handed = dict.fromkeys(name for name in update.handed if name not in writes)

        def run(feeds: Arrays) -> None:
            try:
                session.bind_outputs(binding, writes, handed)
                session.run_bound(binding, feeds)
                fed = {name: view(array) for name, array in feeds.items()}
                update(lasting | fed | dict(zip(handed, binding.get_outputs())))
            finally:
                binding.clear_binding_outputs()  # The next step's activations can use the gradients' memory.

        return run


class DeviceState(State):
    """The provider allocates each next state, in `memory` if it computes it there.

    Binding an input may copy it to where the provider reads it, so each run binds its inputs afresh.
    """

    def __init__(self, arrays: Arrays, memory: ort.OrtDevice | None) -> None:
        self.buffers = {name: view(np.require(array, requirements=["C", "A", "W"])) for name, array in arrays.items()}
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
