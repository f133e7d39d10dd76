from tests.rules.case import Case

MODES = ["nearest", "linear", "cubic"]
COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


def by_scales(attributes, scales, x=(1, 2, 4, 5)):
    return Case(f'y = Resize<{attributes}>(x, "", scales)', x=x, scales=scales)


def by_sizes(attributes, sizes, x=(1, 2, 4, 5)):
    return Case(f'y = Resize<{attributes}>(x, "", "", sizes)', x=x, sizes=sizes)


CASES = [
    *(by_scales(f'mode = "linear", coordinate_transformation_mode = "{c}"', [1, 1, 1.7, 0.7]) for c in COORDINATES),
    *(by_sizes(f'nearest_mode = "{m}"', [2, 2, 6, 2]) for m in ("round_prefer_floor", "round_prefer_ceil", "ceil")),
    by_scales('nearest_mode = "floor", coordinate_transformation_mode = "asymmetric"', [1.0, 1, 2, 2]),
    by_sizes('mode = "cubic"', [1, 2, 7, 1]),
    by_sizes('mode = "cubic", exclude_outside = 1, cubic_coeff_a = -0.5, axes = [3, -2]', [8, 3]),
    by_scales('mode = "linear"', [1, 1, 1.2, 2]),  # The third axis keeps its size, and is still resampled.
    by_scales('mode = "linear"', [1, 1, 1.2, 1.1]),
    by_scales('mode = "linear"', [1, 1, 2, 1.5, 0.5], x=(1, 2, 2, 2, 4)),
    by_scales('mode = "linear"', [1, 1, 1.5], x=(1, 2, 600)),
    *(by_scales(f'mode = "{mode}", antialias = 1', [1, 1, 0.3, 1.4], x=(1, 2, 30, 5)) for mode in MODES[1:]),
    *(
        by_sizes(f'mode = "linear", axes = [2, 3], keep_aspect_ratio_policy = "{policy}"', [7, 7])
        for policy in ("not_larger", "not_smaller")
    ),
    *(
        Case(
            f'y = Resize<mode = "{mode}", coordinate_transformation_mode = "tf_crop_and_resize", '
            'extrapolation_value = 3.0>(x, roi, "", sizes)',
            x=(1, 2, 4, 5),
            roi=[0, 0, 0.2, -0.3, 1, 1, 1.3, 0.8],
            sizes=[1, 2, 4, 6],
        )
        for mode in MODES
    ),
    Case(
        'scales = Compress(padded, kept) y = Resize<mode = "linear">(x, "", scales)',
        x=(3, 4),
        padded=[1.5, 9.0, 2.0],
        kept=[True, False, True],
    ),
]
