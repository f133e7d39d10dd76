from tests.rules.case import Case

CASES = [
    Case("y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)", x=(2, 2, 4, 5)),
    Case("y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(x)", x=(2, 2, 5, 6)),
    Case("y = MaxPool<kernel_shape = [2], strides = [3], ceil_mode = 1>(x)", x=(1, 2, 9)),
    Case("y = MaxPool<kernel_shape = [2, 2, 2], dilations = [1, 2, 1]>(x)", x=(1, 2, 3, 4, 3)),
    Case('y = MaxPool<kernel_shape = [3, 2], strides = [2, 2], auto_pad = "SAME_LOWER">(x)', x=(1, 2, 5, 5)),
    Case("y, where = MaxPool<kernel_shape = [2, 2], storage_order = 1>(x)", x=(2, 2, 3, 4)),
    # ONNX's inference counts a last window that the kernel drops.
    *(
        Case(
            f"p = {pool}, kernel_shape = [3, 3], strides = [3, 3], pads = [1, 1, 1, 1], ceil_mode = 1>(x) y = Sin(p)",
            x=(1, 2, 8, 10),
        )
        for pool in ("MaxPool<storage_order = 0", "LpPool<p = 2", "AveragePool<count_include_pad = 1")
    ),
    Case("y = GlobalAveragePool(x)", x=(2, 3, 4, 2)),
    Case("y = GlobalMaxPool(x)", x=(2, 3, 4, 2)),
    *(Case(f"y = GlobalLpPool<p = {p}>(x)", x=(2, 2, 3, 2)) for p in (1, 2, 3)),
    Case("y = LpPool<kernel_shape = [2, 3], strides = [2, 1], pads = [1, 0, 0, 1]>(x)", x=(2, 2, 4, 5)),
    Case("y = LpPool<kernel_shape = [3], p = 3, dilations = [2]>(x)", x=(1, 2, 8)),
    Case("y = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(x)", x=(2, 2, 4, 5)),
    Case("y = AveragePool<kernel_shape = [2, 2, 2], dilations = [1, 2, 1]>(x)", x=(1, 2, 3, 4, 3)),
    Case("y = AveragePool<kernel_shape = [4], strides = [3], pads = [1, 2]>(x)", x=(1, 2, 600)),
    Case("y = AveragePool<kernel_shape = [9, 9], strides = [9, 9], ceil_mode = 1>(x)", x=(1, 2, 3, 2)),
    *(
        Case(f"y = AveragePool<kernel_shape = [3, 2], count_include_pad = {counted}, {windows}>(x)", x=(1, 2, 6, 7))
        for counted in (0, 1)
        for windows in (
            "pads = [1, 0, 2, 1]",
            "strides = [2, 3], pads = [1, 0, 1, 0], ceil_mode = 1",
            'strides = [2, 2], auto_pad = "SAME_UPPER"',
            'strides = [2, 2], auto_pad = "SAME_LOWER"',
            'strides = [2, 2], auto_pad = "VALID"',
        )
    ),
    Case(
        "small, where = MaxPool<kernel_shape = [2, 2]>(x) y = MaxUnpool<kernel_shape = [2, 2]>(small, where)",
        x=(1, 2, 3, 4),
    ),
    Case(
        "y = MaxUnpool<kernel_shape = [2], strides = [2]>(x, where, size)",
        x=(1, 1, 2),
        where=[[[1, 2]]],
        size=[1, 1, 5],
    ),
]
