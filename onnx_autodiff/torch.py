"""An ONNX file as a `torch.nn.Module`. onnxruntime computes both of its passes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Unpack

import numpy as np
import onnx_ir as ir

from onnx_autodiff.data.extras import importing
from onnx_autodiff.errors import UsageError
from onnx_autodiff.functions.differentiable import Differentiable, Names
from onnx_autodiff.functions.network import Network, Setting, Variant
from onnx_autodiff.graph.load import ModelLike
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.options.declare import documented
from onnx_autodiff.options.running import FunctionOptions

with importing("torch", "onnx_autodiff.torch"):
    import torch

__all__ = ["Module"]

_RETYPES = {torch.float64: "float64", torch.float32: "float32"}


class Module(torch.nn.Module):
    """Its parameters are the file's weights, under their names, and its buffers are the running statistics.

    It starts in training mode only if the file was exported in that mode.
    """

    @documented(FunctionOptions)
    def __init__(self, model: ModelLike, **options: Unpack[FunctionOptions]) -> None:
        """Read a model. `wrt` chooses the parameters, and `of` the results.

        Args:
            model: A path, an `onnx_ir.Model` or an `onnx.ModelProto`.

        Raises:
            AutodiffError: The file or an option is bad.
        """
        super().__init__()
        self._network = network = Network(model, options)
        for name, array in network.weights.items():
            owner, leaf = self._owner(name)
            owner._parameters[leaf] = torch.nn.Parameter(torch.from_numpy(array))
        for name, array in network.statistics.items():
            owner, leaf = self._owner(name)
            owner._buffers[leaf] = torch.from_numpy(array)
        self.train(network.is_training)

    def forward(self, *inputs: Any, **named: Any) -> Any:
        """One output is a tensor, and several are a tuple."""
        network = self._network
        given = {name: torch.as_tensor(x) for name, x in network.named(inputs, named).items()}
        state = self._state()
        variant = self._variant(state | given)
        # A buffer is updated in place, and the backward pass may still read it.
        tensors = state | {name: state[name].clone() for name in variant.statistics}
        tensors |= {name: _typed(name, x, variant.types[name]) for name, x in given.items()}
        tensors |= {name: torch.randint(2**31 - 1, (), dtype=torch.int32) for name in variant.seeds}
        results = dict(zip(variant.function.results, _call(variant.function, tensors)))
        for name, following in variant.statistics.items():
            state[name].copy_(results[following])
        outputs = tuple(results[name] for name in network.outputs)
        return outputs if len(outputs) != 1 else outputs[0]

    def export(self) -> ir.Model:
        """The source for inference, with the present parameters and buffers. `onnx_autodiff.save` writes it."""
        return self._network.exported({name: _array(x).copy() for name, x in self._state().items()})

    def _owner(self, name: str) -> tuple[torch.nn.Module, str]:
        """PyTorch keeps each part of a dotted name as a module. Its own methods would refuse some of those names."""
        owner: torch.nn.Module = self
        *path, leaf = name.split(".")
        for part in path:
            if (inner := owner._modules.get(part)) is None:
                inner = owner._modules[part] = torch.nn.Module()
            owner = inner
        return owner, leaf

    def _state(self) -> dict[str, torch.Tensor]:
        owners = {name: self._owner(name) for name in (*self._network.weights, *self._network.statistics)}
        found = {name: owner._parameters.get(leaf, owner._buffers.get(leaf)) for name, (owner, leaf) in owners.items()}
        return {name: tensor for name, tensor in found.items() if tensor is not None}

    def _variant(self, tensors: Mapping[str, torch.Tensor]) -> Variant:
        """After `double()`, or for float64 inputs where there are no parameters, all is computed in that type."""
        network = self._network
        dropout = ("on" if self.training else "off") if network.has_dropout else None
        norms = frozenset(
            name for name in network.norms if self.training and name in tensors and tensors[name].requires_grad
        )
        floats = {x.dtype for x in tensors.values() if x.is_floating_point()}
        is_retyped = len(floats) == 1 and floats != {
            torch.from_numpy(np.zeros(0, t)).dtype for t in network.float_types
        }
        return network.variant(Setting(dropout, norms, _RETYPES.get(floats.pop()) if is_retyped else None))


def _call(function: Differentiable, tensors: Mapping[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
    wrt = tuple(name for name, x in tensors.items() if x.requires_grad and torch.is_grad_enabled())
    if wrt and function.floats:
        return tuple(_Call.apply(function, tuple(tensors), wrt, *tensors.values()))
    results = function.run({name: _array(x) for name, x in tensors.items()})
    return tuple(torch.from_numpy(results[name]) for name in function.results)


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Differentiable, names: Names, wrt: Names, *tensors: torch.Tensor) -> Any:
        passes = function.passes(wrt)
        results = passes.forward(dict(zip(names, map(_array, tensors))))
        outputs = tuple(torch.from_numpy(results[name]) for name in function.results)
        saved = {name: torch.from_numpy(x) for name in passes.saved if isinstance(x := results[name], np.ndarray)}
        ctx.call = (
            function,
            names,
            wrt,
            tuple(saved),
            {name: results[name] for name in passes.saved if name not in saved},
        )
        ctx.save_for_backward(*tensors, *saved.values())
        ctx.mark_non_differentiable(*(y for name, y in zip(function.results, outputs) if name not in function.floats))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        function, names, wrt, saved, sequences = ctx.call
        tensors, seeds = dict(zip((*names, *saved), ctx.saved_tensors)), dict(zip(function.results, gradients))
        receivers = dict(zip(names, (node for node, _ in ctx.next_functions)))
        wanted = tuple(name for name in wrt if _is_asked_for(receivers[name]))
        if torch.is_grad_enabled():
            gradient, ports = function.gradient(wanted)
            found = _call(gradient, {name: tensors[name] for name in names} | {ports[y]: seeds[y] for y in ports})
        else:
            passes = function.passes(wrt)
            tensors |= {port: seeds[y] for y, port in passes.seeds.items()}
            feeds = {name: _array(x) for name, x in tensors.items()} | sequences
            found = tuple(map(torch.from_numpy, passes.backward(wanted, feeds)))
        return None, None, None, *map(dict(zip(wanted, found)).get, names)


def _is_asked_for(receiver: Any) -> bool:
    """`autograd.grad` leaves out what does not lead to its inputs. For one of those inputs, this call raises."""
    try:
        return bool(torch._C._will_engine_execute_node(receiver))
    except RuntimeError:
        return True


def _typed(name: str, x: torch.Tensor, wanted: np.dtype[Any]) -> torch.Tensor:
    dtype = torch.from_numpy(np.zeros(0, wanted)).dtype
    if x.is_floating_point() and x.dtype != dtype:
        raise UsageError(f"'{name}' is {x.dtype}, and the model takes {dtype}. Convert it, or convert the module.")
    return x.to(dtype)


def _array(x: torch.Tensor) -> Array:
    """It shares the memory of a contiguous tensor."""
    if x.device.type != "cpu":
        raise UsageError(f"onnx_autodiff.torch computes on the CPU, and got a tensor on {x.device}. Use .cpu().")
    return np.asarray(x.detach().contiguous().numpy())
