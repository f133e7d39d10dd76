"""A bad file gets exit 2 and one message from every command, and leaves nothing behind."""

import errno
import os
import pickle
import sys
import zipfile
from functools import partial

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnx_autodiff as ad
from onnx_autodiff.graph.schemas import NEWEST_OPSET
from tests.support.command import assert_refuses, in_process_of_its_own
from tests.support.models import linear, parse, random, write

each_command = pytest.mark.parametrize("name", ["grad", "inspect", "verify"])

FUNCTION = '<domain: "local", opset_import: ["" : 21, "local" : 1]>'
HEAD = "g (float[2] x) => (float[2] y)"


def changed(change):
    model = linear()
    change(model)
    return model


def weight_with(**fields):
    return changed(lambda model: model.graph.initializer[0].MergeFrom(onnx.TensorProto(**fields)))


CONTENTS = {
    "it is empty": b"",
    "cut short": linear().SerializeToString()[:1000],
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n",
    "an HTML page": b"\n<!DOCTYPE html>\n<html><body>404</body></html>",
    "PyTorch checkpoint": pickle.dumps({"weight": 1}, protocol=2),
    "is not UTF-8": linear().SerializeToString().replace(b"Tanh", b"Ta\xffh"),
    "in a cycle": parse(HEAD + "{ a = Add(x, y)  y = Sin(a) }"),
    "'ghost' is used but never defined": parse(HEAD + "{ y = Add(x, ghost) }"),
    "'y' is used but never defined": parse(HEAD + "{ z = Sin(x) }"),
    "'inner' is used but never defined": parse(
        """g (bool c, float[2] x) => (float[2] y) { y = If(c) <
        then_branch = t () => (float[2] inner) { inner = Sin(x) },
        else_branch = e () => (float[2] r) { r = Cos(inner) }> }"""
    ),
    "malformed": parse(HEAD + "{ y = Sin(x)  y = Cos(x) }"),
    "call each other without end": parse(
        f"{HEAD} {{ y = local.F(x) }} {FUNCTION} F (a) => (b) {{ b = local.G(a) }}"
        f"{FUNCTION} G (a) => (b) {{ b = local.F(a) }}"
    ),
    "more inputs or outputs than its function": parse(
        f"{HEAD} {{ y = local.F(x, x) }} {FUNCTION} F (a) => (b) {{ b = Sin(a) }}"
    ),
    "does not fit its subgraph": parse(
        """g (int64 n, float[2] x) => (float[2] y) {
        y = Loop(n, , x) <body = b (int64 i, bool c) => (bool c, float[2] r) { r = Sin(x) }> }"""
    ),
    f"uses opset {NEWEST_OPSET + 1}": linear(opset=NEWEST_OPSET + 1),
    "uses opset 6": linear(opset=6),
    "imports no opset": changed(lambda model: model.ClearField("opset_import")),
    "has no outputs": changed(lambda model: model.graph.ClearField("output")),
    "input 'x' has no type": changed(lambda model: model.graph.input[0].ClearField("type")),
    "cannot have 2 inputs": parse(HEAD + "{ y = Sin(x, x) }"),
    "lacks its attribute axis": parse(HEAD + "{ y = Concat(x) }"),
    "unknown element type 99": parse(HEAD + "{ y = Cast<to = 99>(x) }"),
    "has mode 'mirror'": parse(HEAD + '{ y = Pad<mode = "mirror">(x, p) }', p=np.int64([0, 0])),
    "cannot compute with the strings": parse(HEAD + "{ s = Cast<to = 8>(x)  y = Sin(s) }"),
    "has an attribute twice": parse(HEAD + "{ y = Elu<alpha = 1.0, alpha = 2.0>(x) }"),
    "impossible axis": parse(HEAD + "{ y = Softmax<axis = 4294967295>(x) }"),
    "impossible strides": parse(HEAD + "{ y = MaxPool<kernel_shape = [1], strides = [0]>(x) }"),
    "but num_outputs is 1": parse(HEAD + "{ y, z = Split<num_outputs = 1>(x) }"),
    "lacks its input B": parse(f"{HEAD} {{ y = local.F(x) }} {FUNCTION} F (a, b) => (c) {{ c = Mul(a, b) }}"),
    "shape inference rejects a node": parse(
        """g (float x) => (float[?] y) {
        y = Scan(x) <num_scan_inputs = 1, body = b (float e) => (float r) { r = Sin(e) }> }"""
    ),
    "does not hold the data": weight_with(raw_data=b"1234"),
    "impossible shape": weight_with(dims=[-1]),
}


@each_command
@pytest.mark.parametrize("message", CONTENTS)
def test_content(tmp_path, name, message):
    content, path = CONTENTS[message], tmp_path / "m.onnx"
    path.write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
    assert_refuses(tmp_path, message, name, path)


@each_command
def test_other_kinds_of_file(tmp_path, name):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "m.ort"), 4
    ort.InferenceSession(linear().SerializeToString(), options)
    with zipfile.ZipFile(tmp_path / "m.pt", "w") as archive:
        archive.writestr("m/data.pkl", pickle.dumps({}))
    for file in ("m.onnxtxt", "m.json", "m.textproto"):
        (tmp_path / file).write_text("g (float[2] x => {")
        assert_refuses(tmp_path, "Correct the text", name, tmp_path / file)
    assert_refuses(tmp_path, ".ort format", name, tmp_path / "m.ort")
    assert_refuses(tmp_path, "torch.onnx.export", name, tmp_path / "m.pt")
    assert_refuses(tmp_path, "No such file", name, tmp_path / "absent.onnx")
    assert_refuses(tmp_path, "holds no ONNX file", name, tmp_path)


