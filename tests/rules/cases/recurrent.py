import numpy as np

from tests.rules.case import Case

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(op, attributes="", directions=1, lengths=None, full=True, peepholes=False):
    """4 steps, a batch of 3, 5 inputs and 2 hidden units."""
    rows, state = 2 * GATES[op], (directions, 3, 2)
    values = {"x": (4, 3, 5), "w": (directions, rows, 5), "r": (directions, rows, 2)}
    if full:
        values |= {"b": (directions, 2 * rows), "n": None if lengths is None else np.int32(lengths), "h": state}
        values |= {"c": state, "p": (directions, 6) if peepholes else None} if op == "LSTM" else {}
    inputs = ", ".join("" if spec is None else name for name, spec in values.items()).rstrip(", ")
    outputs = "y" if not full else "y, y_h, y_c" if op == "LSTM" else "y, y_h"
    text = f"{outputs} = {op}<{', '.join(filter(None, ['hidden_size = 2', attributes]))}>({inputs})"
    return Case(text, **{name: spec for name, spec in values.items() if spec is not None})


CASES = [
    *(layer(op, full=False) for op in GATES),
    *(layer(op, 'direction = "reverse"') for op in GATES),
    *(layer(op, 'direction = "bidirectional"', 2, lengths=[4, 1, 3]) for op in GATES),
    *(layer(op, lengths=[2, 0, 3]) for op in GATES),
    *(layer(op, "clip = 0.7") for op in GATES),
    layer("GRU", "linear_before_reset = 1"),
    layer("GRU", "linear_before_reset = 1, clip = 0.9", full=False),
    layer("LSTM", 'direction = "bidirectional"', 2, peepholes=True),
    layer("LSTM", "input_forget = 1, clip = 1.5", peepholes=True),
    layer("RNN", 'activations = ["Relu"]'),
    layer("RNN", 'direction = "bidirectional", activations = ["Tanh", "LeakyRelu"], activation_alpha = [0.2, 0.3]', 2),
    layer("GRU", 'activations = ["HardSigmoid", "Softsign"]'),
    layer("GRU", 'activations = ["Sigmoid", "Affine"], activation_alpha = [0.5], activation_beta = [0.1]'),
    layer(
        "LSTM",
        'activations = ["HardSigmoid", "Elu", "ScaledTanh"], '
        "activation_alpha = [0.3, 0.8, 1.2], activation_beta = [0.4, 0.6]",
    ),
]
