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
EINSUMS = {
    "bhqd, bhkd -> bhqk": {"a": (2, 2, 3, 4), "b": (2, 2, 5, 4)},
    "kj,ji": {"a": (2, 3), "b": (3, 4)},
    "i,ij,j->": {"a": (2,), "b": (2, 3), "c": (3,)},
    "ijk->j": {"a": (2, 3, 4)},
    "ii": {"a": (3, 3)},
    "...ii->...i": {"a": (2, 3, 3)},
    "iji,jk->ki": {"a": (3, 2, 3), "b": (2, 4)},
    "...ij,jk->...ik": {"a": (2, 5, 2, 3), "b": (3, 4)},
    "i...,i...->...": {"a": (3, 1, 4), "b": (3, 2, 1)},
    "ij,jk->ik": {"a": (2, 1), "b": (3, 4)},
    ",A->A": {"a": (), "b": (3,)},
}

CASES = [
    *(Case("y = MatMul(a, b)", a=a, b=b) for a, b in MATMULS),
    Case("y = Gemm(a, b)", a=(2, 3), b=(3, 4)),
    Case("y = Gemm<transB = 1>(a, b, c)", a=(2, 3), b=(4, 3), c=(4,)),
    Case("y = Gemm<transA = 1, alpha = 0.5>(a, b, c)", a=(3, 2), b=(3, 4), c=(2, 1)),
    Case("y = Gemm<transA = 1, transB = 1, beta = 2.0>(a, b, c)", a=(3, 2), b=(4, 3), c=()),
    *(
        Case(f'y = Einsum<equation = "{equation}">({", ".join(operands)})', **operands)
        for equation, operands in EINSUMS.items()
    ),
    *(Case("y = Det(x)", x=x) for x in ((3, 3), (2, 2, 4, 4), (1, 1))),
]
