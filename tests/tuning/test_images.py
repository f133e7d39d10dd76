"""Images become what a viewer shows, however they were saved."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import onnx_autodiff as ad
from onnx_autodiff.data.encoder import Input
from onnx_autodiff.data.images import ImageEncoder
from onnx_autodiff.data.model_folders import ModelFolder
from tests.support.command import assert_refuses
from tests.tuning.models import write_csv

PIXELS = np.random.default_rng(0).integers(4, size=(4, 6, 3)).astype(np.uint8) * 85
GREY = PIXELS[..., :1].repeat(3, 2)


def prepared(path, shape=(None, 4, 6, 3), normalize="none"):
    model = ModelFolder(path, path.parent, path)
    return ImageEncoder(model, {"x": Input(np.dtype("f"), shape)}, normalize, None).arrays([str(path)])["x"][0]


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return Image.fromarray(np.rot90(PIXELS)), {"exif": exif}


SAVED = {
    "rotated": (*rotated(), PIXELS),
    "grey": (Image.fromarray(GREY[..., 0]), {}, GREY),
    "16 bits": (Image.fromarray(GREY[..., 0].astype(np.uint16) * 257), {}, GREY),
    "palette": (Image.fromarray(PIXELS).quantize(64), {}, PIXELS),
    "alpha": (
        Image.fromarray(np.dstack([PIXELS, (GREY[..., 0] > 0) * np.uint8(255)])),
        {},
        np.where(GREY, PIXELS, 255),
    ),
    "a transparent colour": (Image.fromarray(GREY[..., 0]), {"transparency": 0}, np.where(GREY, GREY, 255)),
}


@pytest.mark.parametrize("name", SAVED)
def test_the_pixels(name, tmp_path):
    image, options, wanted = SAVED[name]
    image.save(tmp_path / "a.png", **options)
    np.testing.assert_array_equal(prepared(tmp_path / "a.png"), wanted)


def test_one_channel_first_with_its_own_statistics(tmp_path):
    Image.fromarray(GREY).save(tmp_path / "a.png")
    got = prepared(tmp_path / "a.png", (1, 1, 4, 6), "0.25/0.5")
    np.testing.assert_allclose(got[0], (GREY[..., 0] / 255 - 0.25) / 0.5, atol=1e-6)


def test_clutter_and_a_list_of_paths_change_nothing(resnet, photos, tmp_path):
    ad.finetune(resnet, photos, output="out", epochs=1, normalize="unit")
    clean = ad.evaluate("out", photos)
    (photos / "red/0.png").rename(photos / "red/0.PNG")
    rows = [
        (str(file.relative_to(tmp_path)).replace("/", "\\"), file.parent.name) for file in sorted(photos.glob("*/*"))
    ]
    shutil.copytree(photos / "red", photos / "__MACOSX/red")
    for name in (".DS_Store", "red/.DS_Store", "red/._1.png", "red/Thumbs.db", "README.txt"):
        (photos / name).write_text("clutter")
    assert (
        ad.evaluate("out", photos) == clean == ad.evaluate("out", write_csv(tmp_path / "list.csv", "image,label", rows))
    )


def test_faults_are_named(resnet, photos, tmp_path):
    command = ["finetune", resnet, "--data"]
    assert_refuses(tmp_path, "which holds the data", *command, photos, "-o", photos / "out")
    shutil.copytree(photos, tmp_path / "parts/train")
    assert_refuses(tmp_path, "holds the parts 'train', not classes", *command, "parts")
    assert_refuses(tmp_path, "has no class", *command, photos / "red")
    (broken := photos / "red/3.png").write_bytes(broken.read_bytes()[:90])
    assert_refuses(tmp_path, f"cannot read {broken}", *command, photos)
    (resnet / "preprocessor_config.json").write_text(json.dumps({"size": 8, "do_pad": True}))
    assert_refuses(tmp_path, "do_pad", *command, photos)
