from tests.rules.case import Case

REDUCTIONS = ["none", "add", "mul", "max", "min"]

CASES = [
    *(
        Case(
            f'y = ScatterElements<axis = -1, reduction = "{r}">(x, i, u)', x=(3, 4), i=[[1, 1, -1], [0, 2, 0]], u=(2, 3)
        )
        for r in REDUCTIONS
    ),
    *(Case(f'y = ScatterND<reduction = "{r}">(x, i, u)', x=(4, 3), i=[[1], [-1], [1]], u=(3, 3)) for r in REDUCTIONS),
    Case("y = ScatterND(x, i, u)", x=(3, 4), i=[[[0, 1], [2, -1]]], u=(1, 2)),
    Case("y = TensorScatter(x, u)", opset=24, x=(2, 2, 4, 3), u=(2, 2, 2, 3)),
    Case('y = TensorScatter<axis = 1, mode = "circular">(x, u, at)', opset=24, x=(2, 4, 3), u=(2, 2, 3), at=[3, 1]),
]
