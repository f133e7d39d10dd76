"""Tiny models of each kind, laid out as they are published, and data that they can learn."""

import csv
import json

import numpy as np
import onnx
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.support.models import parse, random

WORDS = {"fruit": ["apple", "pear", "plum"], "tool": ["saw", "drill", "axe"], "bird": ["owl", "crow", "lark"]}
FILLERS = ["the", "a", "big", "old", "is", "here"]
VOCABULARY = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "##s", *FILLERS, *(word for own in WORDS.values() for word in own)]
COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}

ENCODER = """g (int64[N, T] input_ids, int64[N, T] attention_mask) => (float[N, T, 16] last_hidden_state) {
    e = Gather(table, input_ids)  q = MatMul(e, wq)  k = Transpose<perm = [0, 2, 1]>(e)  s = MatMul(q, k)
    m = Cast<to = 1>(attention_mask)  u = Unsqueeze(m, one)  l = Sub(u, unit)  penalty = Mul(l, large)
    masked = Add(s, penalty)  p = Softmax(masked)  c = MatMul(p, e)  o = MatMul(c, wo)  r = Add(o, e)
    last_hidden_state = LayerNormalization(r, gain) }"""
CNN = """g (float[N, 3, 8, 8] pixels) => (float[N, 5] chances) {
    a = Conv<pads = [1, 1, 1, 1]>(pixels, k1)  b = Relu(a)  c = Conv(b, k2)  d = Relu(c)
    e = GlobalAveragePool(d)  f = Flatten(e)  z = Gemm(f, w, bias)  chances = Softmax(z) }"""


def encoder(**options):
    weights = {"table": random(len(VOCABULARY), 16), "wq": random(16, 16) / 16, "wo": random(16, 16, seed=1) / 4}
    constants = {"one": [1], "unit": np.float32(1), "large": np.float32(1e4)}
    return parse(ENCODER, **weights, gain=1 + random(16) / 9, **constants, **options)


def cnn(text=CNN, **options):
    return parse(text, k1=random(6, 3, 3, 3) / 5, k2=random(8, 6, 3, 3) / 7, w=random(8, 5), bias=random(5), **options)


def mlp(outputs=3, batch="N", ending="Identity", **options):
    text = f"""g (float[{batch}, 2] x) => (float[{batch}, {outputs}] y) {{
        a = Gemm(x, w1, b1)  h = Tanh(a)  p = MatMul(h, w2)  z = Add(p, b2)  y = {ending}(z) }}"""
    return parse(text, w1=random(2, 12), b1=random(12), w2=random(12, outputs) / 3, b2=random(outputs), **options)


def publish(model, folder, **config):
    (folder / "onnx").mkdir(parents=True)
    onnx.save(model, folder / "onnx" / "model.onnx")
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    if model.graph.input[0].name == "input_ids":
        tokenizer = Tokenizer(models.WordPiece({word: i for i, word in enumerate(VOCABULARY)}, unk_token="[UNK]"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
        tokenizer.enable_padding(pad_id=3, length=40)  # As some published files have it
        tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def sentences(count, seed=0):
    rng = np.random.default_rng(seed)
    for index in range(count):
        label = list(WORDS)[index % 3]
        yield " ".join([*rng.choice(FILLERS, rng.integers(1, 6)), *rng.choice(WORDS[label], 2)]), label


def points(count, seed=0):
    """Each with the third of the plane that it lies in."""
    for a, b in random(count, 2, seed=seed).astype(float).round(2):
        yield a, b, int(np.arctan2(b, a) % (2 * np.pi) * 3 / (2 * np.pi))


def write_csv(path, header, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header.split(","), *rows])
    return path


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_photos(folder, each=12):
    rng = np.random.default_rng(0)
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for index in range(each):
            pixels = (colour + rng.integers(-40, 40, (10 + index, 12, 3))).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{index}.png")
    return folder
