"""Adapters go to PEFT and to onnxruntime's own format, and come from PEFT, with the same logits."""

import json

import numpy as np
import onnxruntime as ort
import pytest

import onnx_autodiff as ad
from tests.support.command import assert_refuses, succeeds
from tests.support.models import random, run

pytestmark = [pytest.mark.external, pytest.mark.network]
torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
decoders = pytest.importorskip("tests.comparisons.decoders")

IDS = np.random.default_rng(0).integers(3, 160, (2, 9))


class Pair:
    """One random model, in PyTorch and as a file."""

    def __init__(self, family, precision, folder):
        self.torch = decoders.random_decoder(family, folder / "torch")
        if precision == "traced":
            self.file, self.feeds = decoders.trace(self.torch, folder / "model.onnx"), {"input_ids": IDS}
        else:
            self.file = decoders.build(folder / "torch", folder / "onnx", precision, "cpu", "accuracy_level=1")
            self.feeds = decoders.feeds_for(self.file, IDS, np.ones_like(IDS))
        self.base = run(self.file, self.feeds)["logits"]

    def assert_alike(self, got, wanted):
        assert np.linalg.norm(got - wanted) < 1e-3 * np.linalg.norm(wanted - self.base)

    def logits_with(self, state, folder):
        return run(ad.save(ad.export(self.file, state), folder / "adapted.onnx")[0], self.feeds)["logits"]


def logits_of(model):
    return model(torch.tensor(IDS)).logits.detach().numpy()


BUILDS = [("llama", "fp32"), ("llama", "traced"), *((family, "int4") for family in ("qwen3", "gemma2", "phi", "phi3"))]


@pytest.mark.parametrize(("family", "precision"), BUILDS)
def test_out_and_in(family, precision, tmp_path):
    pair = Pair(family, precision, tmp_path)
    step = ad.grad(pair.file, lora="model.layers.*", lora_rank=4, loss="logits=causal-lm", optimizer="sgd")
    state = {
        key: random(*x.shape, seed=i) / 20 if "lora_B" in key else x
        for i, (key, x) in enumerate(ad.initial_state(step).items())
    }
    ours = pair.logits_with(state, tmp_path)

    files = {file.name: file for file in ad.export(pair.file, state, format="onnx-adapter", output=tmp_path / "both")}
    session, options, adapter = ort.InferenceSession(files["model.onnx"]), ort.RunOptions(), ort.LoraAdapter()
    adapter.Load(str(files["adapter.onnx_adapter"]))
    np.testing.assert_allclose(session.run(["logits"], pair.feeds)[0], pair.base, atol=1e-5)
    options.add_active_adapter(adapter)
    pair.assert_alike(session.run(["logits"], pair.feeds, options)[0], ours)

    ad.export(pair.file, state, format="peft", output=tmp_path / "ours")
    loaded = peft.PeftModel.from_pretrained(pair.torch, tmp_path / "ours")
    pair.assert_alike(logits_of(loaded), ours)

    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, use_rslora=True)
    config.rank_pattern, config.alpha_pattern = {"v_proj": 3}, {"k_proj": 1, "layers.1.mlp.down_proj": 2}
    theirs = peft.get_peft_model(loaded.unload(), config)
    theirs.save_pretrained(tmp_path / "theirs")
    pair.assert_alike(pair.logits_with(tmp_path / "theirs", tmp_path), logits_of(theirs))


def test_twenty_steps_follow_peft(tmp_path):
    pair = Pair("llama", "traced", tmp_path)
    step = ad.grad(pair.file, lora="model.layers.*", loss="logits=causal-lm", optimizer="adamw")
    trainer = ad.Trainer(step)
    ad.export(pair.file, trainer.state, format="peft", output=tmp_path / "start")
    model = peft.PeftModel.from_pretrained(pair.torch, tmp_path / "start", is_trainable=True)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
    for _ in range(20):
        optimizer.zero_grad()
        (loss := model(torch.tensor(IDS), labels=torch.tensor(IDS)).loss).backward()
        optimizer.step()
        assert trainer.step({"input_ids": IDS, "target": IDS}) == pytest.approx(loss.item(), abs=1e-4)


def test_refusals(tmp_path):
    pair, adapter = Pair("llama", "fp32", tmp_path), tmp_path / "adapter"
    peft.get_peft_model(pair.torch, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(adapter)
    succeeds("export", pair.file, adapter, "-o", tmp_path / "out.onnx")
    assert_refuses(
        tmp_path, "never overwritten", "export", pair.file, adapter, "--format=onnx-adapter", "-o", pair.file.parent
    )
    config = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(config | {"use_dora": True}))
    assert_refuses(tmp_path, "use_dora is not supported", "export", pair.file, adapter, "-o", tmp_path / "b.onnx")

    state = ad.initial_state(ad.grad(pair.file, lora="*.o_proj", wrt="*input_layernorm*", weights="inputs"))
    with pytest.raises(ad.UsageError, match="writes only adapters"):
        ad.export(pair.file, state, format="peft", output=tmp_path / "c")
    pair.file.with_name("genai_config.json").unlink()
    with pytest.raises(ad.UsageError, match=r"does not show that of model.layers.0.attn.o_proj.*layers.1"):
        ad.export(
            pair.file, {key: x for key, x in state.items() if "norm" not in key}, format="peft", output=tmp_path / "c"
        )
    assert not (tmp_path / "c").exists()


def test_training_goes_on_from_pefts_adapter(tmp_path):
    pair, config = (
        Pair("llama", "int4", tmp_path),
        peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj", "up_proj"], init_lora_weights=False),
    )
    (theirs := peft.get_peft_model(pair.torch, config)).save_pretrained(tmp_path / "theirs")
    step = ad.grad(pair.file, adapter=tmp_path / "theirs", loss="logits=causal-lm", optimizer="sgd")
    trainer, batch = (
        ad.Trainer(step, ad.initial_state(step, pair.file)),
        {"input_ids": IDS, "attention_mask": np.ones_like(IDS), "target": IDS},
    )
    losses = [trainer.step(batch, 0.05) for _ in range(3)]
    assert losses[0] == pytest.approx(theirs(torch.tensor(IDS), labels=torch.tensor(IDS)).loss.item(), 1e-5)
    assert losses[-1] < losses[0]


def test_genai_switches_an_adapter_on(tmp_path):
    genai, pair = pytest.importorskip("onnxruntime_genai"), Pair("llama", "int4", tmp_path)
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    (theirs := peft.get_peft_model(pair.torch, config)).save_pretrained(tmp_path / "theirs")
    adapter, *_ = ad.export(pair.file, tmp_path / "theirs", format="onnx-adapter", output=tmp_path / "switchable")

    model = genai.Model(str(tmp_path / "switchable"))
    adapters, generator = genai.Adapters(model), genai.Generator(model, genai.GeneratorParams(model))
    adapters.load(str(adapter), "tuned")
    generator.set_active_adapter(adapters, "tuned")
    generator.append_tokens(IDS[0])
    got, wanted = generator.get_logits()[0, -1], logits_of(theirs)[0, -1]
    assert np.linalg.norm(got - wanted) < 1e-3 * np.linalg.norm(wanted - pair.base[0, -1])
