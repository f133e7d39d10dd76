"""distilgpt2 as ONNX files, in float32 and with 4-bit weights. PyTorch is imported only where it is needed."""

import logging
from pathlib import Path

import numpy as np
import onnx_ir as ir

NAME = "distilbert/distilgpt2"
LAYERS = "*.c_*.weight"  # The four matrices of each block
TEXT = (
    "The ferry to Quillon leaves at nine past the hour, unless the tide is out, and then it does not leave at all. "
    "Its captain keeps bees on the upper deck, and sells their honey to whoever has forgotten to buy a ticket. "
)


def tokens(examples, length):
    from transformers import AutoTokenizer

    return np.resize(np.array(AutoTokenizer.from_pretrained(NAME)(TEXT).input_ids, np.int64), (examples, length))


def pretrained():
    """A module from tokens to logits."""
    import torch
    from transformers import AutoModelForCausalLM

    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            model = AutoModelForCausalLM.from_pretrained(NAME, attn_implementation="eager")
            self.transformer, self.lm_head = model.transformer, model.lm_head

        def forward(self, input_ids):
            return self.lm_head(self.transformer(input_ids, use_cache=False).last_hidden_state)

    return Decoder().eval()


def export(path):
    import torch

    names = {"input_names": ["input_ids"], "output_names": ["logits"]}
    example, sizes = torch.zeros(2, 8, dtype=torch.int64), {0: "batch", 1: "length"}
    torch.onnx.export(pretrained(), (example,), path, **names, dynamic_shapes=[sizes], verbose=False)


def quantize(source, path):
    """onnxruntime's quantizer takes only MatMul, so each Gemm is first spelled out."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.getLogger(MatMulNBitsQuantizer.__module__).setLevel(logging.WARNING)
    model = ir.load(source)
    for gemm in [node for node in model.graph if node.op_type == "Gemm"]:
        x, weight, bias = gemm.inputs
        product = ir.node("MatMul", [x, weight], name=gemm.name)
        total = ir.node("Add", [product.outputs[0], bias])
        ir.convenience.replace_nodes_and_values(
            model.graph, gemm, [gemm], [product, total], gemm.outputs, total.outputs
        )
    ir.external_data.load_to_model(model)
    quantizer = MatMulNBitsQuantizer(ir.to_proto(model), block_size=32, is_symmetric=True)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path), use_external_data_format=True)


def write_files(folder, examples, length):
    """float32.onnx, 4-bit.onnx and text.npz."""
    folder, text = Path(folder), tokens(int(examples), int(length))
    export(folder / "float32.onnx")
    quantize(folder / "float32.onnx", folder / "4-bit.onnx")
    np.savez(folder / "text.npz", input_ids=text, target=text)
