"""A step in two halves, with the gradients of all ranks averaged between them."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from onnx_autodiff.backends.session import view
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.runtime.layout import Batch
from onnx_autodiff.runtime.ranks import Ranks
from onnx_autodiff.runtime.stepper import Parts, Stepper

_ALIGNMENT = 16  # In elements
_SEED_STRIDE = 0x3C6EF35F  # Large, so that the ranks of one seed do not draw the masks of the next seed.


class Bucket:
    """Tensors that lie end to end in one flat array for each type, so that one all-reduce takes many."""

    def __init__(self, likes: Mapping[str, Array]) -> None:
        self.flats: list[Array] = []
        self.tensors: dict[str, Array] = {}
        for dtype in dict.fromkeys(like.dtype for like in likes.values()):
            members = {name: like for name, like in likes.items() if like.dtype == dtype}
            *starts, end = np.cumsum([0, *(like.size + -like.size % _ALIGNMENT for like in members.values())])
            self.flats.append(flat := np.zeros(end, dtype))
            for (name, like), start in zip(members.items(), starts):
                self.tensors[name] = flat[start : start + like.size].reshape(like.shape)

    def scale(self, factor: float) -> None:
        for flat in self.flats if factor != 1 else ():
            flat *= factor

    def clear(self) -> None:
        for flat in self.flats:
            flat.fill(0)


class SplitStepper(Stepper):
    """The gradient half writes straight into the buckets, which the update half then reads."""

    def __init__(self, parts: Parts, ranks: Ranks) -> None:
        super().__init__(parts)
        state = parts.state
        if ranks.size > 1:
            self.objective.check_is_divisible()
        signature, self._ranks = self.signature, ranks
        gradients = {output: state[weight] for weight, output in signature.step.gradients.items()}
        self._gradients = Bucket({**gradients, signature.loss: self._loss})
        self._statistics = Bucket({output: state[name] for name, output in signature.step.statistics.items()})
        cut = {name: view(array) for name, array in (self._gradients.tensors | self._statistics.tensors).items()}
        self._differentiate_part = self.state.runner(self._forward, {}, cut, {})
        applied = {signature.applied: view(self._applied)}
        update = self.state.load(parts.models[1], signature.following, parts.runtime)
        self._update = self.state.runner(update, cut, applied, signature.following)
        self._own_seed = {}
        if signature.seed is not None:
            seed = int(state[signature.seed]) + ranks.rank * _SEED_STRIDE
            self._own_seed[signature.seed] = np.array(seed % 2**31 if ranks.rank else seed, np.int32)

    def _run(self, share: Batch, counts: list[float]) -> list[float]:
        whole = self._ranks.total(counts)
        with np.errstate(all="ignore"):  # What is not finite goes through, and the update refuses it.
            if counts[0]:
                self._differentiate(self.objective.parts(share, counts, whole) if whole != counts else [(1, share)])
                self._statistics.scale(counts[0] / whole[0])
            else:
                self._gradients.clear()
                self._statistics.clear()
        for flat in (*self._gradients.flats, *self._statistics.flats):
            self._ranks.add_up(flat)
        self._loss[()] = self._gradients.tensors[self.signature.loss]
        self._update({self.signature.rate: self._rate})
        return whole

    def _differentiate(self, parts: list[tuple[float, Batch]]) -> None:
        for index, (factor, batch) in enumerate(parts):
            so_far = [flat.copy() for flat in self._gradients.flats] if index else []
            self._differentiate_part({**batch, **self._own_seed})
            self._gradients.scale(factor)
            for flat, earlier in zip(self._gradients.flats, so_far):
                flat += earlier
