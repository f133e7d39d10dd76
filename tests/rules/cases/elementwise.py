import numpy as np

from tests.rules.case import Case, Uniform, inside_unit, positive

ANYWHERE = ["Identity", "Neg", "Abs", "Exp", "Erf", "Sin", "Cos", "Atan", "Sinh", "Cosh", "Asinh"]
BROADCASTS = [((2, 3), (2, 3)), ((2, 1, 3), (4, 1)), ((), (2, 3)), ((3,), (2, 4, 3)), ((2, 3, 4, 5), (1, 3, 1, 1))]

CASES = [
    *(Case(f"y = {op}(x)", x=(2, 3)) for op in ANYWHERE),
    *(Case(f"y = {op}(x)", x=positive(2, 3)) for op in ("Sqrt", "Log", "Reciprocal")),
    *(Case(f"y = {op}(x)", x=inside_unit(2, 3)) for op in ("Tan", "Asin", "Acos", "Atanh")),
    Case("y = Acosh(x)", x=Uniform(1.5, 3, (4,))),
    *(Case(f"y = {op}(a, b)", a=a, b=b) for op in ("Add", "Mul") for a, b in BROADCASTS),
    *(Case(f"y = {op}(a, b)", a=(2, 1, 3), b=(4, 1)) for op in ("Sub", "Max", "Min")),
    *(Case(f"y = {op}(a, b, c)", a=(2, 3), b=(3,), c=(2, 1)) for op in ("Sum", "Mean", "Max", "Min")),
    Case("y = Max(x)", x=(3,)),
    Case("y = Mul(x, x)", x=(3,)),
    Case("y = Add(a, b)", a=(0, 3), b=(1, 3)),
    Case("y = Div(a, b)", a=(2, 3), b=positive(3)),
    Case("y = Mod<fmod = 1>(a, b)", a=Uniform(-9, 9, (2, 3)), b=positive(3)),
    Case("y = Pow(a, b)", a=positive(2, 3), b=(3,)),
    *(Case("y = Pow(x, p)", x=(5,), p=p) for p in (2.0, 3.0, 4.0, 3, [0.0, 1.0, 2.0, 3.0, 5.0])),
    Case("y = Pow(x, p)", x=positive(5), p=-0.5),
    Case("y = Where(c, a, b)", c=[[True], [False]], a=(2, 3), b=(3,)),
    Case("d = Cast<to = 11>(x)  s = Sin(d)  y = Cast<to = 1>(s)", x=(3,)),
    Case("d = CastLike(x, like)  y = Mul(d, like)", x=(3,), like=np.float64([2, 3, 4])),
    Case("y = Clip(x, low, high)", x=(4, 5), low=Uniform(-1, -0.2, ()), high=Uniform(0.2, 1, ())),
    Case("y = Clip(x, low)", x=(4, 5), low=inside_unit()),
    Case("y = Clip(x, , high)", x=(4, 5), high=inside_unit()),
    Case("y = Clip(x, low, high)", x=(9,), low=Uniform(0.2, 1, ()), high=Uniform(-1, -0.2, ())),
    Case("y = Clip(x)", x=(3,)),
    Case("y = Clip<min = -0.5, max = 0.5>(x)", opset=9, x=(4, 5)),
]
