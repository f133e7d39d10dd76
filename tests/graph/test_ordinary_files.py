"""Files as people really have them give the right gradient, and pass `verify`."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.support.command import contents, succeeds
from tests.support.models import assert_is_gradient_of_linear, input_names, linear, parse, random, run, write


def assert_works(path, output):
    succeeds("inspect", path)
    succeeds("grad", path, "-o", output, "--verify")
    succeeds("verify", path, output)
    assert_is_gradient_of_linear(output)


def test_spaces_and_other_alphabets(tmp_path):
    path = write(linear(), tmp_path / "mes modèles" / "模型 (1).onnx", "poids é.bin")
    assert_works(path, path.with_name("résultat 结果.onnx"))


def test_a_read_only_source_folder(tmp_path):
    path = write(linear(), tmp_path / "source" / "m.onnx", "m.data")
    before = contents(path.parent), path.parent.stat().st_mtime_ns
    for file in (*path.parent.iterdir(), path.parent):
        file.chmod(0o555)
    assert_works(path, tmp_path / "out.onnx")
    assert (contents(path.parent), path.parent.stat().st_mtime_ns) == before  # Which also holds root to it.


def test_the_hugging_face_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "abc" / "onnx"
    write(linear(), blobs / "model.onnx", "model.onnx_data")
    snapshot.mkdir(parents=True)
    for name, digest in (("model.onnx", "1f"), ("model.onnx_data", "2e")):
        (blobs / name).rename(blobs / digest)
        (snapshot / name).symlink_to(f"../../../blobs/{digest}")
    assert_works(snapshot / "model.onnx", tmp_path / "out.onnx")
    succeeds("grad", snapshot / "model.onnx")
    assert_is_gradient_of_linear(snapshot / "model.grad.onnx")
    assert sorted(file.name for file in blobs.iterdir()) == ["1f", "2e"]


def test_data_that_is_a_link_within_the_folder(tmp_path):
    path, data = write(linear(), tmp_path / "m.onnx", "m.data"), tmp_path / "m.data"
    data.symlink_to(data.rename(tmp_path / "real.data"))
    assert_works(path, tmp_path / "out.onnx")


@pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")
@pytest.mark.parametrize("suffix", [".onnxtxt", ".textproto", ".json"])
def test_text_formats(tmp_path, suffix):
    path = write(linear(), tmp_path / f"m{suffix}").rename(tmp_path / f"M{suffix.upper()}")
    assert_works(path, tmp_path / "out.onnx")
    succeeds("grad", path, "-o", tmp_path / f"out{suffix}")
    assert_is_gradient_of_linear(onnx.load(tmp_path / f"out{suffix}"))


def initializers_as_inputs(model):
    model.graph.input.extend(helper.make_tensor_value_info(t.name, 1, t.dims) for t in model.graph.initializer)


def old_ir_version(model):
    initializers_as_inputs(model)
    model.ir_version, model.opset_import[0].version = 3, 8


def sparse(model, flat=True):
    dense = numpy_helper.to_array(model.graph.initializer.pop(0))
    indices = np.flatnonzero(dense) if flat else np.argwhere(dense)
    parts = numpy_helper.from_array(dense[dense != 0], "w"), numpy_helper.from_array(indices)
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, dense.shape))


def sparse_by_coordinates(model):
    sparse(model, flat=False)


def constant_nodes(model):
    while model.graph.initializer:
        tensor = model.graph.initializer.pop()
        model.graph.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))


def typed_fields(model):
    for tensor in model.graph.initializer:
        tensor.CopyFrom(helper.make_tensor(tensor.name, 1, tensor.dims, numpy_helper.to_array(tensor).ravel()))


def unsorted(model):
    model.graph.node.append(model.graph.node.pop(0))


def false_value_info(model):
    model.graph.value_info.extend(helper.make_tensor_value_info(name, 1, [1, 32]) for name in ("p", "z", "gone"))


def value_info_of_a_false_rank(model):
    model.graph.value_info.append(helper.make_tensor_value_info("p", 1, [32]))


def false_output_shape(model):
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", 1, [1]))


def minus_one_for_a_size(model):
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = -1


def opset_imported_twice(model):
    model.opset_import.append(helper.make_opsetid("ai.onnx", 21))


@pytest.mark.parametrize(
    "change",
    [
        initializers_as_inputs,
        old_ir_version,
        sparse,
        sparse_by_coordinates,
        constant_nodes,
        typed_fields,
        unsorted,
        false_value_info,
        value_info_of_a_false_rank,
        false_output_shape,
        minus_one_for_a_size,
        opset_imported_twice,
    ],
)
def test_ways_to_write_the_same_model(tmp_path, change):
    model = linear()
    assert not any(node.name for node in model.graph.node)
    change(model)
    assert_works(write(model, tmp_path / "m.onnx"), tmp_path / "out.onnx")
    kept = input_names(model) if model.ir_version > 3 else ["x"]  # Until then, every constant had to be listed.
    assert input_names(tmp_path / "out.onnx") == [*kept, "y_grad"]
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)


def test_a_comment_in_another_encoding(tmp_path):
    model = linear()
    model.graph.node[0].doc_string = "C:/Users/Ren?/net.py"
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString().replace(b"Ren?", b"Ren\xe9"))
    assert_works(tmp_path / "m.onnx", tmp_path / "out.onnx")


def test_an_initializer_that_is_an_input_can_still_be_overridden(tmp_path):
    model = parse("g (float[2] x, float[2] w) => (float[2] y) { y = Mul(x, w) }", w=random(2))
    succeeds("grad", write(model, tmp_path / "m.onnx"), "--wrt", "x")
    results = run(tmp_path / "m.grad.onnx", x=random(2), w=np.float32([5, 7]), y_grad=np.float32([1, 1]))
    assert results["x_grad"].tolist() == [5, 7]
