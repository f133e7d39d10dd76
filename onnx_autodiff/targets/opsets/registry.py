"""The table of forms: how to say a node without what an opset added."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

from onnx_autodiff.primitives.registry import Form

_Form = TypeVar("_Form", bound=Form)

_FORMS: list[tuple[int, str, Form]] = []


def before(opset: int, *operators: str) -> Callable[[_Form], _Form]:
    """Register a form for the opsets before this one.

    It writes at the working opset, and what it writes is lowered in turn. It returns None for a node that it cannot
    improve.
    """

    def register(form: _Form) -> _Form:
        _FORMS.extend((opset, operator, form) for operator in operators)
        return form

    return register


def forms_for(opset: int) -> dict[str, list[Form]]:
    forms = defaultdict(list)
    for since, operator, form in _FORMS:
        if opset < since:
            forms[operator].append(form)
    return dict(forms)
