from tests.rules.case import Case

CASES = [
    Case("y = Conv(x, w)", x=(2, 3, 5, 6), w=(4, 3, 3, 2)),
    Case("y = Conv(x, w, b)", x=(2, 3, 7), w=(2, 3, 3), b=(2,)),
    Case("y = Conv(x, w)", x=(2, 3, 4, 5), w=(4, 3, 1, 1)),
    Case("y = Conv<strides = [2, 2]>(x, w)", x=(2, 3, 4, 5), w=(4, 3, 1, 1)),
    Case("y = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w)", x=(1, 2, 3, 3), w=(2, 2, 1, 1)),
    Case("y = Conv<pads = [1, 1, 1, 1]>(x, w, b)", x=(2, 3, 5, 5), w=(4, 3, 3, 3), b=(4,)),
    Case("y = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w)", x=(2, 3, 6, 7), w=(4, 3, 3, 3)),
    Case("y = Conv<pads = [3, 0, 0, 4]>(x, w)", x=(1, 2, 3, 3), w=(2, 2, 2, 2)),
    Case(
        "y = Conv<strides = [2, 3], pads = [1, 0, 0, 1], dilations = [2, 1], group = 2>(x, w, b)",
        x=(2, 4, 8, 9),
        w=(6, 2, 3, 2),
        b=(6,),
    ),
    Case("y = Conv<group = 3, strides = [2, 1], pads = [1, 1, 1, 1]>(x, w)", x=(2, 3, 6, 5), w=(3, 1, 3, 3)),
    Case("y = Conv<group = 3>(x, w)", x=(2, 3, 4, 4), w=(6, 1, 2, 2)),
    Case("y = Conv<strides = [1, 2, 2]>(x, w)", x=(1, 2, 3, 5, 4), w=(2, 2, 2, 2, 3)),
    *(
        Case(f'y = Conv<auto_pad = "{mode}", strides = [2, 3]>(x, w)', x=(1, 2, 6, 7), w=(3, 2, 3, 2))
        for mode in ("SAME_UPPER", "SAME_LOWER", "VALID")
    ),
    Case("y = ConvTranspose(x, w, b)", x=(2, 3, 4), w=(3, 2, 3), b=(2,)),
    Case(
        "y = ConvTranspose<strides = [2, 3], pads = [1, 0, 0, 1], output_padding = [1, 2], group = 2>(x, w, b)",
        x=(2, 4, 3, 3),
        w=(4, 3, 3, 2),
        b=(6,),
    ),
    Case("y = ConvTranspose<dilations = [2, 1, 1], strides = [1, 2, 1]>(x, w)", x=(1, 2, 2, 3, 2), w=(2, 2, 2, 2, 2)),
    *(
        Case(f"y = ConvTranspose<strides = [2, 2], output_shape = {shape}>(x, w)", x=(1, 2, 3, 3), w=(2, 2, 3, 3))
        for shape in ([6, 5], [8, 7])
    ),
    *(
        Case(f'y = ConvTranspose<auto_pad = "{mode}", strides = [2, 2]>(x, w)', x=(1, 2, 3, 3), w=(2, 2, 3, 4))
        for mode in ("SAME_UPPER", "SAME_LOWER")
    ),
]
