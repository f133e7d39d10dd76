"""`vjp`: two models that together give what `grad` gives."""

import numpy as np
import onnx
import pytest

import onnx_autodiff as ad
from tests.rules.cases import CASES
from tests.rules.test_cases import seeds_for, source, static_gradients
from tests.support.command import succeeds
from tests.support.models import EXAMPLES, input_names, output_names, parse, random, run
from tests.support.sampling import sampled

STRATEGIES = ["safe-add-fwd-outputs", "add-fwd-outputs", "recompute-minimal", "recompute-all-non-inputs"]
NAMES = ["mlp", "cnn", "transformer", "loop", "branch"]


def both_passes(halves, feeds, seeds):
    results = run(halves[0], feeds)
    return results | run(halves[1], {name: (results | seeds)[name] for name in input_names(halves[1])})


@sampled("shapes", ["symbolic", "unknown"])
def test_each_case(shapes, subtests):
    for case in CASES[:: 1 if shapes == "unknown" else 3]:
        with subtests.test(repr(case)):
            seeds = seeds_for(case)
            halves = ad.vjp(source(case, shapes), wrt=list(case.wrt), of=[name[:-5] for name in seeds])
            got = both_passes(halves, case.feeds(), seeds)
            for name in (f"{name}_grad" for name in case.wrt):
                wanted = static_gradients(case)[name]
                assert np.linalg.norm(got[name] - wanted) <= 1e-4 * (np.linalg.norm(wanted) + 1)


@pytest.mark.parametrize(
    "options", [*({"stitch": name} for name in STRATEGIES), {"checkpoint": "auto", "weights": "inputs"}], ids=str
)
@pytest.mark.parametrize("name", NAMES)
def test_the_files_verify(name, options, tmp_path):
    flags = [part for key, value in options.items() for part in (f"--{key}", value)]
    files = succeeds("vjp", EXAMPLES / f"{name}.onnx", *flags, "-o", tmp_path / "m.onnx", "--json").json["files"]
    forward, backward = halves = [tmp_path / f"m.{half}.onnx" for half in ("forward", "backward")]
    assert {*map(str, halves)} <= {*files}
    for half in halves:
        onnx.checker.check_model(half, full_check=True)
    saved = [y for y in output_names(forward) if y not in output_names(EXAMPLES / f"{name}.onnx")]
    weights = {*input_names(forward)} - {*input_names(EXAMPLES / f"{name}.onnx")}
    assert {x for x in input_names(backward) if x not in weights and not x.endswith("_grad")} == {*saved}
    succeeds("verify", EXAMPLES / f"{name}.onnx", backward)


def test_recomputing_hands_over_less():
    def handed(**options):
        forward, _ = ad.vjp(EXAMPLES / "cnn.onnx", **options)
        return sum(y.nbytes for y in run(forward, image=random(2, 3, 32, 32)).values())

    assert handed(stitch="recompute-all-non-inputs") < random(2, 3, 32, 32).nbytes * 1.1 < handed() / 1.5


@pytest.mark.parametrize("stitch", STRATEGIES)
def test_a_mask_is_the_same_in_both_passes(stitch):
    text = "g (float[n] x) => (float[n] y) <float half = {0.5}, bool on = {1}> { s = Exp(x)  y = Dropout(s, half, on) }"
    got = both_passes(
        ad.vjp(parse(text), wrt="x", stitch=stitch), {"x": random(99)}, {"y_grad": np.ones(99, np.float32)}
    )
    assert 20 < np.count_nonzero(got["y"]) < 80
    np.testing.assert_allclose(got["x_grad"], got["y"], rtol=1e-6)


def test_verify_takes_only_a_pair_of_one_run():
    source = EXAMPLES / "mlp.onnx"
    (forward, _), (_, backward) = ad.vjp(source), ad.vjp(source, wrt="x")
    for given in (forward, (forward, backward)):
        with pytest.raises(ad.UsageError, match="two models of"):
            ad.verify(source, given)