@each_command
def test_missing_or_short_external_data(tmp_path, name):
    path, data = write(linear(), tmp_path / "m.onnx", "m.data"), tmp_path / "m.data"
    data.write_bytes(data.read_bytes()[:-1])
    assert_refuses(tmp_path, "'m.data', which is too short", name, path)
    data.write_bytes(bytes(4096))
    (tmp_path / "twin").hardlink_to(data)
    assert_refuses(tmp_path, "a hard link", name, path)
    data.unlink()
    assert_refuses(tmp_path, "'m.data', which is missing", name, path)


def holding(place, location):
    """A model whose one external tensor is in the given place."""
    tensor = onnx.TensorProto(name="w", dims=[2], data_type=onnx.TensorProto.FLOAT, data_location="EXTERNAL")
    tensor.external_data.add(key="location", value=location)
    constant = "w = Constant<value = float[2] {1, 2}>()"
    if place == "initializer":
        model = parse(HEAD + "{ y = Mul(x, w) }")
        model.graph.initializer.append(tensor)
    elif place == "constant":
        model = parse(f"{HEAD} {{ {constant}  y = Mul(x, w) }}")
        model.graph.node[0].attribute[0].t.CopyFrom(tensor)
    else:
        model = parse(f"{HEAD} {{ y = local.F(x) }} {FUNCTION} F (a) => (b) {{ {constant}  b = Mul(a, w) }}")
        model.functions[0].node[0].attribute[0].t.CopyFrom(tensor)
    return model


@pytest.mark.parametrize("place", ["initializer", "constant", "function"])
@pytest.mark.parametrize("route", ["../outside.bin", "a/../../outside.bin", "absolute", "link", "up/outside.bin"])
def test_data_outside_the_models_folder(tmp_path, monkeypatch, place, route):
    outside, folder = tmp_path / "outside.bin", tmp_path / "model"
    outside.write_bytes(bytes(8))
    (folder / "a").mkdir(parents=True)
    (folder / "link").symlink_to(outside)
    (folder / "up").symlink_to(tmp_path)
    model = holding(place, str(outside) if route == "absolute" else route)
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    monkeypatch.chdir(folder)
    assert_refuses(tmp_path, "leads out of the model's folder", "grad", "m.onnx")


@pytest.mark.parametrize("place", ["initializer", "constant", "function"])
def test_a_proto_without_its_external_data(tmp_path, monkeypatch, place):
    (tmp_path / "w.bin").write_bytes(bytes(8))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ad.UsageError, match="without its external data"):
        ad.grad(holding(place, "w.bin"))


@pytest.mark.parametrize("output", ["m.onnx", "sub/../m.onnx", "link.onnx", "hard.onnx", "out.onnx.data", "out.onnx"])
def test_an_output_that_is_the_source(tmp_path, output):
    path = write(linear(), tmp_path / "m.onnx", "out.onnx.data")
    (tmp_path / "sub").mkdir()
    (tmp_path / "link.onnx").symlink_to(path)
    (tmp_path / "hard.onnx").hardlink_to(path)
    assert_refuses(tmp_path, "would overwrite the source", "grad", path, "-o", tmp_path / output)


def test_an_output_that_cannot_be_a_file(tmp_path):
    path = write(linear(), tmp_path / "m.onnx", "m.data")
    (tmp_path / "taken.onnx.data").mkdir()
    assert_refuses(tmp_path, "is a folder", "grad", path, "-o", tmp_path)
    assert_refuses(tmp_path, "is a folder", "grad", path, "-o", tmp_path / "taken.onnx")
    assert_refuses(tmp_path, "does not exist", "grad", path, "-o", tmp_path / "absent" / "out.onnx")
    assert_refuses(tmp_path, "cannot write", "grad", path, "-o", tmp_path / f"{'n' * 300}.onnx")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file sizes")
@pytest.mark.parametrize(
    ("data", "arguments"),
    [
        (None, "grad"),
        ("m.data", "grad"),
        (None, "grad --weights inputs"),
        (None, "verify"),
    ],
)
def test_a_full_disk_keeps_the_last_good_output(tmp_path, data, arguments):
    model = parse("g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=random(64, 64))
    path = write(model, tmp_path / "m.onnx", data)
    (tmp_path / "m.grad.onnx").write_bytes(b"the last good one")
    how = partial(in_process_of_its_own, setup="import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (8000, 8000))")
    error = assert_refuses(tmp_path, os.strerror(errno.EFBIG), *arguments.split(), path, how=how)
    assert ("-o" in error.split()[-1]) == arguments.startswith("grad")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_npz_files_are_never_unpickled(tmp_path):
    path = write(linear(), tmp_path / "m.onnx")
    np.savez(tmp_path / "objects.npz", x=np.array([Trap(tmp_path / "sprung")]))
    (tmp_path / "pickle.npz").write_bytes(pickle.dumps(Trap(tmp_path / "sprung")))
    for file in ("objects.npz", "pickle.npz"):
        assert_refuses(tmp_path, "Save plain arrays", "verify", path, "--data", tmp_path / file)


def test_an_npz_cannot_claim_more_than_it_holds(tmp_path):
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": (2**50, 16)})
    path = write(linear(), tmp_path / "m.onnx")
    assert_refuses(tmp_path, "cannot read", "verify", path, "--data", tmp_path / "x.npz")


def test_a_bug_is_not_blamed_on_a_false_declaration(monkeypatch):
    monkeypatch.setattr("onnx_autodiff.pipeline.draft.convert", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ad.grad(parse("g (float[2] x) => (float[3] y) { y = Sin(x) }"))
