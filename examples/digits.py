"""Writes an untrained CNN and scikit-learn's handwritten digits: `python examples/digits.py FOLDER`.

With a trained model as a second argument, it prints that model's accuracy on the held-out digits instead.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from safetensors.numpy import save_file
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

CNN = """
<ir_version: 10, opset_import: ["" : 21]>
digits (float[batch, 1, 8, 8] image) => (float[batch, 10] logits) <float ratio = {0.25}, bool training = {1}> {
    [conv1] edges = Conv <pads = [1, 1, 1, 1]> (image, "conv1.weight")
    [norm1] normed1 = BatchNormalization (edges, "norm1.scale", "norm1.bias", "norm1.mean", "norm1.var")
    [relu1] active = Relu (normed1)
    [conv2] parts = Conv <pads = [1, 1, 1, 1]> (active, "conv2.weight")
    [norm2] normed2 = BatchNormalization (parts, "norm2.scale", "norm2.bias", "norm2.mean", "norm2.var")
    [relu2] features = Relu (normed2)
    [pool] pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (features)
    [flatten] flat = Flatten (pooled)
    [dropout] kept = Dropout (flat, ratio, training)
    [head] logits = Gemm <transB = 1> (kept, "head.weight", "head.bias")
}"""


def cnn() -> onnx.ModelProto:
    generator = np.random.RandomState(0)
    shapes = {"conv1.weight": (16, 1, 3, 3), "conv2.weight": (32, 16, 3, 3), "head.weight": (10, 32 * 4 * 4)}
    weights = {name: generator.uniform(-1, 1, shape) / np.sqrt(np.prod(shape[1:])) for name, shape in shapes.items()}
    weights["head.bias"] = np.zeros(10)
    for norm, channels in (("norm1", 16), ("norm2", 32)):
        weights |= {f"{norm}.{part}": np.ones(channels) for part in ("scale", "var")}
        weights |= {f"{norm}.{part}": np.zeros(channels) for part in ("bias", "mean")}
    model = onnx.parser.parse_model(CNN)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(w), name) for name, w in weights.items())
    return model


def write(folder: Path) -> None:
    digits = load_digits()
    images, labels = np.float32(digits.images[:, None] / 16), np.int64(digits.target)
    images, test_images, labels, test_labels = train_test_split(images, labels, test_size=0.25, random_state=0)
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(cnn(), folder / "digits.onnx")
    np.savez(folder / "train.npz", image=images, target=labels)
    np.savez(folder / "test.npz", image=test_images, target=test_labels)
    save_file({"image": images, "target": labels}, folder / "train.safetensors")  # For JavaScript and C++
    save_file({"image": test_images, "target": test_labels}, folder / "test.safetensors")


def accuracy(folder: Path, model: Path) -> float:
    with np.load(folder / "test.npz") as test:
        (logits,) = ort.InferenceSession(model).run(None, {"image": test["image"]})
        return float(np.mean(logits.argmax(1) == test["target"]))


if __name__ == "__main__":
    match list(map(Path, sys.argv[1:])):
        case [folder]:
            write(folder)
        case [folder, model]:
            print(f"Held-out accuracy: {accuracy(folder, model):.3f}")
        case _:
            sys.exit(__doc__)
