"""Breaking a right gradient model on purpose."""

import json

import numpy as np
import onnx
from onnx import helper, numpy_helper

import onnx_autodiff as ad


def altered(model, output, op_type, *constants, **attributes):
    """A copy of `model` in which `output` goes through one more operator."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for node in copy.graph.node:
        for names in (node.input, node.output):
            names[:] = [f"{name}/right" if name == output else name for name in names]
    extra = [numpy_helper.from_array(np.asarray(x), f"{output}/fault{i}") for i, x in enumerate(constants)]
    copy.graph.initializer.extend(extra)
    inputs = [f"{output}/right", *(tensor.name for tensor in extra)]
    copy.graph.node.append(helper.make_node(op_type, inputs, [output], **attributes))
    return copy


def scaled(model, output, factor, dtype=np.float32):
    return altered(model, output, "Mul", dtype(factor))


def without_path(source, through, **options):
    """A gradient model that lacks what flows through one value, and does not admit it."""
    derived = ad.grad(source, stop_gradient=[through], **options)
    (entry,) = (entry for entry in derived.metadata_props if entry.key == "onnx_autodiff")
    record = json.loads(entry.value)
    record["transforms"][-1]["options"]["stop_gradient"] = []
    entry.value = json.dumps(record)
    return derived


def failed(report):
    return [check.name for check in (*report.checks, *report.gradients) if check.status == "fail"]


def assert_passes(report):
    report.raise_for_failure()
    assert report.gradients
