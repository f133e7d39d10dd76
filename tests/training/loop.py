"""The plain onnxruntime loop that a step model needs."""

import numpy as np
import onnx

import onnx_autodiff as ad
from tests.support.models import as_proto, parse, random, session


class Steps:
    def __init__(self, source, **options):
        self.model = ad.grad(source, **options)
        onnx.checker.check_model(as_proto(self.model), full_check=True)
        self.state = ad.initial_state(self.model, source)
        self._session = session(self.model)

    def __call__(self, learning_rate=0.01, **batch):
        """Takes a step, and returns every output."""
        feeds = {**self.state, **batch, "learning_rate": np.array(learning_rate, np.float32)}
        results = dict(zip((output.name for output in self._session.get_outputs()), self._session.run(None, feeds)))
        self.state = {name: results[f"{name}_next"] for name in self.state}
        return results


def mlp(dtype=np.float32):
    element = {np.float16: "float16", np.float32: "float", np.float64: "double"}[dtype]
    weights = {"w1": random(4, 6), "b1": random(6), "w2": random(6, 1), "b2": random(1)}
    return parse(
        f"g ({element}[N, 4] x) => ({element}[N, 1] y) {{ h = Gemm(x, w1, b1)  t = Tanh(h)  y = Gemm(t, w2, b2) }}",
        **{name: (weight / 2).astype(dtype) for name, weight in weights.items()},
    )


def batch(seed, size=8, dtype=np.float32):
    return {"x": random(size, 4, seed=seed, dtype=dtype), "target": random(size, 1, seed=seed, dtype=dtype)}
