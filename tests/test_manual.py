"""The examples in the README and the manual run, and their links lead somewhere."""

import re
import shlex

import pytest

from onnx_autodiff.cli.main import run as command
from tests.support.models import EXAMPLES, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/control-flow.md", "docs/python.md"])
def test_the_examples_run(page, tmp_path, monkeypatch):
    (tmp_path / "models").symlink_to(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    blocks, namespace = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL), {}
    for language, code in blocks:
        if language == "python":
            exec(code, namespace)
        # The demo downloads, and has a test of its own.
        for arguments in re.findall(r"^onnx-autodiff (?!.*build/demo)(.*)", code, re.MULTILINE):
            assert command(shlex.split(arguments, comments=True)) == 0
    assert "derived" in namespace


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []
