"""A damaged model is refused or gets a right gradient, and never crashes. DAMAGE_EXAMPLES asks for a longer search."""

import contextlib
import os

import onnx
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import onnx_autodiff as ad
from tests.support.damage import damage_bytes, damage_structure
from tests.support.models import EXAMPLES, linear, parse, random, write

pytestmark = pytest.mark.filterwarnings("ignore::onnx_autodiff.AutodiffWarning")

WITH_FUNCTION = parse(
    """g (float[n, 3] x) => (float[n, 3] y) { a = local.F<k = 2.0>(x, w)  y = local.F<k = 3.0>(a, w) }
    <domain: "local", opset_import: ["" : 13]> F <k> (a, b) => (c) {
        s = Constant<value_float: float = @k>()  d = Mul(a, b)  c = Mul(d, s) }""",
    opset=13,
    w=random(3),
)

seeded = settings(
    max_examples=int(os.environ.get("DAMAGE_EXAMPLES", 150)),
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # Three edits are few enough, and shrinking them takes minutes.
    suppress_health_check=list(HealthCheck),
)
edits = st.lists(st.tuples(st.integers(0, 2**20), st.integers(0, 2**20)), min_size=1, max_size=3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("damage")


@pytest.fixture(scope="module")
def originals(folder):
    paths = [*sorted(EXAMPLES.glob("*.onnx")), write(linear(opset=9), folder / "external.onnx", "external.data")]
    return [*(path.read_bytes() for path in paths), WITH_FUNCTION.SerializeToString()]


def with_damaged_bytes(content, edits):
    for edit in edits:
        content = damage_bytes(content, *edit)
    return content


def with_damaged_structure(content, edits):
    model = onnx.load_from_string(content)
    for edit in edits:
        damage_structure(model, *edit)
    return model.SerializeToString()


@pytest.mark.parametrize(("damaged", "fewest"), [(with_damaged_bytes, 2), (with_damaged_structure, 12)])
def test_damage(folder, originals, damaged, fewest):
    path, verdicts = folder / "damaged.onnx", []

    @seeded
    @given(st.integers(0, len(originals) - 1), edits)
    def try_everything(index, edits):
        path.write_bytes(damaged(originals[index], edits))
        with contextlib.suppress(ad.AutodiffError):
            ad.inspect(path)
            derived, *_ = ad.save(ad.grad(path), folder / "derived.onnx")
            report = ad.verify(path, derived)
            assert report.status != "fail", report
            verdicts.append(report.status)

    try_everything()
    assert verdicts.count("pass") >= fewest
