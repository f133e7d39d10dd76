"""The command, and the one place where failures become messages and exit codes."""

from __future__ import annotations

import gc
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

import click

from onnx_autodiff.errors import AutodiffError

from .commands.derive import grad, hessian, hvp, jacobian, jvp, laplacian, vjp
from .commands.explain import explain
from .commands.export import export
from .commands.finetune import evaluate, finetune
from .commands.fit import fit
from .commands.inspect import inspect
from .commands.ops import ops
from .commands.verify import verify
from .render import print_error, print_error_json

BAD_USAGE, BUG, INTERRUPTED = 2, 70, 130

_COMMANDS = (
    *(finetune, evaluate, explain, grad, verify, inspect, fit, export),
    *(vjp, jvp, hvp, jacobian, hessian, laplacian, ops),
)
_RUNNING_MODELS = {"verify", "--verify", "fit", "finetune", "evaluate"}

_debug = click.option("--debug", is_flag=True, expose_value=False, help="Show a traceback on failure.")


@click.group(commands=list(map(_debug, _COMMANDS)))
@click.version_option(package_name="onnx-autodiff")
@_debug
def command() -> None:
    """Gradients of any ONNX model, as an ONNX model that stock onnxruntime runs."""


def main() -> NoReturn:
    # A graph is millions of small objects that stay alive, and searching them for garbage would take half the time.
    if _RUNNING_MODELS.isdisjoint(sys.argv):
        gc.disable()
    exit_code = run(sys.argv[1:])
    gc.freeze()
    sys.exit(exit_code)


def run(arguments: Sequence[str]) -> int:
    """Run the command, and return its exit code."""
    try:
        outcome = command.main(
            list(arguments), "onnx-autodiff", standalone_mode=False, help_option_names=["-h", "--help"]
        )
        return outcome if isinstance(outcome, int) else 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return BAD_USAGE
    except click.ClickException as error:
        return _fail(arguments, error, f"{error.format_message()} See --help.", BAD_USAGE)
    except click.Abort as error:
        return _fail(arguments, error, "interrupted.", INTERRUPTED)
    except AutodiffError as error:
        return _fail(arguments, error, str(error), error.exit_code)
    except MemoryError as error:
        return _fail(arguments, error, "out of memory. Use smaller inputs, or fewer values in --wrt.", BAD_USAGE)
    except Exception as error:
        message = f"this is a bug in onnx-autodiff ({type(error).__name__}: {error}). Please report it, with --debug."
        return _fail(arguments, error, message, BUG)


def _fail(arguments: Sequence[str], error: Exception, message: str, exit_code: int) -> int:
    if "--debug" in arguments:
        traceback.print_exception(error)
    print_error(message)
    if "--json" in arguments:
        print_error_json(error, message, exit_code)
    return exit_code
