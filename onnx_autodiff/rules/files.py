"""Loading a user's own rules from Python files."""

from __future__ import annotations

import dataclasses
import runpy
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.errors import AutodiffError, FileError
from onnx_autodiff.rules.registry import RULES, Grads, Rule


def load_rules(files: Iterable[str]) -> None:
    """Run each file. As after an import, its rules stay registered."""
    for file in files:
        if not Path(file).is_file():
            raise FileError(f"cannot read the rules in {file}: it is not a file. Check the path.")
        before = dict(RULES)
        try:
            runpy.run_path(file)
        except Exception as error:
            raise _fault(file, error) from error
        added = {operator: rule for operator, rule in RULES.items() if rule is not before.get(operator)}
        if not added:
            raise FileError(f"{file} registers no rule. Decorate one with @ad.gradient_rule.")
        RULES.update({operator: _blaming(file, rule) for operator, rule in added.items()})


def _blaming(file: str, rule: Rule) -> Rule:
    """A fault in a user's formula is theirs to fix, and must not be reported as a bug of ours."""

    def formula(n: Call, g: Any) -> Tensor | Grads:
        try:
            results = rule.formula(n, g)
            grads = results if isinstance(results, list | tuple) else [results]
            if results is None or not all(grad is None or isinstance(grad, Tensor) for grad in grads):
                raise TypeError(
                    f"the rule for {n.node.op_type} must return a tensor, or a tuple with one for each input"
                )
        except AutodiffError:
            raise
        except Exception as error:
            raise _fault(file, error) from error
        return results

    return dataclasses.replace(rule, formula=formula)


def _fault(file: str, error: Exception) -> FileError:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    place = f"{file}, line {lines[-1]}" if lines else file
    return FileError(f"{place}: {type(error).__name__}: {error}. Correct the file.")
