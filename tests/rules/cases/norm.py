from tests.rules.case import Case, positive

CASES = [
    Case("y = LayerNormalization(x, scale, bias)", x=(2, 3, 5), scale=(5,), bias=(5,)),
    Case("y = LayerNormalization<axis = 1, epsilon = 0.1>(x, scale)", x=(2, 3, 4), scale=(3, 4)),
    Case("y, mean, inverse = LayerNormalization<axis = -2>(x, scale, bias)", x=(2, 3, 4), scale=(3, 4), bias=(3, 4)),
    *(
        Case(
            "y = BatchNormalization(x, scale, bias, mean, var)", x=x, scale=(3,), bias=(3,), mean=(3,), var=positive(3)
        )
        for x in ((4, 3), (2, 3, 4, 2))
    ),
    Case("y = Dropout(x, ratio, training)", x=(2, 3), ratio=0.5, training=False),
    Case("y = Dropout<ratio = 0.5>(x)", opset=10, x=(2, 3)),
]
