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
]
