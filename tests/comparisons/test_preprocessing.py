"""Texts and images become the same arrays as with transformers, for published models."""

from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from PIL import Image

from onnx_autodiff.data.encoder import Input
from onnx_autodiff.data.images import ImageEncoder
from onnx_autodiff.data.model_folders import ModelFolder
from onnx_autodiff.data.rows import Row
from onnx_autodiff.data.text import TextEncoder

pytestmark = [pytest.mark.external, pytest.mark.network]
transformers = pytest.importorskip("transformers")

TEXTS = ["Héllo, wörld! 你好 🙂", "a", "unbelievably " * 400, " two\n\tlines [SEP] "]
ROW = Row("here", {})


def folder_of(name):
    folder = Path(snapshot_download(name, allow_patterns=["*.json", "*.txt"]))
    return ModelFolder(folder / "model.onnx", folder, folder)


@pytest.mark.parametrize("name", ["Xenova/all-MiniLM-L6-v2", "FacebookAI/roberta-base"])
@pytest.mark.parametrize("pairs", [None, TEXTS[::-1]], ids=["single", "pairs"])
def test_texts(name, pairs):
    wanted = transformers.AutoTokenizer.from_pretrained(name)(TEXTS, pairs, padding=True, truncation=True)
    encoder = TextEncoder(folder_of(name), dict.fromkeys(wanted, Input(np.dtype(np.int64), (None, None))), None)
    got = encoder.arrays([encoder.tokens(ROW, text, pair) for text, pair in zip(TEXTS, pairs or [None] * 4)])
    assert {key: array.tolist() for key, array in got.items()} == dict(wanted)


@pytest.mark.parametrize("name", ["Xenova/all-MiniLM-L6-v2", "FacebookAI/roberta-base"])
def test_words(name):
    words = ["Unbelievably", "naïve", ",", "x-ray"]
    wanted = transformers.AutoTokenizer.from_pretrained(name, add_prefix_space=True)(words, is_split_into_words=True)
    encoder = TextEncoder(
        folder_of(name), {"input_ids": Input(np.dtype(np.int64), (None, None))}, None, takes_words=True
    )
    tokens = encoder.tokens(ROW, words)
    assert tokens.ids == wanted["input_ids"]
    assert [tokens.words.index(word) for word in range(4)] == [wanted.word_to_tokens(word).start for word in range(4)]


@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224", "facebook/dinov2-small", None])
def test_images(name, tmp_path):
    """Without a name, transformers must read the file that we write for a bare model."""
    model = folder_of(name) if name else ModelFolder(tmp_path / "model.onnx", tmp_path, tmp_path)
    encoder = ImageEncoder(model, {"x": Input(np.dtype(np.float32), (None, 3, None, None))}, None, None)
    for file, content in encoder.files().items():
        (tmp_path / file).write_bytes(content)
    processor = transformers.AutoImageProcessor.from_pretrained(name or tmp_path)
    for size in ((300, 451), (333, 100), (28, 28)):
        Image.fromarray(np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)).save(
            tmp_path / "a.png"
        )
        wanted = processor(Image.open(tmp_path / "a.png"), return_tensors="np")["pixel_values"]
        np.testing.assert_allclose(encoder.arrays([str(tmp_path / "a.png")])["x"], wanted, atol=1e-5)
