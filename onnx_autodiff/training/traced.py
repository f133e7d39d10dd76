"""A loss that is a Python function over tensors. It is called once, and what it builds becomes a loss model."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import re
import runpy
import traceback
import typing
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnx_autodiff.emit.builder import Builder
from onnx_autodiff.emit.control import add_output, placeholder
from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.errors import FileError, UsageError, list_names
from onnx_autodiff.graph import manifest
from onnx_autodiff.graph.load import note_sources
from onnx_autodiff.graph.proto import to_proto
from onnx_autodiff.graph.scopes import is_used, name_of, values_by_name
from onnx_autodiff.graph.tensors import stored_tensor
from onnx_autodiff.passes.declare import declare, declare_inner_values
from onnx_autodiff.passes.names import make_names_unique
from onnx_autodiff.prepare.select import Catalogue
from onnx_autodiff.shapes.dims import Dim, Symbolic, fresh
from onnx_autodiff.shapes.facts import Facts, facts_of
from onnx_autodiff.training import guests, loss_models

Function = Callable[..., Any]

IN_A_FILE = re.compile(r"(.+\.py):(\w+)")
_TYPE = re.compile(r"(bool|u?int(?:8|16|32|64)|float(?:16|32|64))\[(.*)\]")
_MOST_TRIALS = 64


def function_in(file: str, name: str, model: ir.Model) -> Function:
    if not Path(file).is_file():
        raise FileError(f"cannot read the loss in {file}: it is not a file. Check the path.")
    note_sources(model, [file])
    with _blamed(file):
        function = runpy.run_path(file).get(name)
    if not callable(function):
        raise UsageError(f"--loss: {file} defines no function '{name}'. Check the name.")
    return typing.cast(Function, function)


def trace(
    function: Function, name: str, model: ir.Model, padding_mask: str | None
) -> tuple[ir.Value, ir.Model, manifest.Term]:
    """The first value that it reads of those that the model computes, the loss model, and its record."""
    matched, typed, untyped = _parameters(function, name, model)
    floats = [value for value in matched.values() if facts_of(value).is_float and not value.is_graph_input()]
    if (y := next((value for value in floats if stored_tensor(value) is None), next(iter(floats), None))) is None:
        outputs = list_names(map(name_of, Catalogue(model).outputs))
        raise UsageError(
            f"--loss: no parameter of {name} is named for a value that the model computes, such as {outputs}."
        )
    sizes: dict[str, Dim] = {
        dim.name: dim
        for value in (*model.graph.inputs, *matched.values())
        for dim in facts_of(value).shape or ()
        if isinstance(dim, Symbolic) and dim.name
    }
    stated = {parameter: _stated(match, sizes) for parameter, match in typed.items()}
    like = facts_of(y).without_content()
    guesses = [
        like,
        like.shaped(like.shape and like.shape[:-1], ir.DataType.INT64),
        like.shaped(like.shape and like.shape[:-1]),
    ]
    failures = []
    for choice in itertools.islice(itertools.product(guesses, repeat=len(untyped)), _MOST_TRIALS):
        try:
            with _blamed(name):
                loss = _called(function, y, matched, stated | dict(zip(untyped, choice)), model)
        except UsageError as failure:
            failures.append(failure)
            continue
        read = set(map(name_of, matched.values()))
        shared = [name for name in map(name_of, loss.graph.inputs[1:]) if name in read]
        return y, loss, loss_models.term_for(loss, Path(name), y, shared, model, padding_mask)
    raise failures[0]


def _parameters(
    function: Function, name: str, model: ir.Model
) -> tuple[dict[str, ir.Value], dict[str, re.Match[str]], list[str]]:
    """Those that are values of the model, the new inputs that state their type, and the other new inputs."""
    values, matched, typed, untyped = values_by_name(model.graph), {}, {}, []
    with _blamed(name):
        parameters = inspect.signature(function, eval_str=True).parameters.values()
    for parameter in parameters:
        notes = getattr(parameter.annotation, "__metadata__", ())
        note = next((note for note in notes if isinstance(note, str)), None)
        if note and (stated := _TYPE.fullmatch(note)):
            typed[parameter.name] = stated
        elif note:
            catalogue = Catalogue(model)
            matched[parameter.name] = catalogue.in_main_graph("--loss", catalogue.select(note, "--loss")[-1:])[0]
        elif parameter.default is parameter.empty and parameter.kind not in (
            parameter.VAR_KEYWORD,
            parameter.VAR_POSITIONAL,
        ):
            found = [key for key in values if re.sub(r"\W+", "_", key).strip("_") == parameter.name]
            if parameter.name not in values and len(found) > 1:
                raise UsageError(
                    f"--loss: the parameter '{parameter.name}' of {name} fits {list_names(found)}. "
                    f"Choose one, as in {parameter.name}: Annotated[ad.Tensor, {found[0]!r}]."
                )
            if value := values.get(parameter.name) or (found and values[found[0]]):
                matched[parameter.name] = value
            else:
                untyped.append(parameter.name)
    return matched, typed, untyped


def _stated(match: re.Match[str], sizes: dict[str, Dim]) -> Facts:
    names = [name.strip() for name in match[2].split(",") if name.strip()]
    shape = tuple(int(name) if name.isdecimal() else sizes.setdefault(name, fresh()) for name in names)
    return Facts(ir.DataType.from_numpy(np.dtype(match[1])), shape)


def _called(
    function: Function, y: ir.Value, matched: Mapping[str, ir.Value], new: Mapping[str, Facts], model: ir.Model
) -> ir.Model:
    """It raises if the result is no valid graph, as when a float is used as an index."""
    formals = {
        value: placeholder(name_of(value), facts_of(value).without_content()) for value in (y, *matched.values())
    }
    arguments = {name: formals[value] for name, value in matched.items()}
    arguments |= {name: placeholder(name, facts) for name, facts in new.items()}
    inputs = list(dict.fromkeys([*formals.values(), *arguments.values()]))
    graph = ir.Graph(inputs, [], nodes=[], name="loss", opset_imports={"": model.opset_imports[""]})
    loss = ir.Model(graph, ir_version=model.ir_version)
    with Builder(loss, graph).working_for("loss", "traced"):
        result = function(**{name: Tensor(value) for name, value in arguments.items()})
        if not isinstance(result, Tensor) or not result.facts.is_float:
            raise TypeError("it must return one Tensor of floats")
        add_output(graph, result.value, loss)
    graph.inputs[:] = [value for value in inputs if value is inputs[0] or is_used(value)]
    for value in (*graph.inputs, *graph.outputs):
        declare(value, with_names=True)
    declare_inner_values(loss)
    make_names_unique(loss)
    onnx.shape_inference.infer_shapes(to_proto(loss), check_type=True, strict_mode=True)
    return guests.prepared_guest(loss)


@contextlib.contextmanager
def _blamed(subject: str) -> Iterator[None]:
    """A fault in a user's formula is theirs to fix, and must not be reported as a bug of ours."""
    try:
        yield
    except (Exception, SystemExit) as error:
        ours = (str(Path(__file__).parents[1]), str(Path(onnx.__file__).parent), contextlib.__file__, "<frozen")
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)
        ]
        place = f" at line {lines[0]}" if lines else ""
        cause = " ".join(str(error).split()).rstrip(".")
        raise UsageError(f"--loss: {subject} fails{place} with {type(error).__name__}: {cause}. Correct it.") from error
