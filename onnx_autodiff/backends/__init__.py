"""Running models. Nothing else imports a runtime."""

from onnx_autodiff.errors import UsageError

OLDEST_ONNXRUNTIME = (1, 24)  # As in setup.py. The builds for DirectML and OpenVINO go no further.


def _require_onnxruntime() -> None:
    """Several distributions provide it, so the installer cannot always have seen to this."""
    wanted = f"onnxruntime>={'.'.join(map(str, OLDEST_ONNXRUNTIME))}"
    remedy = f"Install it with `pip install '{wanted}'`, or such a release of another build, like onnxruntime-gpu"
    try:
        from onnxruntime import __version__ as version
    except ImportError as error:
        raise UsageError(f"running a model needs onnxruntime, which cannot be imported: {error}. {remedy}.") from error
    if tuple(map(int, version.split(".")[:2])) < OLDEST_ONNXRUNTIME:
        raise UsageError(f"running a model needs a newer onnxruntime than {version}. {remedy}.")


_require_onnxruntime()
