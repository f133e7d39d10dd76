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
    *(
        Case(
            "y, new_mean, new_var = BatchNormalization<training_mode = 1, momentum = 0.8>(x, scale, bias, mean, var)",
            x=x,
            scale=(3,),
            bias=(3,),
            mean=(3,),
            var=positive(3),
        )
        for x in ((5, 3), (2, 3, 4, 2))
    ),
    *(Case("y = InstanceNormalization(x, scale, bias)", x=x, scale=(3,), bias=(3,)) for x in ((2, 3, 5), (1, 3, 2, 4))),
    Case("y = GroupNormalization<num_groups = 2>(x, scale, bias)", x=(2, 6, 2, 3), scale=(6,), bias=(6,)),
    Case("y = RMSNormalization(x, scale)", opset=23, x=(2, 3, 5), scale=(5,)),
    Case("y = RMSNormalization<axis = 1, epsilon = 0.1>(x, scale)", opset=23, x=(2, 3, 4), scale=(3, 4)),
    *(Case(f"y = LpNormalization<p = {p}, axis = {axis}>(x)", x=(2, 3, 4)) for p, axis in ((1, 1), (2, -1))),
    Case("y = MeanVarianceNormalization<axes = [0, 2, 3]>(x)", x=(2, 3, 2, 2)),
    Case("y = MeanVarianceNormalization<axes = [1]>(x)", x=(2, 5)),
    Case("y = LRN<size = 3, alpha = 0.7, beta = 0.6, bias = 1.5>(x)", x=(2, 5, 2, 3)),
    Case("y = Dropout(x, ratio, training)", x=(2, 3), ratio=0.5, training=False),
    Case("y = Dropout<ratio = 0.5>(x)", opset=10, x=(2, 3)),
]
