from tests.rules.case import Case

CASES = [
    Case("y = DFT(x)", x=(2, 4, 2)),
    Case("y = DFT<onesided = 1>(x)", x=(2, 5, 1)),
    Case("y = DFT<onesided = 1>(x, length)", x=(2, 5, 1), length=8),
    Case("y = DFT<inverse = 1>(x, length, axis)", x=(1, 6, 2, 2), length=4, axis=-3),
    Case("y = DFT<inverse = 1, onesided = 1>(x)", x=(2, 3, 2)),
    Case("y = DFT<inverse = 1, onesided = 1>(x, length)", x=(2, 3, 2), length=5),
    Case("y = DFT<axis = 2>(x)", opset=17, x=(1, 2, 3, 1)),
    Case("y = STFT(x, step, window)", x=(2, 13, 1), window=(4,), step=3),
    Case('y = STFT<onesided = 0>(x, step, "", length)', x=(1, 9, 2), step=2, length=5),
]
