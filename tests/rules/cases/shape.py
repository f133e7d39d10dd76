import numpy as np

from tests.rules.case import Case

END = 2**63 - 1

CASES = [
    Case("y = Reshape(x, shape)", x=(2, 3, 4), shape=[0, -1, 2]),
    Case("y = Flatten<axis = 2>(x)", x=(2, 3, 4)),
    Case("y = Squeeze(x)", x=(1, 3, 1)),
    Case("y = Squeeze(x, axes)", x=(1, 3, 1), axes=[-1]),
    Case("y = Unsqueeze(x, axes)", x=(2, 3), axes=[-1, 0]),
    Case("y = Unsqueeze<axes = [1]>(x)", opset=11, x=(2, 3)),
    Case("y = Transpose(x)", x=(2, 3, 4)),
    Case("y = Transpose<perm = [1, 2, 0]>(x)", x=(2, 3, 4)),
    Case("y = Expand(x, shape)", x=(3, 1), shape=[2, 1, 4]),
    Case("y = Concat<axis = -1>(a, b, a)", a=(2, 3), b=(2, 1)),
    Case("y = Concat<axis = 0>(a, b)", a=(0, 3), b=(2, 3)),
    Case("a, b, c = Split<axis = 1, num_outputs = 3>(x)", x=(2, 8)),
    Case("a, b, c = Split<axis = -1>(x, sizes)  y = Mul(a, c)", x=(2, 7), sizes=[2, 3, 2]),
    Case("a, b = Split<split = [1, 3]>(x)", opset=11, x=(4, 2)),
    Case("a, b = Split(x)", opset=13, x=(4, 2)),
    Case("y = Slice(x, starts, ends)", x=(4, 5), starts=[1, -3], ends=[3, END]),
    Case("y = Slice(x, starts, ends, axes)", x=(4, 5), starts=np.int32([-9]), ends=np.int32([-1]), axes=np.int32([-1])),
    Case("y = Slice(x, starts, ends, axes)", x=(4, 5), starts=[7], ends=[9], axes=[1]),
    Case(
        "y = Slice(x, starts, ends, axes, steps)", x=(5, 6), starts=[-1, 1], ends=[-END, 6], axes=[1, 0], steps=[-2, 3]
    ),
    Case("y = Slice<starts = [1], ends = [3], axes = [1]>(x)", opset=9, x=(2, 4)),
    Case("y = Pad(x, pads)", x=(2, 4), pads=[1, -1, 0, 2]),
    Case("y = Pad(x, pads, fill, axes)", x=(2, 3), fill=(), pads=[1, 2], axes=[-1]),
    *(Case(f'y = Pad<mode = "{mode}">(x, pads)', x=(3, 4), pads=[1, 2, 2, 0]) for mode in ("reflect", "edge", "wrap")),
    Case("y = Pad<pads = [1, 0, 0, 2], value = 1.5>(x)", opset=10, x=(2, 3)),
    Case("y = Tile(x, repeats)", x=(2, 3, 2), repeats=[2, 1, 3]),
    Case("y = CenterCropPad(x, size)", x=(7, 2, 4), size=[4, 5, 4]),
    Case("y = CenterCropPad<axes = [-1]>(x, size)", x=(2, 6), size=[3]),
    Case("y = Trilu(x)", x=(2, 3, 4)),
    Case("y = Trilu<upper = 0>(x, k)", x=(4, 3), k=-1),
    Case("y = ReverseSequence<batch_axis = 0, time_axis = 1>(x, lengths)", x=(3, 4, 2), lengths=[1, 4, 3]),
    Case("y = SpaceToDepth<blocksize = 2>(x)", x=(2, 2, 4, 6)),
    Case('y = SpaceToDepth<blocksize = 2, mode = "CRD">(x)', opset=28, x=(1, 2, 4, 2)),
    *(Case(f'y = DepthToSpace<blocksize = 2, mode = "{mode}">(x)', x=(2, 8, 2, 3)) for mode in ("DCR", "CRD")),
]
