"""Training on a provider that has memory of its own ends where training on the CPU does."""

import subprocess
import sys

import numpy as np
import onnx_ir as ir
import pytest
from safetensors.numpy import load_file

import onnx_autodiff as ad
from onnx_autodiff.backends import devices
from onnx_autodiff.backends.providers import Provider
from onnx_autodiff.backends.session import Session
from tests.runtime.problems import (
    assert_same_state,
    classifier,
    in_batches,
    labelled,
    with_modes,
)
from tests.support.command import assert_refuses, in_process_of_its_own, succeeds
from tests.support.devices import WEBGPU, use_software_driver, webgpu
from tests.support.models import parse, random

external = pytest.mark.external
whole_and_split = pytest.mark.parametrize("split", [False, True], ids=["whole", "split"])

BATCHES, HELD_OUT = in_batches(labelled(48), 8), labelled(16, seed=1)


def step_of(source, **options):
    return ad.grad(ir.from_proto(source), **{"loss": ["cross-entropy"], "optimizer": "adamw"} | options)


def assert_trained_alike(found, expected, start):
    """Each tensor has moved, and as far as it should have."""
    assert found.keys() == expected.keys()
    for name, wanted in expected.items():
        assert (found[name].dtype, found[name].shape) == (wanted.dtype, wanted.shape), name
        change = np.abs(np.float64(wanted) - start[name]).max()
        assert change or name.endswith(("seed", "accumulated", ".grad")), name
        np.testing.assert_allclose(found[name], wanted, rtol=0, atol=2e-3 * change, err_msg=name)


def fit_arguments(step, data):
    return "fit", step, "--data", data, "-o", step.with_name("out.safetensors")


@external
@whole_and_split
@pytest.mark.parametrize(
    ("source", "options"),
    [(classifier, {}), (with_modes, {"optimizer": "sgd", "momentum": 0.9, "accumulate": 2, "clip_norm": 0.5})],
    ids=["plain", "modes"],
)
def test_a_trainer_learns_as_on_the_cpu(source, options, split):
    step = step_of(source(), split=split, **options)
    cpu, device = ad.Trainer(step), ad.Trainer(step, provider=webgpu())
    start = device.state
    assert_same_state(start, cpu.state)
    for index, batch in enumerate(BATCHES):
        assert device.evaluate(HELD_OUT) == pytest.approx(cpu.evaluate(HELD_OUT), rel=1e-4)
        rate = 0.05 / (1 + index)
        assert device.step(batch, rate) == pytest.approx(cpu.step(batch, rate), rel=1e-4)
    assert_trained_alike(device.state, cpu.state, start)


@external
@whole_and_split
def test_the_state_lies_on_the_device_and_is_not_read_between_steps(split, monkeypatch):
    trainer, bind, bound = ad.Trainer(step_of(classifier(), split=split), provider=webgpu()), Session.bind, []
    trainer.step(BATCHES[0])
    tensors = [name for name, array in trainer.state.items() if array.ndim]

    def spy(session, inputs, *outputs):
        bound.append({inputs[name].device_name() for name in tensors})
        return bind(session, inputs, *outputs)

    monkeypatch.setattr(Session, "bind", spy)
    monkeypatch.setattr("onnxruntime.OrtValue.numpy", None)
    monkeypatch.setattr("onnxruntime.IOBinding.copy_outputs_to_cpu", None)
    for batch in BATCHES[1:3]:
        trainer.step(batch)
    assert len(tensors) == 12
    assert len(bound) == 2 + 2 * split
    assert "cpu" not in set.union(*bound)


@external
def test_a_copy_of_the_state_is_ones_own():
    trainer = ad.Trainer(step_of(classifier()), provider=webgpu())
    trainer.step(BATCHES[0])
    kept = trainer.state
    for array in trainer.state.values():
        array[...] = 0
    assert_same_state(trainer.state, kept)


@external
@whole_and_split
def test_a_step_with_gradients_that_are_not_finite_changes_nothing(split):
    trainer = ad.Trainer(step_of(classifier(), loss=["mse"], split=split), provider=webgpu())
    batch = {"x": random(8, 4), "target": random(8, 3)}
    trainer.step(batch)
    before = trainer.state
    for bad in (np.nan, np.inf):
        batch["target"][0, 0] = bad
        trainer.step(batch)
        assert_same_state(trainer.state, before)


@external
def test_the_command_loads_the_plugin_and_resumes(modal_step, data, tmp_path):
    use_software_driver()
    arguments = "fit", modal_step, "--data", data, "--validation", data, "--batch-size=10", "--json", "--resume"
    device = f"--provider={WEBGPU}", "--provider-option=validationMode=full"
    cpu, whole, halted = (tmp_path / f"{name}.safetensors" for name in ("cpu", "whole", "halted"))
    first = in_process_of_its_own(*arguments, *device, "-o", halted)
    assert first.code == 0, first.err
    expected = succeeds(*arguments, "--epochs=3", "-o", cpu).json["epochs"]
    for output in (whole, halted):
        epochs = succeeds(*arguments, *device, "--epochs=3", "-o", output).json["epochs"]
        for got, wanted in zip(epochs, expected, strict=True):
            assert got["metrics"] == pytest.approx(wanted["metrics"], rel=1e-4)
            assert got | {"metrics": 0} == pytest.approx(wanted | {"metrics": 0}, rel=1e-4)
    assert_same_state(load_file(halted), load_file(whole))
    assert_trained_alike(load_file(whole), load_file(cpu), ad.Trainer(modal_step).state)


