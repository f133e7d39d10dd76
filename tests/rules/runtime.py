from onnxruntime.capi import onnxruntime_pybind11_state as errors

# How onnxruntime turns down a valid model, for lack of a kernel or of a feature.
CANNOT_RUN = (errors.NotImplemented, errors.InvalidGraph, errors.InvalidArgument, errors.Fail, errors.RuntimeException)
