"""Tiny random language models, and what onnxruntime-genai's builder makes of them."""

import functools
import json
import runpy
import sys
from unittest import mock

import numpy as np
import torch
import transformers

import onnx_autodiff as ad
from tests.support.models import input_names

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 160, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
WINDOW = {"sliding_window": 4}
FAMILIES = {
    "llama": {},
    "mistral": WINDOW | {"layer_types": ["sliding_attention"] * 2},
    "gemma2": WINDOW,
    "gemma3_text": WINDOW | {"layer_types": ["sliding_attention", "full_attention"]},
    "qwen2": {},
    "qwen3": {},
    # The builder does not read Phi's epsilon.
    "phi": {"num_attention_heads": 2, "head_dim": 32, "layer_norm_eps": 1e-6},
    "phi3": {"original_max_position_embeddings": 64},
    "lfm2_moe": {
        "layer_types": ["conv", "full_attention"],
        "num_dense_layers": 0,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
    },
    "gpt_oss": WINDOW
    | {"layer_types": ["sliding_attention", "full_attention"], "num_local_experts": 4, "num_experts_per_tok": 2},
}


def random_decoder(family, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for weight in model.parameters():
        if weight.ndim == 1:  # Fresh norms and biases are all alike, which would hide a mix-up.
            weight.data += torch.randn_like(weight) / 10
        else:  # Four bits hold these exactly, so that an int4 build has the same reference.
            weight.data = torch.randint_like(weight, -7, 8) / 64
            weight.data[..., ::32] = -8 / 64
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    return model


def build(source, folder, precision, provider="cpu", *options):
    """`source` is a folder or a name on the hub."""
    place = ["-m" if isinstance(source, str) else "-i", str(source), "-o", str(folder), "-c", f"{folder}.cache"]
    arguments = ["builder", *place, "-p", precision, "-e", provider, "--extra_options", "hf_token=false", *options]
    load = functools.partial(_as_the_builder_expects, transformers.AutoConfig.from_pretrained)
    with mock.patch.object(sys, "argv", arguments), mock.patch.object(transformers.AutoConfig, "from_pretrained", load):
        runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
    return folder / "model.onnx"


def trace(model, path):
    """With the TorchScript exporter, which Optimum uses, and without caches."""

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model, self.lm_head = model.model, model.lm_head

        def forward(self, ids):
            mask = torch.full((9, 9), -1e9).triu(1)[None, None]
            return self.lm_head(self.model(ids, attention_mask=mask, use_cache=False).last_hidden_state)

    names = {"input_names": ["input_ids"], "output_names": ["logits"]}
    torch.onnx.export(Logits().eval(), (torch.ones(2, 9, dtype=torch.long),), path, dynamo=False, **names)
    return path


def _as_the_builder_expects(load, *arguments, **options):
    """It reads Gemma 3's rotary settings under the names that they had before transformers 5."""
    loaded = load(*arguments, **options)
    if getattr(loaded, "model_type", "") == "gemma3_text" and not options.get("return_unused_kwargs"):
        loaded.rope_local_base_freq = loaded.rope_parameters["sliding_attention"]["rope_theta"]
        loaded.rope_parameters |= loaded.rope_parameters["full_attention"]
    return loaded


def feeds_for(model, ids, mask):
    """With empty caches, which are long enough for a sliding window."""
    feeds = {"input_ids": ids, "attention_mask": mask, "position_ids": np.tile(np.arange(ids.shape[1]), (len(ids), 1))}
    head_size = json.loads(model.with_name("genai_config.json").read_text())["model"]["decoder"]["head_size"]
    for x in ad.load(model).graph.inputs:
        if x.name.startswith("past"):
            length = 16 * ("sliding" in str(x.shape[2]))
            feeds[x.name] = np.zeros((len(ids), x.shape[1], length, head_size), x.dtype.numpy())
    return {name: array for name, array in feeds.items() if name in input_names(model)}
