"""How the operators that compute, reduce or rearrange treat the axis of the examples."""

from __future__ import annotations

import math

from onnx_autodiff.graph.attributes import permutation
from onnx_autodiff.graph.schemas import PRIVATE_DOMAIN
from onnx_autodiff.graph.traits import COMPARISONS, ELEMENTWISE, EVERY, REDUCTIONS, RESHAPES
from onnx_autodiff.independence.layout import (
    ACROSS,
    Along,
    Mixes,
    Mixing,
    Site,
    agreed,
    check_stand_in,
    keeps_examples,
    without,
)
from onnx_autodiff.prepare.expand.contrib import MICROSOFT
from onnx_autodiff.primitives.stop import STOP
from onnx_autodiff.primitives.straight_through import STRAIGHT_THROUGH
from onnx_autodiff.shapes.dims import exact_quotient
from onnx_autodiff.shapes.einsum import ELLIPSIS, parse_equation
from onnx_autodiff.shapes.facts import facts_of
from onnx_autodiff.shapes.sequences import drops_the_axis

LOST_IN_RESHAPE = "its sizes do not show where the examples go"
_CONTRACTED = "it sums over the examples"


@keeps_examples(*ELEMENTWISE - {"Identity"}, STRAIGHT_THROUGH, data=EVERY)
@keeps_examples("And", "Or", "Xor", *COMPARISONS, data=EVERY)
@keeps_examples("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitShift", data=EVERY)
@keeps_examples(f"{PRIVATE_DOMAIN}.OverRootMeanSquare", f"{PRIVATE_DOMAIN}.SelfGated", data=EVERY)
@keeps_examples("Expand")
def broadcasting(n: Site) -> Along:
    return agreed(map(n.from_the_right, n.held))


@keeps_examples("Cast", "CastLike", "Not", "BitwiseNot", "IsNaN", "IsInf", "Floor", "Ceil", "Round", "Sign", STOP)
@keeps_examples("Identity", "Dropout", "Bernoulli", "QuantizeLinear", "DequantizeLinear", "Optional")
@keeps_examples("OptionalGetElement", "SequenceAt", "SequenceErase")
def unmoved(n: Site) -> Along:
    return n.held[0]


@keeps_examples("SequenceInsert", data=(0, 1))
@keeps_examples("SequenceConstruct", data=EVERY)
def into_one_sequence(n: Site) -> Along:
    layout = agreed(n.held.values())
    for index in range(2 if n.node.op_type == "SequenceInsert" else len(n.node.inputs)):
        if index not in n.held:
            check_stand_in(n.value(index), layout, n.batch)
    return layout