@external
def test_trainers_can_be_dropped_in_any_way(step):
    """onnxruntime 1.24 crashes if a buffer on the device outlives its session."""
    program = f"""if True:
        import gc, onnx_autodiff as ad
        from tests.runtime.problems import labelled
        for is_in_a_cycle in (False, True, True):
            gc.collect()
            trainer = ad.Trainer({str(step)!r}, provider={webgpu()!r})
            trainer.step(labelled(4)), trainer.evaluate(labelled(4))
            trainer.cycle = is_in_a_cycle and trainer
    """
    subprocess.run([sys.executable, "-c", program], check=True)


@external
def test_an_option_reaches_the_provider(step):
    with pytest.raises(ad.UsageError, match=r"did not start: .*layout: sideways"):
        ad.Trainer(step, provider=webgpu(), provider_option={"preferredLayout": "sideways"})


@pytest.mark.parametrize("option", ["enableGraphCapture", "enable_cuda_graph"])
def test_graph_capture_is_refused(step, option):
    with pytest.raises(ad.UsageError, match="captures the graph"):
        ad.Trainer(step, provider=WEBGPU, provider_option={option: 1})


@external
def test_a_plugin_without_a_driver_is_refused(step, data, tmp_path):
    use_software_driver()

    def how(*arguments):
        return in_process_of_its_own(*arguments, VK_DRIVER_FILES=str(tmp_path / "absent.json"))

    assert_refuses(tmp_path, "did not start", *fit_arguments(step, data), "--provider", WEBGPU, how=how)


@pytest.mark.parametrize("options", [{}, {"freeze": ["table"]}, {"target": "webgpu"}], ids=str)
def test_tokens_are_checked_before_any_provider_sees_them(options):
    text = """g (int64[N, 2] x) => (float[N, 2, 3] y) {
        t = Transpose(x)  rows = Gather(table, t)  h = Transpose<perm = [1, 0, 2]>(rows)  y = Mul(h, w) }"""
    trainer = ad.Trainer(step_of(parse(text, table=random(5, 3), w=random(3)), loss=["mse"], **options))
    assert trainer.step({"x": [[-5, 4]], "target": random(1, 2, 3)}) > 0
    for bad in (5, -6):
        for use in (trainer.step, trainer.evaluate):
            with pytest.raises(ad.UsageError, match=f"holds {bad}, but the table that it indexes has 5 rows"):
                use({"x": [[0, bad]], "target": random(1, 2, 3)})


def test_a_provider_that_takes_no_node_is_refused(step, data, tmp_path):
    """The stock onnxruntime lists this one, which has no kernels."""
    assert_refuses(tmp_path, "takes none of", *fit_arguments(step, data), "--provider=AzureExecutionProvider")


def test_a_provider_that_replays_a_step_is_refused(monkeypatch):
    """This is what a captured graph does where onnxruntime does not notice."""
    run, first = Session.run_bound, []

    def replay(session, binding, feeds):
        first.append(np.ones(1, np.float32))
        run(session, binding, {"x": first[0]})

    monkeypatch.setattr(Session, "run_bound", replay)
    with pytest.raises(ad.UsageError, match="captures the graph"):
        devices.start(Provider())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--provider-option=device_id=1"], "has no effect on CPUExecutionProvider"),
        (["--provider=Abacus", "--provider-option=beads"], "takes KEY=VALUE, not 'beads'"),
    ],
)
def test_options_need_a_provider_and_a_value(options, message, step, data, tmp_path):
    assert_refuses(tmp_path, message, *fit_arguments(step, data), *options)


@pytest.mark.parametrize(
    ("module", "code", "message"),
    [
        ("onnxruntime_ep_abacus", "raise OSError('no beads')", "cannot load onnxruntime_ep_abacus: no beads"),
        ("onnxruntime_ep_other", "raise OSError", "has no AbacusExecutionProvider"),
        *(
            (
                module,
                "get_ep_names, get_library_path = lambda: ['AbacusExecutionProvider'], lambda: __file__",
                "cannot load the plugin for AbacusExecutionProvider",
            )
            for module in ("onnxruntime_ep_beads", "onnxruntime_abacus")
        ),
    ],
)
def test_any_installed_plugin_is_found(module, code, message, step, tmp_path, monkeypatch):
    (tmp_path / f"{module}.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ad.UsageError, match=message):
        ad.Trainer(step, provider="AbacusExecutionProvider", provider_option={"rows": 3})
    sys.modules.pop(module, None)
