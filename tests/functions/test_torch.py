"""`onnx_autodiff.torch.Module`, beside the same networks in PyTorch."""

import copy
import pickle
from unittest import mock

import numpy as np
import pytest

import onnx_autodiff as ad
from onnx_autodiff.functions.differentiable import Loaded
from tests.functions.models import DROPPING, NORMALIZING, TWO_RESULTS, WEIGHTS
from tests.support.models import EXAMPLES, random, run

pytestmark = pytest.mark.external
torch = pytest.importorskip("torch")
Module = pytest.importorskip("onnx_autodiff.torch").Module

X, ROWS = torch.from_numpy(random(5, 3)), torch.tensor([0, 2, 2, 4, 1])


def reference(weights, x):
    return torch.nn.functional.gelu(x[ROWS] @ weights[0]) @ weights[1]


def test_it_trains_as_pytorch_does():
    net, weights = Module(TWO_RESULTS), [torch.tensor(w, requires_grad=True) for w in WEIGHTS.values()]
    assert [name for name, _ in net.named_parameters()] == list(net.state_dict()) == list(WEIGHTS)
    optimizer = torch.optim.AdamW([*net.parameters(), *weights], 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (first, _, best), (second, *_) = net(X, ROWS), net(rows=ROWS.int(), x=2 * X)
        (first.relu_() * second).sum().backward()
        (reference(weights, X).relu() * reference(weights, 2 * X)).sum().backward()
        optimizer.step()
    assert not best.requires_grad
    torch.testing.assert_close([*net.parameters()], weights)
    exported = run(net.export(), x=X.numpy(), rows=ROWS.numpy())["y"]
    np.testing.assert_allclose(exported, reference(weights, X).detach(), atol=1e-5)
    (fresh := Module(TWO_RESULTS)).load_state_dict(net.state_dict())
    for twin in (fresh, copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        torch.testing.assert_close(twin(X, ROWS), net(X, ROWS))


def test_only_what_is_asked_for_is_computed():
    net, x, runs, call = Module(TWO_RESULTS, of="y"), X.clone().requires_grad_(), [], Loaded.__call__

    def spy(self, feeds):
        runs.append((feeds, results := call(self, feeds)))
        return results

    with mock.patch.object(Loaded, "__call__", spy):
        y = net(x, ROWS)
        (gradient,) = torch.autograd.grad(y.sum(), x)
        with torch.no_grad():
            assert not net(x, ROWS).requires_grad
        net.requires_grad_(False)(x, ROWS).sum().backward()
    assert [list(results) for _, results in (runs[1], runs[2], runs[4])] == [["x_grad"], ["y"], ["x_grad"]]
    pairs = ((runs[0][0]["x"], x), (runs[0][1]["y"], y), (runs[1][1]["x_grad"], gradient))
    assert len(runs) == 5 and all(array.ctypes.data == tensor.data_ptr() for array, tensor in pairs)


@pytest.mark.parametrize("name", ["mlp", "cnn", "loop", "branch"])
def test_gradcheck(name):
    net = Module(EXAMPLES / f"{name}.onnx").double()
    declared = ad.load(EXAMPLES / f"{name}.onnx").graph.inputs
    shapes = [[size if isinstance(size, int) else 2 + 2 * (size != "batch") for size in x.shape] for x in declared]
    inputs = [torch.tensor(random(*shape, dtype=float), requires_grad=True) for shape in shapes]
    names, weights = zip(*net.named_parameters())

    def function(*tensors):
        return torch.func.functional_call(net, dict(zip(names, tensors)), tensors[len(names) :])

    assert torch.autograd.gradcheck(function, (*weights, *inputs), fast_mode=name == "cnn")
    assert torch.autograd.gradgradcheck(function, (*weights, *inputs), fast_mode=True)


def test_dropout_follows_the_mode_and_keeps_its_mask():
    net, x = Module(DROPPING), torch.randn(200, requires_grad=True)
    y, other = net(x), net(x)
    (slope,) = torch.autograd.grad(y.sum(), x, retain_graph=True)
    (again,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    assert net.training and 50 < y.count_nonzero() < 150 and not torch.equal(y, other)
    torch.testing.assert_close([slope, again, *torch.autograd.grad(again.sum(), x)], [y] * 3)
    torch.testing.assert_close(net.eval()(x), x.exp())


def test_batch_norm_follows_the_mode():
    net, theirs = Module(NORMALIZING), torch.nn.BatchNorm1d(3)
    names = dict(zip(("scale", "bias", "mean", "variance"), ("weight", "bias", "running_mean", "running_var")))
    theirs.load_state_dict({names[name]: x for name, x in net.state_dict().items()}, strict=False)
    assert not net.training
    for is_training in (False, True, True, False):
        ys = [module.train(is_training)(X) for module in (net, theirs)]
        sum(y.sin().sum() for y in ys).backward()
        torch.testing.assert_close(*ys)
    torch.testing.assert_close(net.scale.grad, theirs.weight.grad)
    np.testing.assert_allclose(run(net.export(), x=X.numpy())["y"], ys[1].detach(), atol=1e-5)


def test_bad_calls_are_refused():
    net = Module(TWO_RESULTS)
    for message, arguments in {
        "takes 'x', 'rows'": (X,),
        "is torch.float64": (X.double(), ROWS),
        "cannot run": (X.T, ROWS),
    }.items():
        with pytest.raises(ad.UsageError, match=message):
            net(*arguments)
