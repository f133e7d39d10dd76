from tests.rules.case import Case

SIX = "coefficients = [0.5, -1.0, 2.0, 0.3, 0.7, -0.2]"


def ml(text, **values):
    return Case(text.replace(" = ", " = ai.onnx.ml.", 1), **values)


CASES = [
    ml("y = Scaler<offset = [1.0, 2.0, 3.0], scale = [0.5, 2.0, -1.0]>(x)", x=(2, 3)),
    ml("y = Scaler<offset = [1.0], scale = [0.5]>(x)", x=(3,)),
    *(ml(f'y = Normalizer<norm = "{norm}">(x)', x=x) for norm in ("MAX", "L1", "L2") for x in ((4, 3), (3,))),
    ml("y = Imputer<imputed_value_floats = [1.0, 2.0], replaced_value_float = 0.0>(x)", x=(3, 2)),
    *(ml("y = ArrayFeatureExtractor(x, columns)", x=x, columns=[[2, 0], [2, 1]]) for x in ((2, 3), (2, 2, 3), (3,))),
    ml(f"y = LinearRegressor<{SIX}>(x)", x=(6,)),
    ml(f'y = LinearRegressor<{SIX}, intercepts = [1.0], post_transform = "LOGISTIC">(x)', x=(2, 6)),
    ml(f'y = LinearRegressor<{SIX}, intercepts = [1.0, 2.0], targets = 2, post_transform = "SOFTMAX">(x)', x=(4, 3)),
    *(
        ml(f'label, y = LinearClassifier<{SIX}, {classes}, post_transform = "{transform}">(x)', x=x)
        for transform in ("NONE", "LOGISTIC", "SOFTMAX")
        for classes, x in (
            ("intercepts = [0.1, 0.2, -0.3], classlabels_ints = [7, 8, 9]", (4, 2)),
            ("intercepts = [0.1], classlabels_ints = [4, 2]", (4, 6)),
        )
    ),
]