@keeps_examples("Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "Col2Im", "DepthToSpace", "SpaceToDepth")
@keeps_examples(*(f"{scope}{kind}Pool" for scope in ("", "Global") for kind in ("Average", "Max", "Lp")))
@keeps_examples("InstanceNormalization", "GroupNormalization", "LRN")
@keeps_examples("GridSample", data=(0, 1))
def image_by_image(n: Site) -> Along:
    return n.beside(range(1, len(n.shape(0))))


@keeps_examples("BatchNormalization")
def batch_normalization(n: Site) -> Along:
    if n.int("training_mode"):
        raise Mixes("it takes its statistics over the batch", Mixing.POOLED)
    return n.beside([1])


@keeps_examples("Softmax", "LogSoftmax", "Hardmax", "LpNormalization", "TopK", "Split")
@keeps_examples(f"{PRIVATE_DOMAIN}.Pick", data=EVERY)
def along_one_axis(n: Site) -> Along:
    return n.beside([n.int("axis")])


@keeps_examples(f"{PRIVATE_DOMAIN}.Attend", data=EVERY)
def attend(n: Site) -> Along:
    """It is the product of its last input and its second."""
    if any(held.axis - len(n.shape(index)) == (-2 if index == 1 else -1) for index, held in n.held.items()):
        raise Mixes(_CONTRACTED, Mixing.POOLED)
    return broadcasting(n)


@keeps_examples("Concat", data=EVERY)
def concat(n: Site) -> Along:
    if len(n.held) == len(n.node.inputs) and agreed(n.held.values()).axis == n.int("axis") % len(n.result):
        raise Mixes("it joins several batches into one", Mixing.UNKNOWN)  # As twin networks do, to run once
    return along_one_axis(n)


@keeps_examples("CumSum", "CumProd")
def cumulative(n: Site) -> Along:
    return n.beside(n.numbers(1))


@keeps_examples("LayerNormalization", "RMSNormalization")
def over_the_last_axes(n: Site) -> Along:
    return n.beside(range(len(n.shape(0)))[n.int("axis") :])


@keeps_examples("MeanVarianceNormalization")
def over_chosen_axes(n: Site) -> Along:
    return n.beside(n.ints("axes"))


@keeps_examples("Trilu", "Det")
def matrix_by_matrix(n: Site) -> Along:
    return n.beside([-2, -1])


@keeps_examples(f"{MICROSOFT}.MatMulNBits", f"{MICROSOFT}.MatMulBnb4")
def row_by_row(n: Site) -> Along:
    return n.beside([-1])


@keeps_examples(*REDUCTIONS, "ArgMax", "ArgMin")
def reduction(n: Site) -> Along:
    rank = len(n.shape(0))
    axes = [axis % rank for axis in ([n.int("axis")] if n.node.op_type.startswith("Arg") else n.numbers(1))]
    if n.held[0].axis in axes or not (axes or n.int("noop_with_empty_axes")):
        raise Mixes("it reduces over the examples", Mixing.POOLED)
    return n.held[0] if n.int("keepdims") else without(n.held[0], axes)


@keeps_examples("MatMul", "MatMulInteger", data=(0, 1))
def matmul(n: Site) -> Along:
    def in_result(index: int) -> Along:
        rank, other_rank = len(n.shape(index)), len(n.shape(1 - index))
        from_the_end = n.held[index].axis - rank
        if rank == 1 or from_the_end == (-1, -2)[index]:
            raise Mixes(_CONTRACTED, Mixing.POOLED)
        is_shifted = other_rank == 1 and from_the_end < -1  # A vector leaves no axis of its own.
        return n.held[index].at(len(n.result) + from_the_end + is_shifted)

    return agreed(map(in_result, n.held))


@keeps_examples("Gemm", data=EVERY)
def gemm(n: Site) -> Along:
    def in_result(index: int) -> Along:
        if n.held[index].axis ^ bool(n.int(("transA", "transB")[index])) != index:
            raise Mixes(_CONTRACTED, Mixing.POOLED)
        return n.held[index].at(index)

    return agreed(n.from_the_right(index) if index == 2 else in_result(index) for index in n.held)


@keeps_examples("Einsum", data=EVERY)
def einsum(n: Site) -> Along:
    terms, result = parse_equation(n.string("equation"))

    def labels(term: str, rank: int) -> list[str | int]:
        """The axes under an ellipsis are counted from its end, as they are broadcast."""
        before, _, after = term.partition(ELLIPSIS)
        return [*before, *range(len(before) + len(after) - rank, 0), *after]

    def in_result(index: int) -> Along:
        own, kept = labels(terms[index], len(n.shape(index))), labels(result, len(n.result))
        if (label := own[n.held[index].axis]) not in kept:
            raise Mixes(_CONTRACTED, Mixing.POOLED)
        return n.held[index].at(kept.index(label))

    return agreed(map(in_result, n.held))


@keeps_examples("Transpose")
def transpose(n: Site) -> Along:
    return n.held[0].at(permutation(n.node, len(n.shape(0))).index(n.held[0].axis))


@keeps_examples(*RESHAPES)
def reshape(n: Site) -> Along:
    """The order of the elements stays, so the examples lie where as many elements come before them."""
    (axis, outer), old, new = (n.held[0].axis, n.held[0].outer), n.shape(0), n.result
    was = math.prod(old[:axis]), old[axis], math.prod(old[axis + 1 :])
    for position, size in enumerate(new):
        now = math.prod(new[:position]), size, math.prod(new[position + 1 :])
        if sum(a == b for a, b in zip(was, now)) >= 2:  # The third is then equal too.
            return Along(position, outer)
        within = exact_quotient(was[0] * outer, now[0])
        inner = None if within is None else exact_quotient(size, within * n.batch)
        # A run must be able to work out both from the size of the axis.
        if within is not None and inner is not None and (isinstance(within, int) or isinstance(inner, int)):
            return Along(position, within)
    raise Mixes(LOST_IN_RESHAPE, Mixing.UNKNOWN)


@keeps_examples("Slice")
def slice_(n: Site) -> Along:
    layout, shape = n.held[0], n.shape(0)
    axes = n.numbers(3) if n.is_given(3) else range(len(facts_of(n.value(1)).items or shape))
    steps = n.numbers(4) if n.is_given(4) else [1] * len(axes)
    if layout.axis in [axis % len(shape) for axis in axes] and None in (facts_of(n.value(1)).items or [None]):
        raise Mixes("it takes rows that are known only at run time", Mixing.UNKNOWN)  # As an embedding bag does
    is_whole = n.result[layout.axis] == shape[layout.axis]
    return n.beside(axis for axis, step in zip(axes, steps) if not (is_whole and step == 1))


@keeps_examples("Pad")
def pad(n: Site) -> Along:
    axes = n.numbers(3) if n.is_given(3) else range(len(n.shape(0)))
    pads = facts_of(n.value(1)).items or [None] * 2 * len(axes)
    return n.beside(axis for axis, *sides in zip(axes, pads, pads[len(axes) :]) if sides != [0, 0])


@keeps_examples("Tile")
def tile(n: Site) -> Along:
    repeats = facts_of(n.value(1)).items or [None] * len(n.shape(0))
    return n.beside(axis for axis, count in enumerate(repeats) if count != 1)


@keeps_examples("Resize")
def resize(n: Site) -> Along:
    shape, has_sizes = n.shape(0), n.is_given(3)
    if n.string("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise Mixes(ACROSS)
    axes = n.ints("axes", list(range(len(shape))))
    wanted = facts_of(n.value(3 if has_sizes else 2)).items or [None] * len(axes)
    is_exact = not has_sizes or n.string("keep_aspect_ratio_policy") == "stretch"
    return n.beside(a for a, to in zip(axes, wanted) if not is_exact or to != (shape[a] if has_sizes else 1))


@keeps_examples("ReverseSequence", data=(0, 1))
def reverse_sequence(n: Site) -> Along:
    layout = agreed(held if index == 0 else held.at(n.int("batch_axis")) for index, held in n.held.items())
    if layout.axis == n.int("time_axis"):
        raise Mixes(ACROSS)
    return layout


@keeps_examples("OneHot")
def one_hot(n: Site) -> Along:
    return _after_inserting(n.held[0], n.int("axis") % len(n.result))


@keeps_examples("SplitToSequence")
def split_to_sequence(n: Site) -> Along:
    layout = n.beside([n.int("axis")])
    return without(layout, [n.int("axis") % len(n.shape(0))]) if drops_the_axis(n) else layout


@keeps_examples("ConcatFromSequence")
def concat_from_sequence(n: Site) -> Along:
    axis = n.int("axis")
    return _after_inserting(n.held[0], axis % len(n.result)) if n.int("new_axis") else n.beside([axis])


def _after_inserting(layout: Along, axis: int) -> Along:
    return layout.at(layout.axis + (axis <= layout.axis))
