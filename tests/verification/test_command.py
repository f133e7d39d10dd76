"""`onnx-autodiff verify`: what it prints, writes and exits with."""

import json
import re
from xml.etree import ElementTree

import onnx
import pytest

import onnx_autodiff as ad
from onnx_autodiff.cli.main import run
from tests.support.models import ROOT, parse, random
from tests.verification.faults import scaled

NAME = "[bold]<w&\"'>\x1b[31m"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    source = parse("g (float[n, 3] x) => (float[n, 3] y) { a = Mul(x, w)  y = Tanh(a) }", w=random(3))
    source.graph.initializer[0].name = source.graph.node[0].input[1] = NAME
    onnx.save(source, tmp_path / "m.onnx")
    onnx.save(ad.grad(source), tmp_path / "right.onnx")
    onnx.save(scaled(ad.grad(source), f"{NAME}_grad", 1.5), tmp_path / "wrong.onnx")
    onnx.save(parse("g (float[35] x, int64[2] s) => (float[a, b] y) { y = Reshape(x, s) }"), tmp_path / "hard.onnx")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("arguments", "code", "headline"),
    [
        ("m.onnx", 0, "PASS"),
        ("m.onnx --wrt x", 0, "PASS"),
        ("m.onnx right.onnx --seed 3", 0, "PASS"),
        ("m.onnx wrong.onnx", 1, "FAIL"),
        ("hard.onnx", 4, "INCONCLUSIVE"),
    ],
)
def test_exit_codes(folder, capsys, arguments, code, headline):
    assert run(["verify", *arguments.split()]) == code
    output, progress = capsys.readouterr()
    assert output.startswith(f"{headline}: 1 gradient ")
    assert "checking the file" in progress
    assert "checking the file" not in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("m.onnx right.onnx --wrt x", "--wrt has no effect"),
        ("m.onnx --rtol 0", "--rtol must be"),
        ("m.onnx --seed -1", "--seed must be"),
        ("m.onnx --provider Abacus", "has no Abacus"),
        ("m.onnx --custom-ops missing.so", "cannot load missing.so"),
        ("m.onnx --junit m.onnx", "would overwrite"),
        ("m.onnx --data hard.onnx --junit hard.onnx", "would overwrite"),
        ("m.onnx missing.onnx", "cannot read missing.onnx"),
    ],
)
def test_bad_usage(folder, capsys, arguments, message):
    assert run(["verify", *arguments.split()]) == 2
    output, errors = capsys.readouterr()
    assert message in errors
    assert not output


def test_names_stay_plain_text(folder, capsys):
    run(["verify", "m.onnx", "wrong.onnx", "--junit", "report.xml"])
    spelled = NAME.replace("\x1b", "\\x1b")
    assert spelled in capsys.readouterr().out
    suite = ElementTree.parse(folder / "report.xml").find("testsuite")
    assert (suite.get("failures"), suite.get("errors")) == ("1", "0")
    assert [case.get("name") for case in suite.findall("testcase[failure]")] == [spelled]


def test_json_has_the_documented_keys(folder, capsys):
    assert run(["verify", "m.onnx", "wrong.onnx", "--json"]) == 1
    document = json.loads(capsys.readouterr().out)
    (gradient,) = document["gradients"]
    assert (document["status"], gradient["name"]) == ("fail", NAME)
    assert gradient["error"] == pytest.approx(0.5, rel=0.01)
    section = (ROOT / "docs" / "verify.md").read_text().partition("## JSON")[2].partition("\n## ")[0]
    assert set(re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE)) == {*document, *gradient}
