"""The recipes in docs/recipes.md run, and do what the page says."""

import contextlib
import re
import shlex
import shutil

import numpy as np
import pytest
from PIL import Image

import onnx_autodiff as ad
from tests.support.command import succeeds
from tests.support.models import EXAMPLES, ROOT, run

PAGE = (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8")


def blocks(language, page=PAGE):
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The scripts' variables, and their folder."""
    names = {"folder": tmp_path_factory.mktemp("recipes")}
    with contextlib.chdir(names["folder"]):
        exec("\n".join(blocks("python")), names)
    return names


def test_saliency_and_grad_cam_point_at_the_shape(made):
    quadrants = [
        tuple(at // 16 for at in np.unravel_index(panel.argmax(), panel.shape)) for panel in made["panels"][1:]
    ]
    assert quadrants == [(0, 0), (0, 0), (1, 1), (1, 1)]


def test_the_picture_is_the_one_that_the_recipe_makes(made):
    paths = made["folder"] / "grad-cam.png", ROOT / "docs" / "images" / "grad-cam.png"
    new, shown = (np.asarray(Image.open(path), float) for path in paths)
    assert np.corrcoef(new.ravel(), shown.ravel())[0, 1] > 0.9


def test_the_adversarial_example_shows_a_cross_that_is_not_there(made):
    assert (made["before"], made["after"]) == (False, True)
    assert np.abs(made["adversarial"] - made["original"]).max() < 0.2001


def test_the_energy_model_learns_from_forces(made):
    losses = [epoch.loss for epoch in made["fitted"].epochs]
    assert losses[-1] < losses[0] / 100
    np.testing.assert_allclose(made["stiffness"], np.broadcast_to(np.diag([4, 1]), (8, 2, 2)), atol=0.5)


def test_the_commands_learn_from_forces_too(made, monkeypatch):
    monkeypatch.chdir(made["folder"])
    np.savez("forces.npz", **made["data"])
    (made["folder"] / "spring.onnx").unlink()
    for line in blocks("sh")[0].splitlines():
        succeeds(*shlex.split(line)[1:])
    succeeds("verify", "forces.onnx", "step.onnx")
    forces = run(ad.grad("spring.onnx", wrt="position", loss="sum*-1"), position=made["positions"])["position_grad"]
    assert np.mean((forces - made["data"]["target"]) ** 2) < 0.02


def test_the_commands_in_the_reference_run(tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES, tmp_path / "models")
    monkeypatch.chdir(tmp_path)
    for line in "".join(blocks("sh", (ROOT / "docs" / "derivatives.md").read_text(encoding="utf-8"))).splitlines():
        succeeds(*shlex.split(line)[1:])
    assert len(list(tmp_path.glob("*.onnx"))) == 3
