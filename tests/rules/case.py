"""One row of the table that drives the rule tests, and the models that it stands for."""

import re
import zlib
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper


@dataclass(frozen=True)
class Uniform:
    """A differentiated input, drawn from a range. A plain tuple is one drawn from the normal distribution."""

    low: float
    high: float
    shape: tuple


def positive(*shape):
    return Uniform(0.5, 2.0, shape)


def inside_unit(*shape):
    return Uniform(-0.9, 0.9, shape)


class Case:
    """Nodes in ONNX's text syntax. The outputs of the last one are the model's.

    Each keyword names a value: a shape or a `Uniform` is an input to differentiate by. Anything else, such as
    a list of axes or an array, is a setting, which is stored in the model or fed at run time.
    """

    def __init__(self, text, opset=21, **values):
        self.text, self.opset = text, opset
        rng = np.random.default_rng(zlib.crc32(text.encode()))
        self.wrt, self.settings = {}, {}
        for name, spec in values.items():
            if isinstance(spec, tuple):
                self.wrt[name] = np.asarray(rng.standard_normal(spec), np.float32)
            elif isinstance(spec, Uniform):
                self.wrt[name] = np.asarray(rng.uniform(spec.low, spec.high, spec.shape), np.float32)
            else:
                array = np.asarray(spec)
                is_plain_float = array.dtype == np.float64 and not isinstance(spec, np.ndarray)
                self.settings[name] = array.astype(np.float32 if array.size else np.int64) if is_plain_float else array

    def __repr__(self):
        shapes = " ".join("x".join(map(str, value.shape)) or "scalar" for value in self.wrt.values())
        return re.sub(r"\s+", " ", f"{self.text} {shapes}").strip()

    def model(self, shapes="static", fed_settings=False):
        """`shapes` is "static", "symbolic" (every size its own symbol) or "unknown" (not even a rank)."""
        header = f'<ir_version: 10, opset_import: ["" : {self.opset}, "com.microsoft" : 1, "ai.onnx.ml" : 3]>'
        model = onnx.parser.parse_model(f"{header} case () => () {{ {self.text} }}")
        graph = model.graph
        for name, array in self.wrt.items():
            symbols = [f"{name}_{axis}" for axis in range(array.ndim)]
            graph.input.append(
                _info(name, array, {"static": array.shape, "symbolic": symbols, "unknown": None}[shapes])
            )
        for name, array in self.settings.items():
            if fed_settings:
                graph.input.append(_info(name, array, array.shape))
            else:
                graph.initializer.append(numpy_helper.from_array(array, name))
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in graph.node[-1].output if name)
        return model

    def feeds(self, fed_settings=False):
        """Copies, since training-mode BatchNormalization overwrites its caller's arrays."""
        return {name: array.copy() for name, array in {**self.wrt, **(self.settings if fed_settings else {})}.items()}


def _info(name, array, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def declare_outputs(model, results, with_ranks):
    for output in model.graph.output:
        array = results[output.name]
        output.CopyFrom(_info(output.name, array, [None] * array.ndim if with_ranks else None))
    return model
