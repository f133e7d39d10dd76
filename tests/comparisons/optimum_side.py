"""What runs under Optimum, which needs an earlier transformers than the other tests. See `with_optimum.py`."""

import json
import sys

import numpy as np
import torch
import transformers
from optimum.exporters.onnx import main_export, onnx_export_from_model
from optimum.onnxruntime import ORTModelForSeq2SeqLM, ORTModelForSpeechSeq2Seq


def export(name, folder):
    main_export(name, folder, do_validation=False)


def export_random(family, settings, folder, feeds, weight):
    """Returns transformers' loss on the `feeds`, and its gradient of one weight."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    kind = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    model = getattr(transformers, kind).from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 10
    loss = model(**{name: torch.tensor(rows) for name, rows in feeds.items()}).loss
    (gradient,) = torch.autograd.grad(loss, model.get_parameter(weight))
    task = "text2text-generation-with-past" if config.is_encoder_decoder else "text-generation-with-past"
    onnx_export_from_model(model, folder, task=task, do_validation=False)
    return loss.item(), gradient.tolist()


def generate(folder, prompts):
    """By the merged decoder, and by the two apart, both with their caches. A prompt may be a file of samples."""
    if is_speech := prompts[0].endswith(".npy"):
        processor, options = transformers.AutoProcessor.from_pretrained(folder), {"language": "en"}
        inputs = processor([np.load(prompt) for prompt in prompts], sampling_rate=16000, return_tensors="pt")
    else:
        processor, options = transformers.AutoTokenizer.from_pretrained(folder), {}
        inputs = processor(prompts, padding=True, return_tensors="pt")
    kind, texts = ORTModelForSpeechSeq2Seq if is_speech else ORTModelForSeq2SeqLM, []
    for is_merged in (True, False):
        model = kind.from_pretrained(folder, use_cache=True, use_merged=is_merged)
        assert (model.decoder_with_past is None) == is_merged
        tokens = model.generate(**inputs, **options, max_new_tokens=16)
        texts.append([text.strip() for text in processor.batch_decode(tokens, skip_special_tokens=True)])
    return texts


if __name__ == "__main__":
    print(json.dumps([globals()[name](*arguments) for name, *arguments in json.load(sys.stdin)]))
