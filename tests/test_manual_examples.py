"""The examples that open the manual's pages run, and print what the pages show."""

import re
import shlex
import shutil

import pytest

from tests.support.command import succeeds
from tests.support.models import EXAMPLES, ROOT

PAGES = [
    *("ci", "conventions", "derivatives", "edits", "files", "operators", "performance", "popart", "published-files"),
    *("runtimes", "verify"),
]


def run_command(line):
    program, *arguments = shlex.split(line, comments=True)
    assert program == "onnx-autodiff"
    return succeeds(*arguments).out


@pytest.mark.parametrize("page", PAGES)
def test_the_opening_example_runs(page, tmp_path, monkeypatch, capsys):
    shutil.copytree(EXAMPLES, tmp_path / "models")
    monkeypatch.chdir(tmp_path)
    opening = (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8").partition("\n## ")[0]
    blocks, namespace = re.findall(r"```(sh|console|python)\n(.*?)```", opening, re.DOTALL), {}
    assert blocks
    for language, code in blocks:
        if language == "sh":
            for line in code.replace("\\\n", "").splitlines():
                run_command(line)
        elif language == "console":  # One command and its output, where `...` stands for any lines.
            line, _, shown = code.removeprefix("$ ").partition("\n")
            assert re.fullmatch(".*".join(map(re.escape, shown.split("...\n"))), run_command(line), re.DOTALL)
        else:  # The comment after each `print` is what it prints.
            exec(code, namespace)
            assert capsys.readouterr().out.splitlines() == re.findall(r"^print\(.*\)  # (.*)", code, re.MULTILINE)
