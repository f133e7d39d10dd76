"""`Function`: a model and its derivatives as NumPy callables, in the shapes that `scipy.optimize` takes."""

from __future__ import annotations

import math
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from onnx_autodiff.errors import UsageError, list_names
from onnx_autodiff.functions.network import Network, Setting
from onnx_autodiff.graph.load import ModelLike
from onnx_autodiff.graph.manifest import Role
from onnx_autodiff.graph.scopes import name_of
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.options.declare import documented
from onnx_autodiff.options.running import FunctionOptions
from onnx_autodiff.shapes.facts import facts_of


class Function:
    """A function of one vector `x`, which holds the values in `wrt` one after another. Results are float64.

    Each method also takes the model's other inputs, by position or by name. If `x` is shaped as the model's one
    input, the derivatives are shaped after it too.
    """

    @documented(FunctionOptions)
    def __init__(self, model: ModelLike, **options: Unpack[FunctionOptions]) -> None:
        """Read a model. Each derivative is built when it is first used.

        Args:
            model: A path, an `onnx_ir.Model` or an `onnx.ModelProto`.

        Raises:
            AutodiffError: The file or an option is bad.
        """
        self._network = network = Network(model, options, stays_frozen=True)
        floats = [value for value in network.inputs if facts_of(value).is_float]
        if not network.varied and len(floats) != 1:
            raise UsageError(
                f"say what x is with wrt=. The float inputs: {list_names(map(name_of, floats)) or 'none'}."
            )
        self._shapes = {name_of(value): facts_of(value).shape for value in network.varied or floats}
        self._variant = network.variant(Setting("off"))
        self._function, self._wrt = self._variant.function, tuple(self._shapes)
        self._seeds: dict[object, Array] = {}

    @property
    def x0(self) -> Array:
        """The stored values, if `wrt` names weights."""
        if lacking := [name for name in self._wrt if name not in self._network.weights]:
            raise UsageError(f"'{lacking[0]}' is an input, so the file holds no value for it. Choose a start yourself.")
        return _joined([self._network.weights[name] for name in self._wrt])

    def __call__(self, x: ArrayLike, /, *others: ArrayLike, **named: ArrayLike) -> Any:
        """A float if the result is one number, and otherwise an array."""
        results = self._function.run(self._feeds(x, others, named))
        y = _joined([results[name] for name in self._function.floats]).reshape(self._result_shape(x, results))
        return y.item() if y.size == 1 else y

    def value_and_grad(self, x: ArrayLike, /, *others: ArrayLike, **named: ArrayLike) -> tuple[float, Array]:
        results, outputs = self._derivative("grad", self._feeds(x, others, named))
        value = float(results[self._function.floats[0]].item())
        return value, _joined([outputs[Role.GRADIENT, name] for name in self._wrt]).reshape(np.shape(x))

    def grad(self, x: ArrayLike, /, *others: ArrayLike, **named: ArrayLike) -> Array:
        return self.value_and_grad(x, *others, **named)[1]

    def hvp(self, x: ArrayLike, direction: ArrayLike, /, *others: ArrayLike, **named: ArrayLike) -> Array:
        """The Hessian times `direction`."""
        _, outputs = self._derivative(
            "hvp", self._feeds(x, others, named), self._split(np.reshape(direction, np.shape(x)))
        )
        return _joined([outputs[Role.HVP, name] for name in self._wrt]).reshape(np.shape(x))

    def jacobian(self, x: ArrayLike, /, *others: ArrayLike, **named: ArrayLike) -> Array:
        """A row for each number of the result, and a column for each of `x`."""
        results, outputs = self._derivative("jacobian", feeds := self._feeds(x, others, named))
        rows = [
            [outputs[Role.JACOBIAN, y, a].reshape(-1, feeds[a].size) for a in self._wrt] for y in self._function.floats
        ]
        return np.block(rows).astype(float).reshape(*self._result_shape(x, results), *np.shape(x))

    def hessian(self, x: ArrayLike, /, *others: ArrayLike, **named: ArrayLike) -> Array:
        _, outputs = self._derivative("hessian", feeds := self._feeds(x, others, named))
        (y,) = self._function.floats
        rows = [[outputs[Role.HESSIAN, y, a, b].reshape(-1, feeds[b].size) for b in self._wrt] for a in self._wrt]
        return np.block(rows).astype(float).reshape(np.shape(x) * 2)

    def _derivative(
        self, command: str, feeds: dict[str, Array], tangents: dict[str, Array] | None = None
    ) -> tuple[dict[str, Array], dict[tuple[str, ...], Array]]:
        """All outputs by name, and the new ones by their role and their values."""
        run, record = self._function.derivative(command, self._wrt)
        seeds = {port: self._seed(feeds) for port in record.ports(Role.SEED).values()}
        directions = {port: (tangents or {})[name] for name, port in record.ports(Role.TANGENT_SEED).items()}
        results = run(feeds | seeds | directions)
        return results, {(port.role, port.value, *port.by): results[port.name] for port in record.outputs}

    def _seed(self, feeds: dict[str, Array]) -> Array:
        """Only a run tells the result's shape for sure, and one is enough for inputs of the same shapes."""
        key = tuple(array.shape for array in feeds.values())
        if key not in self._seeds:
            results = [y for name, y in self._function.run(feeds).items() if name in self._function.floats]
            if (size := sum(y.size for y in results)) != 1:
                raise UsageError(f"the result has {size} numbers, and must have one. Use jacobian, or choose with of=.")
            self._seeds[key] = np.ones_like(results[0])
        return self._seeds[key]

    def _feeds(self, x: ArrayLike, others: tuple[ArrayLike, ...], named: dict[str, ArrayLike]) -> dict[str, Array]:
        given, types = self._network.named(others, named, but=self._wrt), self._variant.types
        seeds = {name: np.zeros((), np.int32) for name in self._variant.seeds}
        arrays = {name: np.asarray(array, types[name]) for name, array in given.items()}
        return self._network.statistics | seeds | arrays | self._split(np.asarray(x))

    def _split(self, x: Array) -> dict[str, Array]:
        """The last symbolic size takes up what is left of `x`, and any others are 1."""
        if self._is_shaped(x):
            return {self._wrt[0]: x.astype(self._variant.types[self._wrt[0]])}
        shapes = {
            name: [size if isinstance(size, int) else 1 for size in own or ()] for name, own in self._shapes.items()
        }
        free = [
            (name, axis)
            for name, own in self._shapes.items()
            for axis, size in enumerate(own or ())
            if not isinstance(size, int)
        ]
        if free and len(shapes) == 1:
            shapes[free[-1][0]][free[-1][1]] = max(x.size // math.prod(shapes[free[-1][0]]), 1)
        ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
        if ends[-1] != x.size:
            raise UsageError(f"x has {x.size} numbers, and the model takes {shapes}. Fix symbolic sizes with dim=.")
        parts = np.split(x.ravel(), ends[:-1])
        return {name: part.reshape(shapes[name]).astype(self._variant.types[name]) for name, part in zip(shapes, parts)}

    def _is_shaped(self, x: ArrayLike) -> bool:
        first, *others = self._shapes.values()
        return not others and np.ndim(x) != 1 and (first is None or len(first) == np.ndim(x))

    def _result_shape(self, x: ArrayLike, results: dict[str, Array]) -> tuple[int, ...]:
        first, *others = self._function.floats
        return results[first].shape if self._is_shaped(x) and not others else (-1,)


def _joined(arrays: list[Array]) -> Array:
    return np.concatenate([array.ravel() for array in arrays], dtype=float)
