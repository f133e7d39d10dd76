from tests.rules.case import Case, positive

LOSSES = ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")

CASES = [
    *(
        Case(f'y = {op}<reduction = "{reduction}">(x, labels)', x=(3, 4), labels=[0, 3, 3])
        for op in LOSSES
        for reduction in ("mean", "sum", "none")
    ),
    *(
        Case(f"y = {op}<ignore_index = -100>(x, labels, w)", x=(2, 4, 2), labels=[[0, -100], [3, 1]], w=positive(4))
        for op in LOSSES
    ),
    Case("y, log_p = SoftmaxCrossEntropyLoss<ignore_index = 1>(x, labels)", x=(3, 4), labels=[0, 1, 2]),
]
