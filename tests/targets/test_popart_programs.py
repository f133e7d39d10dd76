"""The engine's random programs of nested If, Loop, Scan and functions: each is taken, and right."""

import re

import numpy as np
import pytest

from tests.engine.programs import COUNTS, Program
from tests.support.models import parse, random
from tests.targets.support import assert_same_as_default


@pytest.mark.filterwarnings("ignore:no gradient reaches", "ignore:the gradient of")
@pytest.mark.parametrize("seed", [seed for seed in range(40) if "Sequence" not in Program(seed).text()][:15])
def test_random_programs(seed):
    """The counts are stored, and none is 0. Only the main graph's branches depend on an input."""
    main, *functions = Program(seed).text().replace("double", "float").split("<domain")
    main = re.sub(
        r"Less\((?:zero|one|two|three),", "Less(fed,", re.sub(r"int64 two, int64 three\)", "int64 fed)", main)
    )
    model = parse("<domain".join([main.replace("int64 zero, int64 one, ", ""), *functions]), **COUNTS | {"zero": 2})
    feeds = {"x": random(2), "w": random(2, seed=1), "fed": 1}
    for stitch in ("safe-add-fwd-outputs", "recompute-all-non-inputs"):
        assert_same_as_default(model, feeds, wrt=["x", "w"], allow_zero=True, stitch=stitch)


def bodies(graph):
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from [attribute.g, *bodies(attribute.g)]


def test_a_nested_branch_has_its_own_settings_and_masks_are_initializers():
    model = parse(
        """g (float[2, 3] x, bool outer, bool inner) => (float[3, 2] y) {
            y = If(outer) <
                then_branch = a () => (float[3, 2] p) {
                    p = If(inner) <
                        then_branch = b () => (float[3, 2] q) { t = Reshape(x, sizes)  q = Clip(t, low) },
                        else_branch = c () => (float[3, 2] r) { u = Transpose(x)  r = Where(mask, u, low) }>
                },
                else_branch = d () => (float[3, 2] s) {
                    own = Constant<value = bool[2] {0, 1}>()  v = Transpose(x)  s = Where(own, v, low)
                }>
        }""",
        sizes=np.array([3, 2]),
        low=np.float32(-0.5),
        mask=np.array([True, False]),
    )
    for outer, inner in ((True, True), (True, False), (False, False)):
        derived = assert_same_as_default(model, {"x": random(2, 3), "outer": outer, "inner": inner}, wrt=["x"])
    branches = [branch for body in bodies(derived.graph) for branch in bodies(body)]
    reshapes = [(branch, node) for branch in branches for node in branch.node if node.op_type == "Reshape"]
    assert reshapes
    for branch, reshape in reshapes:
        assert reshape.input[1] in {node.output[0] for node in branch.node if node.op_type == "Constant"}
    graphs = [derived.graph, *bodies(derived.graph)]
    constants = [node.attribute[0].t for graph in graphs for node in graph.node if node.op_type == "Constant"]
    assert not [tensor for tensor in constants if tensor.data_type == tensor.BOOL and np.prod(tensor.dims) > 1]
