from tests.rules.case import Case

CASES = [
    Case("y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)", x=(2, 2, 4, 5)),
    Case("y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(x)", x=(2, 2, 5, 6)),
    Case("y = MaxPool<kernel_shape = [2], strides = [3], ceil_mode = 1>(x)", x=(1, 2, 9)),
    Case("y = MaxPool<kernel_shape = [2, 2, 2], dilations = [1, 2, 1]>(x)", x=(1, 2, 3, 4, 3)),
    Case('y = MaxPool<kernel_shape = [3, 2], strides = [2, 2], auto_pad = "SAME_LOWER">(x)', x=(1, 2, 5, 5)),
    Case("y, where = MaxPool<kernel_shape = [2, 2], storage_order = 1>(x)", x=(2, 2, 3, 4)),
    Case("y = GlobalAveragePool(x)", x=(2, 3, 4, 2)),
]
