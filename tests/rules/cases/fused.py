"""onnxruntime's fused operators. `verify` checks each expansion against the kernel."""

import numpy as np

from tests.rules.case import Case


def fused(text, **values):
    return Case(text.replace(" = ", " = com.microsoft.", 1), **values)


IDS = {"ids": np.int32([[0, 3, 3], [4, 1, 2]]), "words": (5, 4), "places": (6, 4), "gamma": (4,), "beta": (4,)}
CONV = {"x": (1, 2, 4, 3), "w": (2, 2, 3, 3), "b": (2,)}

CASES = [
    fused("y = Gelu(x)", x=(2, 3)),
    fused("y = BiasGelu(x, b)", x=(2, 3), b=(3,)),
    fused("y = FastGelu(x)", x=(2, 3)),
    fused("y = FastGelu(x, b)", x=(2, 3), b=(3,)),
    fused("y = QuickGelu(x)", x=(2, 3)),
    fused("y = QuickGelu<alpha = 1.0>(x)", x=(2, 3)),
    fused("y = FusedMatMul<alpha = 0.5, transA = 1>(a, b)", a=(2, 3, 4), b=(3, 5)),
    fused("y = FusedMatMul<transA = 1, transB = 1>(a, b)", a=(3,), b=(5, 3)),
    fused("y = FusedMatMul<transBatchA = 1, transBatchB = 1, transB = 1>(a, b)", a=(3, 2, 4), b=(5, 2, 4)),
    fused('y = FusedGemm<activation = "Relu", transB = 1>(a, b, c)', a=(2, 3), b=(4, 3), c=(4,)),
    fused('y = FusedGemm<activation = "LeakyRelu", activation_alpha = 0.2, alpha = 2.0>(a, b)', a=(2, 3), b=(3, 4)),
    fused('y = FusedConv<activation = "Relu", pads = [1, 1, 1, 1]>(x, w, b, z)', **CONV, z=(1, 2, 4, 3)),
    fused('y = FusedConv<activation = "Clip", activation_params = [-1.0, 2.0]>(x, w, b)', **CONV),
    fused('y = FusedConv<activation = "HardSigmoid", activation_params = [0.1, 0.4]>(x, w, b)', **CONV),
    Case("y = SimplifiedLayerNormalization(x, scale)", x=(2, 3, 4), scale=(4,)),
    Case("y, r = SimplifiedLayerNormalization<axis = 1, epsilon = 0.1>(x, scale)", x=(2, 3, 4), scale=(3, 4)),
    fused("y = SkipLayerNormalization(x, skip, gamma)", x=(2, 3, 4), skip=(3, 4), gamma=(4,)),
    fused(
        "y, mean, r, total = SkipLayerNormalization<epsilon = 0.1>(x, skip, gamma, beta, bias)",
        x=(2, 3, 4),
        skip=(2, 3, 4),
        gamma=(4,),
        beta=(4,),
        bias=(4,),
    ),
    fused(
        'y, "", r, total = SkipSimplifiedLayerNormalization(x, skip, gamma, bias)',
        x=(2, 3, 4),
        skip=(1, 3, 4),
        gamma=(4,),
        bias=(4,),
    ),
    fused('y, lengths = EmbedLayerNormalization(ids, "", words, places, "", gamma, beta)', **IDS),
    fused(
        "y, lengths, total = EmbedLayerNormalization(ids, kinds, words, places, segments, gamma, beta, mask, at)",
        **IDS,
        kinds=np.int32([[0, 1, 1], [0, 0, 1]]),
        segments=(2, 4),
        mask=np.int32([[1, 1, 0], [1, 1, 1]]),
        at=np.int32([[5, 2, 0]]),
    ),
]
