"""The memory of a LoRA step on long texts: SmolLM2 beside PEFT, and a random int4 model of 3 billion parameters."""

import tempfile
from pathlib import Path

import numpy as np
import onnx_ir as ir

import onnx_autodiff as ad
from tests.benchmarks import jobs
from tests.benchmarks.processes import THREADS, call_in_process, cost_of_command, print_table

# The sizes of Llama 3.2 3B
LAYERS, WIDTH, INNER, HEADS, SHARED_HEADS, VOCABULARY, TOKENS = 28, 3072, 8192, 24, 8, 128_256, 512
BLOCK, HEAD_SIZE, LIMIT = 32, WIDTH // HEADS, 6000


def write_large_model(path):
    """In the operators that genai's builder writes."""
    tape, rng = ir.tape.Tape(), np.random.default_rng(0)

    def stored(array):
        return tape.initializer(ir.tensor(array), f"weight{len(tape.initializers)}")

    def fused(name, operator, inputs, outputs=1, **attributes):
        return tape.op_multi_out(operator, inputs, attributes, num_outputs=outputs, domain="com.microsoft", name=name)

    def product(name, x, columns, rows):
        levels = stored(rng.integers(256, size=(rows, columns // BLOCK, BLOCK // 2), dtype=np.uint8))
        scales = stored(rng.choice(np.float32([-1, 1]) / 8 / columns**0.5, (rows, columns // BLOCK)).astype(np.float32))
        return fused(f"{name}/MatMul", "MatMulNBits", [x, levels, scales], K=columns, N=rows, block_size=BLOCK)[0]

    def add_and_norm(x, change):
        operands = [x, change, stored(rng.uniform(0.9, 1.1, WIDTH).astype(np.float32))]
        normal, *unused, total = fused(None, "SkipSimplifiedLayerNormalization", operands, 4)
        for value in unused:
            value.name = ""
        return normal, total

    ids, mask = (ir.val(name, ir.DataType.INT64, ["batch", "tokens"]) for name in ("input_ids", "attention_mask"))
    lengths = tape.op("ReduceSum", [mask, stored(np.array([1]))], {"keepdims": 0})
    sizes = [
        tape.op("Sub", [lengths, stored(np.array(1))]),
        tape.op("Gather", [tape.op("Shape", [mask]), stored(np.array(1))]),
    ]
    angles = np.arange(TOKENS)[:, None] * 500_000 ** -np.linspace(0, 1, HEAD_SIZE // 2)
    settings = [tape.op("Cast", [size], {"to": ir.DataType.INT32}) for size in sizes]
    settings += [stored(wave(angles).astype(np.float32)) for wave in (np.cos, np.sin)]
    x = change = tape.op("Gather", [stored(rng.standard_normal((VOCABULARY, WIDTH), np.float32)), ids])
    for layer in (f"/model/layers.{index}" for index in range(LAYERS)):
        normal, x = add_and_norm(x, change)
        joined = product(f"{layer}/attn/qkv_proj", normal, WIDTH, (HEADS + 2 * SHARED_HEADS) * HEAD_SIZE)
        heads = {"num_heads": HEADS, "kv_num_heads": SHARED_HEADS, "do_rotary": 1}
        mixed, *_ = fused(
            f"{layer}/attn/Attention", "GroupQueryAttention", [joined, *[None] * 4, *settings], 3, **heads
        )
        normal, x = add_and_norm(x, product(f"{layer}/attn/o_proj", mixed, WIDTH, WIDTH))
        gate, up = (product(f"{layer}/mlp/{name}_proj", normal, WIDTH, INNER) for name in ("gate", "up"))
        gated = tape.op("Mul", [tape.op("Mul", [gate, tape.op("Sigmoid", [gate])]), up])
        change = product(f"{layer}/mlp/down_proj", gated, INNER, WIDTH)
    logits = product("/lm_head", add_and_norm(x, change)[0], WIDTH, VOCABULARY)
    logits.name, logits.type, logits.shape = (
        "logits",
        ir.TensorType(ir.DataType.FLOAT),
        ir.Shape(["batch", "tokens", VOCABULARY]),
    )
    opsets = {"": 21, "com.microsoft": 1}
    graph = ir.Graph(
        [ids, mask], [logits], nodes=tape.nodes, initializers=tape.initializers, opset_imports=opsets, name="decoder"
    )
    ad.save(ir.Model(graph, ir_version=10), path)
    text = rng.integers(VOCABULARY, size=(1, TOKENS))
    np.savez(Path(path).with_name("text.npz"), input_ids=text, attention_mask=np.ones_like(text), target=text)


def large_step(folder):
    """All positions have labels, and all matrices of the layers have adapters."""
    call_in_process(write_large_model, folder / "model.onnx")
    options = "--lora", "*_proj", "--loss", "causal-lm", "--optimizer", "adamw"
    deriving = cost_of_command("grad", folder / "model.onnx", *options, "-o", folder / "step.onnx")
    settings = (
        "--data",
        folder / "text.npz",
        "--batch-size",
        1,
        "--threads",
        THREADS,
        "-o",
        folder / "trained.safetensors",
    )
    return deriving, cost_of_command("fit", folder / "step.onnx", *settings)


def main():
    with tempfile.TemporaryDirectory() as folder:
        costs = large_step(Path(folder))
    rows = [
        (name, f"{cost.seconds:.0f}", f"{cost.megabytes:,.0f}", f"{LIMIT:,}", "yes" if cost.megabytes < LIMIT else "NO")
        for name, cost in zip(("grad", "fit, one step"), costs)
    ]
    print_table(("3 billion parameters in int4, 1x512 tokens", "Seconds", "Peak MB", "Limit", "Met"), rows)
    jobs.main("float32", "int4")
