"""Small models and data to train."""

import numpy as np

import onnx_autodiff as ad
from tests.support.models import parse, random


def classifier(batch="N"):
    text = f"""g (float[{batch}, 4] x) => (float[{batch}, 3] y) {{
        h = Gemm(x, w1, b1)  t = Tanh(h)  y = Gemm(t, w2, b2) }}"""
    return parse(text, w1=random(4, 6) / 2, b1=random(6), w2=random(6, 3) / 2, b2=random(3))


def with_modes(element="float", dtype=np.float32):
    """BatchNormalization, then Dropout."""
    text = f"""g ({element}[N, 4] x) => ({element}[N, 3] y) <float half = {{0.5}}, bool on = {{1}}> {{
        h = MatMul(x, w1)  n = BatchNormalization(h, scale, bias, mean, var)
        d = Dropout(n, half, on)  y = MatMul(d, w2)
    }}"""
    weights = {"w1": random(4, 6), "w2": random(6, 3) / 2, "scale": 1 + random(6) / 9, "bias": random(6, seed=1)}
    weights |= {"mean": random(6, seed=2), "var": 1 + random(6, seed=3) ** 2}
    return parse(text, **{name: weight.astype(dtype) for name, weight in weights.items()})


def wide(element="float", dtype=np.float32):
    """Its weights are large enough to go to an external file."""
    text = f"g ({element}[N, 4] x) => ({element}[N, 3] y) {{ h = MatMul(x, w1)  t = Tanh(h)  y = MatMul(t, w2) }}"
    return parse(text, w1=random(4, 200, dtype=dtype) / 2, w2=random(200, 3, dtype=dtype) / 16)


def labelled(count, seed=0):
    x = random(count, 4, seed=seed)
    return {"x": x, "target": x[:, :3].argmax(1)}


def write_step(path, source=None, **options):
    source = ad.load(ad.save(source or classifier(), path.with_name(f"{path.stem}.source.onnx"))[0])
    ad.save(ad.grad(source, **{"loss": ["cross-entropy"], "optimizer": "adam"} | options), path)
    return path


def write_data(path, arrays):
    np.savez(path, **arrays)
    return path


def in_batches(data, size):
    count = len(data["x"])
    return [{name: array[first : first + size] for name, array in data.items()} for first in range(0, count, size)]


def cross_entropy(logits, labels):
    logits, labels = np.float64(logits[labels >= 0]), labels[labels >= 0]
    return np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(labels)), labels])


def assert_same_state(found, expected, atol=0):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=0, atol=atol, equal_nan=False, err_msg=name)
