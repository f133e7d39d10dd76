from tests.rules.case import Case

MATMULS = [
    ((2, 3), (3, 4)),
    ((2, 5, 3), (3, 4)),
    ((2, 3), (5, 3, 4)),
    ((2, 1, 3, 4), (5, 4, 2)),
    ((3,), (3, 4)),
    ((3,), (2, 3, 4)),
    ((2, 4, 3), (3,)),
    ((3,), (3,)),
]

CASES = [
    *(Case("y = MatMul(a, b)", a=a, b=b) for a, b in MATMULS),
    Case("y = Gemm(a, b)", a=(2, 3), b=(3, 4)),
    Case("y = Gemm<transB = 1>(a, b, c)", a=(2, 3), b=(4, 3), c=(4,)),
    Case("y = Gemm<transA = 1, alpha = 0.5>(a, b, c)", a=(3, 2), b=(3, 4), c=(2, 1)),
    Case("y = Gemm<transA = 1, transB = 1, beta = 2.0>(a, b, c)", a=(3, 2), b=(4, 3), c=()),
]
