"""The keywords, the flags, the manual and the stored names all follow from one declaration."""

import inspect
import json
import typing

import mypy.api
import pytest

import onnx_autodiff as ad
from onnx_autodiff.cli.main import command
from tests.option_tables import PAGES, TABLE, filled, flags_of
from tests.support.command import succeeds
from tests.support.models import ROOT, linear

ONLY_FLAGS = {"output", "verify", "json", "debug", "all"}
ONLY_KEYWORDS = {"model", "derived", "state", "progress", "callees"}
STORED = """
    free_batch input dtype
    adapter lora_dropout lora_ranks
    add_dropout blank class_weights focal_gamma head head_from head_pooling rate_scale requantize teacher temperature
    accumulate allow_zero alpha amsgrad batchnorm betas callees centered checkpoint class_axis clip_norm compact_state
    dampening dim dropout eps expose freeze ignore_index initial_accumulator_value input_shape label_smoothing
    lora lora_alpha lora_rank loss lr_decay marks_stops maximize momentum nesterov no_decay of opset optimizer
    padding_mask per_sample reduction rho rules scores stitch stop_gradient straight_through target tie untie
    weight_decay weights wrt
"""
SCRIPT = """import onnx
import onnx_autodiff as ad

m = ad.load("m.onnx")
proto: onnx.ModelProto = ad.jvp(onnx.ModelProto(), wrt="x", dim={"n": 2}, target="popart")
gradient, update = ad.grad(m, loss=["mse"], optimizer="adam", betas=(0.9, 0.99), split=True)
losses: list[float | None] = [epoch.loss for epoch in ad.fit(m, "d.npz", epochs=3).epochs]
report: ad.Report = ad.verify(m, data="d.npz", wrt=["x"])
ad.grad(m, optimiser="adam")  # wrong
ad.fit(m, "d.npz", epochs="3")  # wrong
ad.jvp(m, optimizer="adam")  # wrong
ad.verify(m, rtol="tight")  # wrong
ad.Trainer(m, thread=2)  # wrong
ad.subgraphs.differentiate(m, targets="popart")  # wrong
"""


@pytest.mark.parametrize("name", command.commands)
def test_each_flag_is_a_documented_keyword(name):
    function = getattr(ad, name)
    keywords = set(inspect.signature(function).parameters)
    assert flags_of(name).keys() - ONLY_FLAGS - ONLY_KEYWORDS == keywords - ONLY_FLAGS - ONLY_KEYWORDS
    assert [keyword for keyword in keywords if f" {keyword}: " not in function.__doc__] == []


def test_the_manual_has_every_option_as_it_is_declared():
    texts = {page.name: page.read_text(encoding="utf-8") for page in PAGES}
    assert [name for name, text in texts.items() if filled(text) != text] == [], "run python -m tests.option_tables"
    listed = {name for text in texts.values() for match in TABLE.finditer(text) for name in match[3].split()}
    assert {keyword for name in command.commands for keyword in flags_of(name)} - listed <= {"all"}


def test_the_stored_names_are_those_of_the_format():
    derived = ad.grad(linear(), loss="mse", optimizer="sgd", lora="@weights")
    ((transform,),) = (json.loads(entry.value)["transforms"] for entry in derived.metadata_props)
    assert sorted(transform["options"]) == sorted(STORED.split())
    assert transform["edits"] == [
        {"edit": "empty caches"},
        {"edit": "adapters", "weights": ["w"], "rank": 8, "alpha": 16.0, "ranks": {}, "dropout": None},
    ]
    assert list(transform) == ["name", "options", "inputs", "outputs", "step", "terms", "edits"]
    assert (
        " ".join(transform["terms"][0])
        == "class_axis target scores padding loss_model shared examples_axis lengths lesson classes"
    )
    assert " ".join(transform["step"]["examples"]) == "axes merged scalings doubt is_refuted interleaved"
    assert " ".join(transform["step"]) == (
        "source hyperparameters fills gradients statistics losses structure examples has_noise word"
    )


def test_every_type_in_a_result_is_exported():
    def own_types(hint):
        if getattr(hint, "__module__", "").startswith("onnx_autodiff"):
            yield hint
            hint = tuple[*typing.get_type_hints(hint).values(), None]
        for argument in typing.get_args(hint):
            yield from own_types(argument)

    results = [typing.get_type_hints(getattr(ad, name))["return"] for name in command.commands]
    found = {kind.__name__ for hint in (*results, ad.Progress) for kind in own_types(hint)}
    assert len(found) > 10 and found <= set(ad.__all__)


@pytest.mark.external
def test_a_type_checker_finds_just_the_wrong_keywords(tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text(SCRIPT)
    monkeypatch.chdir(ROOT)
    output, *_ = mypy.api.run(["--follow-imports=silent", str(tmp_path / "script.py")])
    flagged = {int(line.split(":")[1]) for line in output.splitlines() if ": error:" in line}
    assert flagged == {number for number, line in enumerate(SCRIPT.splitlines(), 1) if "# wrong" in line}, output


def test_the_version_is_that_of_the_changelog():
    assert f"## {succeeds('--version').out.split()[-1]}" in (ROOT / "CHANGELOG.md").read_text()
