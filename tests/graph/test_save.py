"""What is written: complete, repeatable, and with the weights where they were."""

import tracemalloc

import numpy as np
import onnx
import pytest

import onnx_autodiff as ad
from onnx_autodiff.graph import save
from tests.support.command import contents, in_process_of_its_own, succeeds
from tests.support.models import EXAMPLES, assert_is_gradient_of_linear, linear, parse, write


def test_external_data_goes_with_the_output(tmp_path):
    path = write(linear(), tmp_path / "source" / "m.onnx", "m.data")
    before = contents(path.parent)
    files = ad.save(ad.grad(path), tmp_path / "out.onnx")
    assert contents(path.parent) == before
    assert files == [tmp_path / "out.onnx", tmp_path / "out.onnx.data"]
    path.with_name("m.data").unlink()
    onnx.checker.check_model(files[0], full_check=True)
    assert_is_gradient_of_linear(files[0])


def test_external_weights_stay_on_disk(tmp_path):
    w = np.ones((4096, 4096), np.float32)
    path = write(
        parse("g (float[n, 4096] x) => (float[n, 4096] y) { y = MatMul(x, w) }", w=w), tmp_path / "m.onnx", "w"
    )
    ad.grad(linear())  # So that imports do not count.
    tracemalloc.start()
    try:
        succeeds("grad", path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 0.6 * w.nbytes
    assert (tmp_path / "m.grad.onnx.data").read_bytes() == w.tobytes()


def test_a_model_too_large_for_one_file_gets_external_data(tmp_path, monkeypatch):
    path = write(linear(), tmp_path / "m.onnx")
    assert ad.save(ad.grad(path), tmp_path / "small.onnx") == [tmp_path / "small.onnx"]
    monkeypatch.setattr(save, "_MAX_EMBEDDED_BYTES", 2000)
    assert ad.save(ad.grad(path), tmp_path / "large.onnx") == [tmp_path / "large.onnx", tmp_path / "large.onnx.data"]
    assert_is_gradient_of_linear(tmp_path / "large.onnx")


def test_writing_again_replaces_all_files(tmp_path):
    path = write(linear(), tmp_path / "m.onnx", "m.data")
    succeeds("grad", path, "--wrt", "b", "--weights", "inputs")
    succeeds("grad", path)
    assert_is_gradient_of_linear(tmp_path / "m.grad.onnx")
    succeeds("verify", path, tmp_path / "m.grad.onnx")


def test_an_interrupt_while_writing_leaves_nothing(tmp_path, monkeypatch):
    def interrupted(path, content):
        path.write_text("half")
        raise KeyboardInterrupt

    derived, before = ad.grad(write(linear(), tmp_path / "m.onnx", "m.data")), contents(tmp_path)
    monkeypatch.setattr(type(tmp_path), "write_bytes", interrupted)
    with pytest.raises(KeyboardInterrupt):
        ad.save(derived, tmp_path / "out.onnx")
    assert contents(tmp_path) == before


def test_the_same_bytes_in_every_process(tmp_path):
    sources = [*sorted(EXAMPLES.glob("*.onnx")), write(linear(), tmp_path / "external.onnx", "external.data")]
    program = f"""
import os, pathlib, onnx_autodiff as ad
for source in map(pathlib.Path, {list(map(str, sources))}):
    for weights in ("embedded", "inputs"):
        ad.save(ad.grad(source, weights=weights), f"{{os.environ['FOLDER']}}/{{weights}}-{{source.name}}")
"""
    written = []
    for seed in ("1", "2"):
        (folder := tmp_path / seed).mkdir()
        outcome = in_process_of_its_own("--help", setup=program, PYTHONHASHSEED=seed, FOLDER=str(folder))
        assert outcome.code == 0, outcome.err
        written.append(contents(folder))
    assert len(written[0]) > 3 * len(sources)
    assert written[0] == written[1]


def test_the_sources_metadata_is_kept():
    model = linear()
    model.doc_string, model.producer_name, model.model_version = "About", "exporter", 3
    onnx.helper.set_model_props(model, {"labels": "cat,dog"})
    derived = ad.grad(model)
    assert (derived.doc_string, derived.producer_name, derived.model_version) == ("About", "exporter", 3)
    assert derived.metadata_props[0] == model.metadata_props[0]
    assert (derived.graph.input[0], derived.graph.output[0]) == (model.graph.input[0], model.graph.output[0])
