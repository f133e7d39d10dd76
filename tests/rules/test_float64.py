"""With `--dtype float64`, every case runs in that type and loses no digit to float32, or is refused by name."""

import numpy as np

import onnx_autodiff as ad
from tests.rules.cases import CASES
from tests.rules.test_cases import forward, seeds_for, source, static_gradients
from tests.support.models import parse, random, run, session
from tests.support.sampling import sampled

STEP = 1e-5
REFUSED = ("Det", "MaxRoiPool", "MaxUnpool", "Col2Im", "uantize", "DFT", "STFT", "tf_crop_and_resize")


def widened(arrays):
    return {name: x.astype(float) if x.dtype.kind == "f" else x for name, x in arrays.items()}


@sampled("shapes", ["static", "symbolic"])
def test_each_case(shapes, subtests):
    for case in CASES:
        with subtests.test(repr(case)):
            seeds = widened(seeds_for(case))
            try:
                derived = ad.grad(source(case, shapes), wrt=list(case.wrt), of=[y[:-5] for y in seeds], dtype="float64")
            except ad.NotDifferentiableError as error:
                assert "no float64 kernel" in str(error) and any(word in case.text for word in REFUSED)
            else:
                check(case, session(derived), seeds)


def check(case, loaded, seeds):
    def results(shift):
        feeds = {name: np.asarray(x + shift * random(*x.shape, dtype=float)) for name, x in widened(case.wrt).items()}
        return dict(zip((y.name for y in loaded.get_outputs()), loaded.run(None, feeds | seeds)))

    got = results(0)
    for name, wanted in (forward(case) | static_gradients(case)).items():
        if wanted.dtype.kind == "f":
            assert got[name].dtype == float
            assert np.linalg.norm(got[name] - wanted) <= 1e-3 * (np.linalg.norm(wanted) + 1), name
    ends = [results(shift * STEP) for shift in (1, -1, 2, -2)]
    ahead, behind, far_ahead, far_behind = (sum(np.sum(end[y[:-5]] * g) for y, g in seeds.items()) for end in ends)
    slope = (8 * (ahead - behind) - (far_ahead - far_behind)) / (12 * STEP)
    claimed = sum(np.sum(got[f"{name}_grad"] * random(*x.shape, dtype=float)) for name, x in case.wrt.items())
    assert abs(slope - claimed) < 2e-9 * (abs(slope) + abs(ahead) + 1)


def test_a_transform_of_a_power_of_two_is_exact():
    x, seed = random(2, 8, 2, dtype=float), random(2, 8, 2, dtype=float, seed=1)
    model = parse("g (float[n, 8, 2] x) => (float[n, 8, 2] y) { y = DFT(x) }")
    got = run(ad.grad(model, wrt="x", dtype="float64"), x=x, y_grad=seed)["x_grad"]
    np.testing.assert_allclose(got @ [1, 1j], 8 * np.fft.ifft(seed @ [1, 1j]), atol=1e-13)
