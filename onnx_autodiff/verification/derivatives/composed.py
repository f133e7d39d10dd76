"""Checking a Laplacian, a Hessian's diagonal or an attribution. NumPy works it out from a simpler derivative.

That *basis* is written afresh, and is what the differences of the source then check.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_autodiff.backends.failures import RunError
from onnx_autodiff.backends.loading import load_consuming
from onnx_autodiff.backends.session import PLAIN, TUNED, Runtime
from onnx_autodiff.graph import manifest
from onnx_autodiff.graph.edit import copy_model
from onnx_autodiff.graph.manifest import Role, Transform
from onnx_autodiff.graph.scopes import name_of
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.options.declare import declared
from onnx_autodiff.options.transforms import GRADCAM, GRADIENT, TAKEN_BY, from_stored
from onnx_autodiff.pipeline.commands import derive
from onnx_autodiff.verification.bounded import ModelFile
from onnx_autodiff.verification.derivatives.attributions import Run, attributions
from onnx_autodiff.verification.files import Bench
from onnx_autodiff.verification.report import Check, Status
from onnx_autodiff.verification.values import Datum, distance

FOLLOWS = "follows from the checked derivative"


def is_composed(transform: Transform) -> bool:
    return transform.name in ("laplacian", "explain") or bool(transform.options.get("diagonal"))


class Composed:
    def __init__(self, source: ir.Model, derived: ir.Model, rules: Any) -> None:
        self._source, self._record, self._rules = source, manifest.read(derived)[-1], rules
        self._inputs, wrt = set(map(name_of, derived.graph.inputs)), self._record.options["wrt"]
        self._inner = [name for name in wrt if name not in self._inputs]
        if self._record.name == "explain":
            self.basis = self._derived("grad", expose=[*self._inner, *self._record.options["of"]])
        else:
            self.basis = self._derived("hessian")

    def check(
        self, file: ModelFile, feeds: dict[str, Datum], results: dict[str, Datum], bench: Bench, rtol: float
    ) -> Check:
        """The basis gave these `results` for these `feeds`."""
        try:
            fault = next(self._faults(file, feeds, results, bench, rtol), None)
        except RunError as error:
            fault = f"it does not run: {error}"
        return Check(FOLLOWS, Status.PASS) if fault is None else Check(FOLLOWS, Status.FAIL, fault)

    def _faults(
        self, file: ModelFile, feeds: dict[str, Datum], results: dict[str, Datum], bench: Bench, rtol: float
    ) -> Iterator[str]:
        wanted = {name_of(y): results[name_of(y)] for y in self._source.graph.outputs}
        if self._record.name == "explain":
            is_moved = self._inner and self._record.options["method"] not in (GRADIENT, GRADCAM)
            cuts = [*self._record.options["input"], *self._inner]
            moved = self._derived("grad", input=cuts, expose=self._record.options["of"]) if is_moved else self.basis
            wanted |= attributions(self._record, feeds, results, _runner(self.basis, bench), _runner(moved, bench))
        else:
            wanted |= self._diagonals(results)
        for setting in (PLAIN, TUNED):
            got = file.run({name: datum for name, datum in feeds.items() if name in self._inputs}, setting)
            for name in (
                name for name, datum in wanted.items() if name not in got or distance(got[name], datum) > rtol
            ):
                yield f"'{name}' is not what the {manifest.read(self.basis)[-1].name} model leads to"

    def _derived(self, command: str, **changes: object) -> ir.Model:
        kept = declared(TAKEN_BY[command]).keys() & self._record.options.keys() - {"diagonal", "target", "opset"}
        options = {name: value for name, value in from_stored(self._record.options).items() if name in kept}
        options = options | {"of": []} if options.get("loss") else options  # The record names the loss there.
        mode = {"dropout": "off"} if command == "grad" else {}
        return derive(command, self._source, options | mode | changes | {"rules": self._rules})[0]

    def _diagonals(self, results: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
        blocks = {(port.value, *port.by): results[port.name] for port in manifest.read(self.basis)[-1].outputs}
        axes = self._record.options.get("examples", {}).get("axes")
        for port in (port for port in self._record.outputs if port.role in (Role.HESSIAN, Role.LAPLACIAN)):
            block = blocks[port.value, *port.by, *port.by]
            batch, sizes = block.shape[: bool(axes)], block.shape[bool(axes) :][: block.ndim // 2]
            diagonal = np.einsum("...ii->...i", block.reshape(*batch, *[int(np.prod(sizes))] * 2))
            laid_out = diagonal.reshape((*batch, *sizes))
            laid_out = np.moveaxis(laid_out, 0, axes[port.by[0]]) if axes else laid_out
            yield port.name, np.asarray(diagonal.sum(-1) if port.role is Role.LAPLACIAN else laid_out)


def _runner(model: ir.Model, bench: Bench) -> Run:
    (seed,), names = manifest.read(model)[-1].ports(Role.SEED).values(), set(map(name_of, model.graph.inputs))
    session = load_consuming(copy_model(model), Runtime(custom_ops=bench.runtime.custom_ops))
    return lambda feeds, seeds: session.run({name: x for name, x in feeds.items() if name in names} | {seed: seeds})
