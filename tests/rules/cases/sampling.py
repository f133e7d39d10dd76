import numpy as np

from tests.rules.case import Case, Uniform

BOXES = np.float32([[0.3, 0.6, 7.7, 5.2], [-3.4, 2.2, 3.1, 13.6], [4.2, 4.4, 4.9, 5.3]])


def grid_sample(mode, padding, corners, x=(2, 2, 3, 4), points=(2, 3, 2, 2)):
    grid = Uniform(-2.5, 2.5, points)
    return Case(
        f'y = GridSample<mode = "{mode}", padding_mode = "{padding}", align_corners = {corners}>(x, grid)',
        x=x,
        grid=np.random.default_rng(0).uniform(-2.5, 2.5, points).astype(np.float32) if mode == "nearest" else grid,
    )


CASES = [
    *(grid_sample("linear", padding, 0) for padding in ("zeros", "border", "reflection")),
    grid_sample("cubic", "reflection", 1),
    grid_sample("cubic", "border", 0),
    grid_sample("nearest", "reflection", 0),
    grid_sample("linear", "border", 1, x=(1, 2, 2, 3, 4), points=(1, 2, 2, 2, 3)),
    Case('y = GridSample<mode = "bilinear">(x, grid)', opset=16, x=(1, 1, 3, 3), grid=Uniform(-1, 1, (1, 2, 2, 2))),
    Case("y = AffineGrid(theta, size)", theta=(2, 2, 3), size=[2, 1, 3, 4]),
    Case("y = AffineGrid<align_corners = 1>(theta, size)", theta=(2, 3, 4), size=[2, 1, 2, 3, 2]),
    Case("y = DeformConv<kernel_shape = [2, 2]>(x, w, offset)", x=(1, 2, 3, 4), w=(2, 2, 2, 2), offset=(1, 8, 2, 3)),
    Case(
        "y = DeformConv<kernel_shape = [2, 1], group = 2, offset_group = 2, strides = [2, 1], dilations = [2, 1], "
        "pads = [1, 0, 1, 1]>(x, w, offset, bias, mask)",
        x=(2, 4, 4, 2),
        w=(6, 2, 2, 1),
        offset=(2, 8, 2, 3),
        bias=(6,),
        mask=(2, 4, 2, 3),
    ),
    *(
        Case(
            f"y = RoiAlign<output_height = 2, output_width = 3, spatial_scale = 0.5, {attributes}>(x, boxes, examples)",
            x=(2, 2, 5, 6),
            boxes=BOXES,
            examples=[1, 0, 1],
        )
        for attributes in (
            "sampling_ratio = 0",
            'sampling_ratio = 2, coordinate_transformation_mode = "output_half_pixel"',
            'mode = "max"',
        )
    ),
    Case(
        "boxes = Add(moves, corners) y = RoiAlign<sampling_ratio = 2>(x, boxes, examples)",
        x=(1, 2, 5, 6),
        moves=Uniform(0, 1, (1, 4)),
        corners=[[0.0, 1, 4, 3]],
        examples=[0],
    ),
    Case(
        "y = MaxRoiPool<pooled_shape = [2, 3], spatial_scale = 0.5>(x, rois)",
        x=(2, 2, 5, 6),
        rois=np.float32([[1, 1, 0, 9, 7], [0, 6, 4, 22, 8], [1, 3, 3, 3, 3]]),
    ),
    Case("y = Col2Im<dilations = [1, 2]>(x, image, block)", x=(2, 8, 4), image=[3, 4], block=[2, 2]),
    Case(
        "y = Col2Im<strides = [2, 1, 1], pads = [1, 0, 0, 0, 1, 0]>(x, image, block)",
        x=(1, 4, 12),
        image=[4, 3, 2],
        block=[2, 2, 1],
    ),
]
