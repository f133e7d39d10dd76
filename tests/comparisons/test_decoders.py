"""Each family of language models, as onnxruntime-genai's builder writes it, against transformers' gradients."""

import numpy as np
import pytest

import onnx_autodiff as ad
from tests.support.models import input_names, run

pytestmark = [pytest.mark.external, pytest.mark.network]
torch = pytest.importorskip("torch")
decoders = pytest.importorskip("tests.comparisons.decoders")

IDS = np.random.default_rng(0).integers(3, 160, (2, 11))
MASK = (np.arange(11) < np.array([[11], [7]])).astype(np.int64)
# By build: how far the loss and the gradient may be from those of the float32 model
BUILDS = {("fp32", "cpu"): 1e-4, ("fp16", "cuda"): 1e-2, ("int4", "cpu"): 1e-4}
# The builder takes the 4-bit experts of gpt-oss only from the published checkpoint.
CASES = [
    (family, *build) for family in decoders.FAMILIES for build in BUILDS if (family, build[0]) != ("gpt_oss", "int4")
]


@pytest.mark.parametrize(("family", "precision", "provider"), CASES)
def test_a_family(family, precision, provider, tmp_path):
    reference = decoders.random_decoder(family, tmp_path / "torch")
    source = decoders.build(tmp_path / "torch", tmp_path / "onnx", precision, provider, "accuracy_level=1")
    layer = reference.model.layers[0]
    kind, module = ("operator", layer.operator_norm) if family == "lfm2_moe" else ("input", layer.input_layernorm)
    name, norm = f"model.layers.0.{kind}_layernorm.weight", module.weight
    loss = reference(torch.tensor(IDS), torch.tensor(MASK), labels=torch.tensor(np.where(MASK, IDS, -100))).loss
    loss.backward()

    derived, *_ = ad.save(ad.grad(source, loss="logits=causal-lm", wrt=name), tmp_path / "grad.onnx")
    feeds = {"input_ids": IDS, "attention_mask": MASK, "position_ids": np.tile(np.arange(11), (2, 1)), "target": IDS}
    got = run(derived, {key: array for key, array in feeds.items() if key in input_names(derived)})
    tolerance = BUILDS[precision, provider]
    assert got["loss"] == pytest.approx(loss.item(), tolerance)
    assert np.linalg.norm(got[f"{name}_grad"] - norm.grad.numpy()) < tolerance * norm.grad.norm().item()
