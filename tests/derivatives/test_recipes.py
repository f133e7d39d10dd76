"""The recipes in docs/recipes.md run, and do what the page says."""

import contextlib
import re
import shlex
import shutil

import numpy as np
import pytest

from tests.support.command import succeeds
from tests.support.models import EXAMPLES, ROOT


def blocks(language, page):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


def executed(scripts, folder):
    """The scripts' variables."""
    (folder / "models").symlink_to(EXAMPLES)
    with contextlib.chdir(folder):
        exec("\n".join(scripts), names := {})
    return names


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return executed(blocks("python", "recipes.md")[1:], tmp_path_factory.mktemp("recipes"))


@pytest.mark.external
def test_the_frozen_network_draws_the_image_to_its_features(tmp_path):
    pytest.importorskip("torch").manual_seed(0)
    made = executed(blocks("python", "recipes.md")[:1], tmp_path)
    assert made["loss"] < (made["features"](made["torch"].rand(1, 3, 32, 32)) - made["wanted"]).square().mean() / 5


def test_the_adversarial_example_has_a_higher_loss(made):
    before, after = (made["loss"](made[name], target=made["label"]) for name in ("image", "adversarial"))
    assert after > before + 0.01


def test_newton_finds_the_spring_that_was_learned_from_forces(made):
    assert made["rest"].success
    np.testing.assert_allclose(made["rest"].x, 0, atol=0.1)
    np.testing.assert_allclose(made["stiffness"], np.diag([4, 1]), atol=0.5)


def test_poissons_equation_is_solved(made):
    points = made["data"]["position"]
    np.testing.assert_allclose(made["solution"](points)[:, 0], 1 - (points**2).sum(1), atol=0.03)


@pytest.mark.external
def test_the_scripts_on_functions_run(tmp_path):
    pytest.importorskip("torch"), pytest.importorskip("jax")
    made = executed(blocks("python", "functions.md"), tmp_path)
    assert made["best"].success and made["gradients"].keys() == made["params"].keys()
    assert made["x_grad"].shape == made["x"].shape


def test_the_commands_in_the_reference_run(tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES, tmp_path / "models")
    monkeypatch.chdir(tmp_path)
    for line in "".join(blocks("sh", "derivatives.md")).splitlines():
        succeeds(*shlex.split(line)[1:])
    assert len(list(tmp_path.glob("*.onnx"))) == 3
