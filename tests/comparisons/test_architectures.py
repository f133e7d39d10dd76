"""Models exported by both of PyTorch's exporters, then run at other sizes and compared with autograd."""

import numpy as np
import onnx
import pytest

import onnx_autodiff as ad
from tests.support.models import run

pytestmark = pytest.mark.external
torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from tests.comparisons.architectures import ARCHITECTURES  # noqa: E402

torch.backends.opt_einsum.enabled = False  # JAX installs it, and it would fix the sizes in an export.
EXPORTERS = {"torchscript": 20, "dynamo": 23}  # With the opset for each.


def export(module, inputs, exporter, path):
    example, axes = zip(*inputs.values())
    if exporter == "dynamo":
        shapes = torch.export.ShapesCollection()
        for tensor, dynamic in zip(example, axes):
            shapes[tensor] = dict.fromkeys(dynamic, torch.export.Dim.DYNAMIC)
        options = {"dynamo": True, "dynamic_shapes": shapes.dynamic_shapes(module, example), "verbose": False}
    else:
        options = {"dynamo": False, "dynamic_axes": dict(zip(inputs, axes))}
    names = {"input_names": list(inputs), "output_names": ["y"]}
    torch.onnx.export(module, example, path, opset_version=EXPORTERS[exporter], **names, **options)
    return onnx.load(path)


def gradients_by_initializer(model, module):
    """The exporters rename weights and transpose them, so they are recognised by their values."""
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    found = {}
    for parameter in (p for p in module.parameters() if p.grad is not None):
        for turn in (np.asarray, np.transpose):
            value, gradient = turn(parameter.detach().numpy()), turn(parameter.grad.numpy())
            names = [name for name, array in stored.items() if np.array_equal(array.ravel(), value.ravel())]
            if len(names) == 1:
                found[names[0]] = gradient.reshape(stored[names[0]].shape)
                break
    return found


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_gradients_match_autograd(name, exporter, tmp_path):
    torch.manual_seed(0)
    architecture = ARCHITECTURES[name]()
    module = architecture.module.eval()
    for parameter in module.parameters():  # Equal weights would be merged.
        parameter.data += 0.2 * torch.randn_like(parameter)
    model = export(module, architecture.inputs(2, 6), exporter, tmp_path / "model.onnx")

    inputs = {key: x.requires_grad_(x.is_floating_point()) for key, (x, _) in architecture.inputs(3, 8).items()}
    y = module(*inputs.values())
    seed = torch.randn_like(y)
    y.backward(seed)
    expected = gradients_by_initializer(model, module)
    assert len(expected) >= 0.75 * sum(p.grad is not None for p in module.parameters()), "most weights are found"
    expected |= {key: x.grad.numpy() for key, x in inputs.items() if x.requires_grad}

    derived = ad.grad(model, wrt=["@weights", *(key for key in inputs if key in expected)])
    onnx.checker.check_model(derived, full_check=True)
    results = run(derived, {key: x.detach().numpy() for key, x in inputs.items()}, y_grad=seed.numpy())
    np.testing.assert_allclose(results["y"], y.detach().numpy(), rtol=1e-4, atol=1e-4)
    floor = 1e-6 * max(map(np.linalg.norm, expected.values()))  # Some true gradients are zero up to rounding.
    for key, want in expected.items():
        assert results[f"{key}_grad"].shape == want.shape
        assert np.linalg.norm(results[f"{key}_grad"] - want) <= 1e-4 * np.linalg.norm(want) + floor, key
