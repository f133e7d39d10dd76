"""Random chains of operators on cubes, where no size tells the batch from another axis: right, or refused."""

import itertools

import numpy as np
import pytest

import onnx_autodiff as ad
from tests.support.models import parse, random, run

SHAPES = [[-1, 16], [-1, 4], [4, -1], [2, -1, 4], [-1, 2, 8], [-1], [16, -1], [2, 2, -1]]


def ints(name, numbers):
    return f"{name} = Constant<value_ints = {[int(number) for number in numbers]}>()"


def step(rng, a, b, y):
    """Text that makes the cube `y` from the cubes `a` and `b`."""
    axis, shape = int(rng.integers(-3, 3)), SHAPES[rng.integers(len(SHAPES))]
    cube = [4, 4, 4]
    cube[rng.choice([0, 0, 1, 2])] = -1
    there, back = (
        f"{ints(f'{y}s', shape)}  {y}r = Reshape({a}, {y}s)",
        f"{ints(f'{y}c', cube)}  {y} = Reshape({y}q, {y}c)",
    )
    axes, letters = ints(f"{y}a", [axis]), "".join(rng.permutation(list("ijl")))
    choices = [
        f"{y} = Transpose<perm = {rng.permutation(3).tolist()}>({a})",
        f"{y} = Mul({a}, {b})",
        f"{y} = Add({a}, {rng.choice(['v', 'w', 'k'])})",
        f"{y} = MatMul({', '.join(rng.permutation([a, rng.choice([b, 'w', 'k'])]))})",
        f"{y}m = MatMul({', '.join(rng.permutation([a, 'v']))})  {y} = Add({b}, {y}m)",
        f'{y} = Einsum<equation = "{"".join(rng.permutation(list("ijk")))},kl->{letters}">({a}, w)',
        f"{y} = Softmax<axis = {axis}>({a})",
        f"{axes}  {y}m = ReduceMean<keepdims = {rng.integers(2)}>({a}, {y}a)  {y} = Sub({b}, {y}m)",
        f"{ints(f'{y}i', rng.choice([[0, 1, 2, 3], [2, 0, 1, 1]]))}  {y} = Gather<axis = {axis}>({a}, {y}i)",
        f"{there}  {y}q = Softmax<axis = {rng.integers(len(shape))}>({y}r)  {back}",
        f"{there}  {y}q = Transpose({y}r)  {back}",
        f"{ints(f'{y}s', [-1, 4])}  {y}r = Reshape({a}, {y}s)  {y}q = Gemm({y}r, w, v)  {back}",
    ]
    return choices[rng.integers(len(choices))]


def chain(seed):
    rng, names, lines = np.random.default_rng(seed), ["h"], ["p = Mul(x, v)  h = Sin(p)"]
    for index in range(3):
        lines.append(step(rng, names[-1], rng.choice(names), f"t{index}"))
        names.append(f"t{index}")
    text = f"g (float[4, 4, 4] x) => (float[4, 4, 4] y) {{ {'  '.join(lines)}  y = Sin({names[-1]}) }}"
    return parse(text, v=random(4), w=random(4, 4) / 2, k=random(4, 4, 4) / 2)


def is_independent(model):
    """Whether, along some axis of `y`, moving one example of `x` leaves the others' results as they were."""
    x = random(4, 4, 4, seed=1)
    before = run(model, x=x)["y"]
    moved = [
        np.abs(run(model, x=x + np.float32(np.arange(4) == b)[:, None, None])["y"] - before) > 1e-6 for b in range(4)
    ]
    return any(all(not np.delete(moved[b], b, axis).any() for b in range(4)) for axis in range(3))


@pytest.mark.filterwarnings("ignore::onnx_autodiff.AutodiffWarning")
def test_what_is_accepted_is_independent_and_right(seeds=range(60)):
    accepted = 0
    for seed, (transform, option) in itertools.product(seeds, [(ad.grad, "per_sample"), (ad.jacobian, "batched")]):
        model = chain(seed)
        try:
            derived = transform(model, **{option: True})
        except (ad.NotDifferentiableError, ad.UsageError):
            continue
        accepted += 1
        assert is_independent(model), seed
        assert ad.verify(model, derived, data={"x": random(4, 4, 4)}).status == "pass", seed
    assert len(seeds) / 5 < accepted < 2 * len(seeds)
