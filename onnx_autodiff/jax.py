"""An ONNX file as a JAX function. onnxruntime computes both of its passes, in callbacks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Unpack

import numpy as np

from onnx_autodiff.data.extras import importing
from onnx_autodiff.errors import UsageError
from onnx_autodiff.functions.differentiable import Arrays, Differentiable, Names
from onnx_autodiff.functions.network import Network, Setting
from onnx_autodiff.functions.sizes import has_steady_sizes, result_shapes, stand_ins
from onnx_autodiff.graph.load import ModelLike
from onnx_autodiff.graph.scopes import name_of
from onnx_autodiff.options.declare import documented
from onnx_autodiff.options.running import FunctionOptions

with importing("jax", "onnx_autodiff.jax"):
    import jax
    import jax.numpy as jnp

__all__ = ["function"]

Values = dict[str, Any]


@documented(FunctionOptions)
def function(model: ModelLike, **options: Unpack[FunctionOptions]) -> tuple[Callable[..., Any], dict[str, jax.Array]]:
    """`apply` and `params`. `apply(params, *inputs)` gives one output as an array, and several as a tuple.

    The model runs in the mode that the file has. If it draws random numbers, `apply` takes them from its keyword
    `key`, and draws new ones without it.

    Args:
        model: A path, an `onnx_ir.Model` or an `onnx.ModelProto`.

    Raises:
        AutodiffError: The file or an option is bad.
    """
    network = Network(model, options)
    if any(jax.dtypes.canonicalize_dtype(dtype) != dtype for dtype in network.float_types):
        raise UsageError(
            "JAX would round this model's float64 to float32. Set jax_enable_x64, or give dtype='float32'."
        )
    variant = network.variant(Setting())
    staged = _Staged(variant.function)

    def apply(params: Mapping[str, Any], /, *inputs: Any, **named: Any) -> Any:
        key = None if "key" in variant.types else named.pop("key", None)
        if params.keys() != network.weights.keys():
            raise UsageError(
                f"params must hold just the model's weights, unlike '{min(params.keys() ^ network.weights.keys())}'."
            )
        given = {**network.statistics, **params, **network.named(inputs, named)}
        values = {name: jnp.asarray(x, jax.dtypes.canonicalize_dtype(variant.types[name])) for name, x in given.items()}
        results = staged(values | dict(zip(variant.seeds, _seeds(len(variant.seeds), key))))
        outputs = tuple(results[name] for name in network.outputs)
        return outputs if len(outputs) != 1 else outputs[0]

    return apply, {name: jnp.asarray(array) for name, array in network.weights.items()}


def _seeds(count: int, key: jax.Array | None) -> Any:
    if key is not None or not count:
        return jax.random.randint(key, (count,), 0, 2**31 - 1, np.int32) if key is not None else ()
    draw = functools.partial(np.random.default_rng().integers, 2**31, size=count, dtype=np.int32)
    return jax.pure_callback(draw, jax.ShapeDtypeStruct((count,), np.int32))


class _Staged:
    """A function that JAX can trace. Its first derivative takes what the forward pass saved. Others recompute."""

    def __init__(self, function: Differentiable) -> None:
        self._function, self._shapes = function, dict[object, Any]()
        self._types = {name_of(value): value.dtype.numpy() for value in function.model.graph.inputs if value.dtype}
        self._saves = has_steady_sizes(function.model)  # JAX needs the shapes of what is saved in advance.
        self._gradient = functools.cache(lambda wrt: _Staged(function.gradient(wrt)[0]))
        self._traced = jax.custom_vjp(lambda values: self._on_host(values, ()))
        self._traced.defvjp(self._forward, self._backward, symbolic_zeros=True)

    def __call__(self, values: Values) -> Values:
        return dict(self._traced(values))

    def _forward(self, primals: Values) -> tuple[Values, Any]:
        values = {name: primal.value for name, primal in primals.items()}
        wrt = {name: None for name, primal in primals.items() if primal.perturbed and self._types[name].kind == "f"}
        if not self._saves:
            return self(values), (values, wrt, None)
        saved = self._on_host(jax.lax.stop_gradient(values), tuple(wrt))
        results = {name: saved.pop(name) for name in self._function.results}
        return _as_result_of(self, values, results), (values, wrt, saved)

    def _backward(self, residuals: Any, cotangents: Values) -> tuple[Values]:
        values, wrt, saved = residuals[0], tuple(residuals[1]), residuals[2]
        seeds = {y: _dense(cotangents[y]) for y in self._function.floats}

        def recomputed(given: tuple[Values, Values]) -> Values:
            gradient, ports = self._function.gradient(wrt)
            results = self._gradient(wrt)(given[0] | {ports[y]: seed for y, seed in given[1].items()})
            return {name: results[result] for name, result in zip(wrt, gradient.results)}

        if saved is None:
            gradients = recomputed((values, seeds))
        else:
            passes, kept = self._function.passes(wrt), self._shapes_for(values, wrt)

            def backward(values: Arrays, seeds: Arrays, saved: Arrays) -> Arrays:
                unpacked = {name: np.asarray(x).view(kept[name][1]).reshape(kept[name][0]) for name, x in saved.items()}
                fed = {passes.seeds[y]: np.asarray(seed) for y, seed in seeds.items()}
                return dict(zip(wrt, passes.backward(wrt, {**self._typed(values), **unpacked, **fed})))

            like = {name: jax.ShapeDtypeStruct(values[name].shape, values[name].dtype) for name in wrt}
            found = _callback(backward, like, *jax.lax.stop_gradient((values, seeds)), saved)
            gradients = _as_result_of(recomputed, (values, seeds), found)
        return ({name: gradients.get(name) for name in values},)

    def _on_host(self, values: Values, wrt: Names) -> Values:
        """The results, and what is saved for the gradients by `wrt`. That goes as bytes, since JAX may lack int64."""
        function = self._function
        run = function.passes(wrt).forward if wrt else function.run

        def staged(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> jax.ShapeDtypeStruct:
            if name in function.results:
                return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype))
            return jax.ShapeDtypeStruct((math.prod(shape) * dtype.itemsize,), np.uint8)

        def forward(values: Arrays) -> Arrays:
            return {
                name: y.astype(jax.dtypes.canonicalize_dtype(y.dtype), copy=False)
                if name in function.results
                else y.reshape(-1).view(np.uint8)
                for name, y in run(self._typed(values)).items()
            }

        if not wrt and not any(isinstance(x, jax.core.Tracer) for x in values.values()):
            return {name: jnp.asarray(y) for name, y in forward(values).items()}
        like = {name: staged(name, *form) for name, form in self._shapes_for(values, wrt).items()}
        return dict(_callback(forward, like, values))

    def _shapes_for(self, values: Values, wrt: Names) -> Any:
        key = wrt, *((name, x.shape) for name, x in sorted(values.items()))
        if key not in self._shapes:
            like = {name: np.empty(x.shape, self._types[name]) for name, x in values.items()}
            given = self._function.passes(wrt).forward(stand_ins(like)) if wrt else {}
            self._shapes[key] = {name: (y.shape, y.dtype) for name, y in given.items()} or result_shapes(
                self._function, like
            )
        return self._shapes[key]

    def _typed(self, values: Arrays) -> Arrays:
        return {name: np.asarray(x, self._types[name]) for name, x in values.items()}


def _callback(function: Callable[..., Arrays], like: Values, *arguments: Values) -> Any:
    return jax.pure_callback(function, like, *arguments, vmap_method="sequential")


def _as_result_of(function: Callable[[Any], Values], arguments: Any, results: Values) -> Values:
    """`results`, which JAX differentiates as `function(arguments)`. It calls that only for a higher derivative."""
    known = jax.custom_vjp(lambda arguments, results: results)
    known.defvjp(lambda arguments, _: jax.vjp(function, arguments), lambda pull, cotangents: (*pull(cotangents), None))
    return dict(known(arguments, results))


def _dense(cotangent: Any) -> Any:
    is_zero = isinstance(cotangent, jax.custom_derivatives.SymbolicZero)
    return jnp.zeros(cotangent.shape, cotangent.dtype) if is_zero else cotangent
