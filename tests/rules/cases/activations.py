from tests.rules.case import Case, Uniform

WIDE = Uniform(-4, 4, (3, 6))
PLAIN = "Relu LeakyRelu ThresholdedRelu Shrink Elu Selu Celu Sigmoid Tanh Softplus Softsign HardSigmoid HardSwish Mish"

CASES = [
    *(Case(f"y = {op}(x)", x=WIDE) for op in PLAIN.split()),
    *(Case(f"y = {op}<alpha = 0.3>(x)", x=WIDE) for op in ("LeakyRelu", "Elu", "Selu", "Celu", "HardSigmoid")),
    Case("y = Swish<alpha = 1.5>(x)", opset=24, x=WIDE),
    Case("y = PRelu(x, slope)", x=(2, 3, 4), slope=(3, 1)),
    Case("y = Gelu(x)", x=WIDE),
    Case('y = Gelu<approximate = "tanh">(x)', x=WIDE),
    *(Case(f"y = {op}<axis = {axis}>(x)", x=(2, 3, 4)) for op in ("Softmax", "LogSoftmax") for axis in (1, -1)),
    *(Case(f"y = {op}<axis = 1>(x)", opset=11, x=(2, 3, 4)) for op in ("Softmax", "LogSoftmax")),
]
