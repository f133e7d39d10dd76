from tests.rules.case import Case

SIX = "coefficients = [0.5, -1.0, 2.0, 0.3, 0.7, -0.2]"
VECTORS = "support_vectors = [1.0, 0.5, -1.0, 0.2, 0.3, -0.7], coefficients = [0.5, -1.0, 2.0], rho = [0.1]"
VECTORS += ", kernel_params = [0.4, 0.3, 2.0]"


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
    *(
        ml(f'y = SVMRegressor<{VECTORS}, n_supports = 3, kernel_type = "{kernel}">(x)', x=(4, 2))
        for kernel in ("LINEAR", "POLY", "RBF", "SIGMOID")
    ),
    ml(
        f"label, y = SVMClassifier<{VECTORS}, vectors_per_class = [1, 2], classlabels_ints = [4, 2],"
        ' kernel_type = "RBF">(x)',
        x=(4, 2),
    ),
    *(
        Case(f'y = com.microsoft.CDist<metric = "{metric}">(a, b)', a=(3, 2), b=(4, 2))
        for metric in ("euclidean", "sqeuclidean")
    ),
]
