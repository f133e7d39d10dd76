"""Inputs that `verify` makes up, and those that it is given."""

import numpy as np
import pytest
from onnx import numpy_helper

import onnx_autodiff as ad
from tests.support.models import parse, random
from tests.verification import networks
from tests.verification.faults import assert_passes

IDS = np.array([[1, 4, 10]])


def test_symbolic_sizes_are_tried_at_two_sizes():
    first, second = ad.verify(networks.bert()).input_shapes
    assert all(a != b for a, b in zip(first["input_ids"], second["input_ids"]))


def test_sizes_that_must_be_equal_are_found():
    source = parse("g (float[a, b] x, float[c, d] z) => (float[a, b] y) { t = Transpose(z)  y = Mul(x, t) }")
    report = ad.verify(source)
    assert_passes(report)
    assert report.input_shapes[0] != report.input_shapes[1]


def test_an_image_fits_the_strides():
    text = """g (float[n, 1, h, w] x) => (float[n, 1, h, w] y) {
        small = Conv<strides = [64, 64]>(x, k)
        large = ConvTranspose<strides = [64, 64]>(small, k)
        y = Add(x, large)
    }"""
    assert_passes(ad.verify(parse(text, k=random(1, 1, 64, 64) / 64)))


@pytest.mark.parametrize("operator", ["Log", "Sqrt"])
def test_floats_stay_in_the_domain(operator):
    assert_passes(ad.verify(parse(f"g (float[n, 9] x) => (float[n, 9] y) {{ y = {operator}(x) }}")))


def test_an_input_that_cannot_be_guessed_is_asked_for():
    source = parse("g (float[35] x, int64[2] shape) => (float[a, b] y) { y = Reshape(x, shape) }")
    with pytest.raises(ad.InconclusiveError, match="'shape' with --data"):
        ad.verify(source).raise_for_failure()
    assert_passes(ad.verify(source, data={"shape": [5, 7]}))


def test_partial_data_fixes_the_sizes_of_the_rest(tmp_path):
    np.savez(tmp_path / "data.npz", input_ids=IDS.astype(np.int32))
    report = ad.verify(networks.bert(), data=tmp_path / "data.npz")
    assert_passes(report)
    assert report.input_shapes[0] == {"input_ids": [1, 3], "attention_mask": [1, 3]}


def test_an_onnx_test_data_set_is_read(tmp_path):
    for index, array in enumerate([IDS, np.array([[1, 1, 0]])]):
        (tmp_path / f"input_{index}.pb").write_bytes(numpy_helper.from_array(array).SerializeToString())
    report = ad.verify(networks.bert(), data=tmp_path)
    assert_passes(report)
    assert report.input_shapes == ({"input_ids": [1, 3], "attention_mask": [1, 3]},)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"ids": IDS}, "'ids', which is no input"),
        ({"input_ids": IDS[0]}, r"has shape \[3\]"),
        ({"input_ids": IDS + 0.5}, "not int64"),
        ({"input_ids": IDS + 1, "attention_mask": IDS}, "does not run on the inputs from --data"),
    ],
)
def test_data_that_does_not_fit_is_refused(data, message):
    with pytest.raises(ad.UsageError, match=message):
        ad.verify(networks.bert(), data=data)


def test_a_data_file_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "data.npz", input_ids=np.array([{"any": "object"}]))
    with pytest.raises(ad.FileError, match="allow_pickle"):
        ad.verify(networks.bert(), data=tmp_path / "data.npz")


@pytest.mark.parametrize("name", ["missing.npz", "text.npz", "."])
def test_a_bad_data_file_is_refused(tmp_path, name):
    (tmp_path / "text.npz").write_text("not an archive")
    with pytest.raises(ad.FileError, match=tmp_path.name):
        ad.verify(networks.bert(), data=tmp_path / name)
