from tests.rules.case import Case, Uniform, positive

KINDS = ["Sum", "Mean", "SumSquare", "L1", "L2", "LogSumExp", "Max", "Min", "Prod"]

CASES = [
    *(Case(f"y = Reduce{kind}<keepdims = 0>(x, axes)", x=(2, 3, 4), axes=[0, -1]) for kind in KINDS),
    *(Case(f"y = Reduce{kind}(x, axes)", x=(2, 3, 4), axes=[1]) for kind in KINDS),
    *(Case(f"y = Reduce{kind}<keepdims = 0>(x)", x=(2, 3)) for kind in KINDS),
    Case("y = ReduceLogSum(x, axes)", x=positive(2, 3), axes=[1]),
    *(Case(f"y = Reduce{kind}<keepdims = 0>(x, axes)", x=(2, 3), axes=[]) for kind in ("Sum", "Mean")),
    *(Case(f"y = Reduce{kind}<noop_with_empty_axes = 1>(x)", x=(2, 3)) for kind in ("Sum", "Mean", "Max")),
    Case("y = ReduceMean<axes = [1], keepdims = 0>(x)", opset=11, x=(2, 3)),
    Case("y = ReduceSum<axes = [0]>(x)", opset=7, x=(2, 3)),
    *(
        Case(f"y = {op}<exclusive = {exclusive}, reverse = {reverse}>(x, axis)", opset=26, x=(3, 4), axis=axis)
        for op in ("CumSum", "CumProd")
        for exclusive, reverse, axis in ((0, 0, 1), (1, 0, -2), (1, 1, -1))
    ),
    Case("y = Range(start, limit, delta)", start=Uniform(0.1, 0.2, ()), delta=Uniform(1, 1.1, ()), limit=4.0),
]
