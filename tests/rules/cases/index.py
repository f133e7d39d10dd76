import numpy as np

from tests.rules.case import Case

CASES = [
    Case("y = Gather(x, i)", x=(5, 3), i=[[1, 1], [-1, 4]]),
    Case("y = Gather<axis = 1>(x, i)", x=(2, 4, 3), i=np.int32([[1, 1, 0], [-1, 3, 1]])),
    Case("y = Gather<axis = -1>(x, i)", x=(2, 4), i=[0, 0, 3]),
    *(Case(f"y = Gather<axis = {axis}>(x, i)", x=(2, 4, 3), i=i) for axis, i in ((0, 1), (1, -1), (-2, 0), (-1, 2))),
    Case("y = GatherElements<axis = 1>(x, i)", x=(3, 4), i=[[0, 0, -1], [2, 1, 2]]),
    Case("y = GatherND(x, i)", x=(3, 4, 2), i=[[0, 1], [0, 1], [-1, 3]]),
    Case("y = GatherND<batch_dims = 1>(x, i)", x=(2, 3, 2), i=[[[1], [1]], [[0], [2]]]),
    Case("y, where = TopK(x, k)", x=(3, 5), k=[2]),
    Case("y, where = TopK<axis = 0, largest = 0>(x, k)", x=(4, 2), k=[3]),
    Case("y, where = TopK<k = 2>(x)", opset=9, x=(2, 4)),
    Case("y = Compress<axis = -1>(x, keep)", x=(2, 4), keep=[True, False, True]),
    Case("y = Compress(x, keep)", x=(2, 3), keep=[False, True, False, True]),
    Case("y = Unique(x)", x=(2, 3)),
    Case("y, first, inverse, counts = Unique<axis = 1, sorted = 0>(x)", x=(2, 3)),
    Case("y = OneHot<axis = 1>(i, depth, values)", values=(2,), i=[[0, -1], [5, 1]], depth=3),
]
