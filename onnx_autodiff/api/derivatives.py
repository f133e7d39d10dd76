"""The functions that return a model with a derivative appended."""

from __future__ import annotations

from typing import Literal, Unpack, overload

import onnx
import onnx_ir as ir

from onnx_autodiff.derivatives.halves import halves_of
from onnx_autodiff.graph.load import ModelLike
from onnx_autodiff.graph.proto import like
from onnx_autodiff.options.declare import PathLike, declared, documented
from onnx_autodiff.options.transforms import (
    GradOptions,
    HessianOptions,
    HvpOptions,
    JacobianOptions,
    JvpOptions,
    LaplacianOptions,
    SplitOptions,
    VjpOptions,
)
from onnx_autodiff.pipeline.commands import derived
from onnx_autodiff.training.split import split_step


@overload
def grad(
    model: onnx.ModelProto, *, split: Literal[False] = False, **options: Unpack[GradOptions]
) -> onnx.ModelProto: ...
@overload
def grad(model: PathLike | ir.Model, *, split: Literal[False] = False, **options: Unpack[GradOptions]) -> ir.Model: ...
@overload
def grad(
    model: onnx.ModelProto, *, split: Literal[True], **options: Unpack[GradOptions]
) -> tuple[onnx.ModelProto, onnx.ModelProto]: ...
@overload
def grad(
    model: PathLike | ir.Model, *, split: Literal[True], **options: Unpack[GradOptions]
) -> tuple[ir.Model, ir.Model]: ...
@documented(SplitOptions)
def grad(model: ModelLike, *, split: bool = False, **options: Unpack[GradOptions]) -> object:
    """A copy of `model` that also takes a seed `y_grad` for each `y` in `of`, and gives `x_grad` for each `x` in `wrt`.

    With a `loss` it takes targets instead of seeds, and with an `optimizer` it is a whole training step.

    Args:
        model: A path, an `onnx_ir.Model`, or an `onnx.ModelProto`, for which a `ModelProto` is returned.

    Raises:
        AutodiffError: The file or an option is bad, or the derivative cannot be built. The message lists the causes.
    """
    split = declared(SplitOptions)["split"].checked(split)
    whole = derived("grad", model, options)
    return tuple(like(model, half) for half in split_step(whole)) if split else like(model, whole)


@overload
def jvp(model: onnx.ModelProto, **options: Unpack[JvpOptions]) -> onnx.ModelProto: ...
@overload
def jvp(model: PathLike | ir.Model, **options: Unpack[JvpOptions]) -> ir.Model: ...
@documented(JvpOptions)
def jvp(model: ModelLike, **options: Unpack[JvpOptions]) -> object:
    """A copy of `model` that also takes `x_tangent` for each `x` in `wrt`, and gives `y_tangent` for each `y` in `of`.

    Args:
        model: A path, an `onnx_ir.Model`, or an `onnx.ModelProto`, for which a `ModelProto` is returned.

    Raises:
        AutodiffError: The file or an option is bad, or the derivative cannot be built. The message lists the causes.
    """
    return like(model, derived("jvp", model, options))


@overload
def hvp(model: onnx.ModelProto, **options: Unpack[HvpOptions]) -> onnx.ModelProto: ...
@overload
def hvp(model: PathLike | ir.Model, **options: Unpack[HvpOptions]) -> ir.Model: ...
@documented(HvpOptions)
def hvp(model: ModelLike, **options: Unpack[HvpOptions]) -> object:
    """A copy of `model` that also takes `x_tangent` and seeds, and gives `x_hvp`: the Hessian times the tangents.

    Args:
        model: A path, an `onnx_ir.Model`, or an `onnx.ModelProto`, for which a `ModelProto` is returned.

    Raises:
        AutodiffError: The file or an option is bad, or the derivative cannot be built. The message lists the causes.
    """
    return like(model, derived("hvp", model, options))


@overload
def jacobian(model: onnx.ModelProto, **options: Unpack[JacobianOptions]) -> onnx.ModelProto: ...
@overload
def jacobian(model: PathLike | ir.Model, **options: Unpack[JacobianOptions]) -> ir.Model: ...
@documented(JacobianOptions)
def jacobian(model: ModelLike, **options: Unpack[JacobianOptions]) -> object:
    """A copy of `model` that also gives `y_jacobian_x`, of shape `y.shape + x.shape`.

    Args:
        model: A path, an `onnx_ir.Model`, or an `onnx.ModelProto`, for which a `ModelProto` is returned.

    Raises:
        AutodiffError: The file or an option is bad, or the derivative cannot be built. The message lists the causes.
    """
    return like(model, derived("jacobian", model, options))


@overload
def hessian(model: onnx.ModelProto, **options: Unpack[HessianOptions]) -> onnx.ModelProto: ...
@overload
def hessian(model: PathLike | ir.Model, **options: Unpack[HessianOptions]) -> ir.Model: ...
@documented(HessianOptions)
def hessian(model: ModelLike, **options: Unpack[HessianOptions]) -> object:
    """A copy of `model` that also gives `y_hessian_x`, of shape `x.shape + x.shape`, and `y_hessian_a_b` across inputs.

    Args:
        model: A path, an `onnx_ir.Model`, or an `onnx.ModelProto`, for which a `ModelProto` is returned.

    Raises:
        AutodiffError: The file or an option is bad, or the derivative cannot be built. The message lists the causes.
    """
    return like(model, derived("hessian", model, options))


@overload
def laplacian(model: onnx.ModelProto, **options: Unpack[LaplacianOptions]) -> onnx.ModelProto: ...
@overload
def laplacian(model: PathLike | ir.Model, **options: Unpack[LaplacianOptions]) -> ir.Model: ...
@documented(LaplacianOptions)
def laplacian(model: ModelLike, **options: Unpack[LaplacianOptions]) -> object:
    """A copy of `model` that also gives `y_laplacian_x`, the trace of the Hessian: one number, or one for each example.

    Args:
        model: A path, an `onnx_ir.Model`, or an `onnx.ModelProto`, for which a `ModelProto` is returned.

    Raises:
        AutodiffError: The file or an option is bad, or the derivative cannot be built. The message lists the causes.
    """
    return like(model, derived("laplacian", model, options))


@overload
def vjp(model: onnx.ModelProto, **options: Unpack[VjpOptions]) -> tuple[onnx.ModelProto, onnx.ModelProto]: ...
@overload
def vjp(model: PathLike | ir.Model, **options: Unpack[VjpOptions]) -> tuple[ir.Model, ir.Model]: ...
@documented(VjpOptions)
def vjp(model: ModelLike, **options: Unpack[VjpOptions]) -> object:
    """A forward model with further outputs, and a backward model that takes those and the seeds, and gives gradients.

    Args:
        model: A path, an `onnx_ir.Model`, or an `onnx.ModelProto`, for which two `ModelProto`s are returned.

    Raises:
        AutodiffError: The file or an option is bad, or the derivative cannot be built. The message lists the causes.
    """
    return tuple(like(model, half) for half in halves_of(derived("vjp", model, options)))
