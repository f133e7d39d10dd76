"""Running `onnx-autodiff`, in this process or in one of its own."""

import contextlib
import io
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from onnx_autodiff.cli.main import run


@dataclass(frozen=True)
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        code = run(list(map(str, arguments)))
    return Outcome(code, out.getvalue(), err.getvalue())


def succeeds(*arguments):
    outcome = command(*arguments)
    assert outcome.code == 0, outcome.out + outcome.err
    return outcome


def in_process_of_its_own(*arguments, setup="", **environment):
    """`setup` is Python code that runs first."""
    program = [sys.executable, "-c", f"{setup}\nfrom onnx_autodiff.cli.main import main; main()", *map(str, arguments)]
    done = subprocess.run(program, capture_output=True, text=True, env=os.environ | environment)
    return Outcome(done.returncode, done.stdout, done.stderr)


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def assert_refuses(folder, message, *arguments, code=2, how=command):
    """One message that names the cause, no traceback, and `folder` as it was."""
    before = contents(folder)
    outcome = how(*arguments)
    assert (outcome.code, outcome.out) == (code, ""), outcome.err
    _, error = outcome.err.split("error: ", 1)  # `verify` reports its progress first.
    assert message in error, error
    assert all(line.startswith("  - ") for line in error.splitlines()[1:])
    assert contents(folder) == before
    return error
