"""Small training problems that between them use each loss, each optimizer and the usual layers."""

from dataclasses import dataclass, field

import numpy as np

import onnx_autodiff as ad
from onnx_autodiff.options.optimizers import OPTIMIZERS
from tests.support.models import EXAMPLES, as_proto, parse, random
from tests.training.loop import batch, mlp

RATE = {"learning_rate": np.array(0.01, np.float32)}


@dataclass
class Problem:
    source: object
    batch: dict
    options: dict = field(default_factory=dict)

    @property
    def settings(self):
        return {"loss": "cross-entropy", "optimizer": "sgd"} | self.options

    def step(self, target):
        """The model, and the feeds of its first step."""
        model = ad.grad(self.source, target=target, **self.settings)
        return as_proto(model), ad.initial_state(model, self.source) | self.batch | RATE


def labels(classes, *shape):
    return np.random.default_rng(shape).integers(classes, size=shape)


def language_model(tokens):
    text = f"""g (int64[n, t] ids, int64[n, t] attention_mask) => (float[n, t, {tokens}] y) {{
        e = Gather(table, ids)  m = Cast<to = 1>(attention_mask)  last = Constant<value = int64[1] {{-1}}>()
        kept = Unsqueeze(m, last)  k = Mul(e, kept)  h = LayerNormalization(k, scale)  d = Dropout(h)
        out = Transpose(table)  y = MatMul(d, out)
    }}"""
    ids = labels(5, 3, 4) * (tokens // 5)
    data = {"ids": ids, "target": ids, "attention_mask": np.int64([[1, 1, 1, 1], [1, 1, 1, 0], [1, 1, 0, 0]])}
    return Problem(parse(text, table=random(tokens, 4), scale=random(4)), data, {"loss": "causal-lm", "dropout": "on"})


def images():
    text = """g (float[n, 2, h, w] x) => (float[n, 3, a, b] y) {
        p = Pad<mode = "reflect">(x, pads)  c = Conv<strides = [2, 2]>(p, first)
        s = BatchNormalization(c, scale, bias, mean, variance)  r = Relu(s)
        m = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(r)
        u = Resize<mode = "linear">(m, , scales)  y = AveragePool<kernel_shape = [2, 2]>(u)
    }"""
    stored = {"first": random(3, 2, 3, 3), "scale": random(3), "bias": random(3, seed=1), "mean": random(3, seed=2)}
    stored |= {"variance": np.ones(3, np.float32), "pads": [0, 0, 1, 1] * 2, "scales": np.float32([1, 1, 2, 2])}
    return Problem(parse(text, 17, **stored), {"x": random(2, 2, 8, 6), "target": random(2, 3, 3, 3)}, {"loss": "mse"})


def recurrent():
    text = (
        "g (float[12, n, 3] x) => (float[n, 4] y) { all, last = LSTM<hidden_size = 4>(x, w, r)  y = Squeeze(last, a) }"
    )
    source = parse(text, w=random(1, 16, 3), r=random(1, 16, 4), a=[0])
    return Problem(source, {"x": random(12, 2, 3), "target": labels(4, 2)})


def classifier(target, **options):
    source = parse("g (float[n, 4] x) => (float[n, 3] y) { y = Gemm(x, w, b) }", w=random(4, 3), b=random(3))
    return Problem(source, {"x": random(5, 4), "target": target}, options)


_CHANCES = np.float32([[0.2, 0, 0.8]] * 5)
PROBLEMS = {
    "cnn": Problem(EXAMPLES / "cnn.onnx", {"image": random(2, 3, 8, 8), "target": labels(10, 2)}),
    "transformer": Problem(
        EXAMPLES / "transformer.onnx", {"ids": labels(9, 2, 5), "target": labels(16, 2, 5)}, {"checkpoint": "auto"}
    ),
    "small vocabulary": language_model(11),
    "large vocabulary": language_model(2500),
    "images": images(),
    "recurrent": recurrent(),
    "smoothed": classifier(np.int64([0, 2, -100, 1, 1]), label_smoothing=0.1, clip_norm=0.1),
    "accumulated": classifier(labels(3, 5), accumulate=2),
    **{loss: classifier(_CHANCES, loss=loss) for loss in ("l1", "huber", "bce", "kl", "cosine")},
    **{name: Problem(mlp(), batch(0), {"loss": "mse", "optimizer": name}) for name in OPTIMIZERS},
    "amsgrad": Problem(mlp(), batch(0), {"loss": "mse", "optimizer": "adam", "amsgrad": True}),
}
