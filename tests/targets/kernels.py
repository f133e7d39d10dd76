"""Asking a runtime which operators it takes. `python -m tests.targets.kernels webgpu` prints the rows of its table."""

import contextlib
import functools
import itertools
import os
import re
import sys
import tempfile
import textwrap
from collections import defaultdict

import onnx
import onnxruntime as ort
import pytest
from onnx import AttributeProto, TensorProto, helper

from onnx_autodiff.graph.schemas import NEWEST_OPSET, schema_for
from onnx_autodiff.targets.kernels.table import FIRST_OPSET, TYPES
from tests.rules.runtime import CANNOT_RUN
from tests.support.devices import webgpu
from tests.targets.web import JSEP, NATIVE, WebError, browser

OPSETS = range(FIRST_OPSET, NEWEST_OPSET + 1)
NAMES = {f"tensor({TensorProto.DataType.Name(dtype).lower()})": name for name, dtype in TYPES.items()}

# No valid node of these is made here. No source of a WebGPU provider names any of them.
UNPROBED = re.compile("SequenceInsert|SequenceMap|Optional|TfIdfVectorizer|BitCast")

_PLAIN = {AttributeProto.INT: 1, AttributeProto.INTS: [1], AttributeProto.FLOAT: 1.0, AttributeProto.FLOATS: [1.0]}
_BRANCH = "g () => (float y) { y = Constant<value = float {1}>() }"
_ATTRIBUTES = {
    "If": dict.fromkeys(["then_branch", "else_branch"], onnx.parser.parse_graph(_BRANCH)),
    "Loop": {"body": onnx.parser.parse_graph("g (int64 i, bool c, x) => (d, y) { d = Identity(c) y = Identity(x) }")},
    "Scan": {"body": onnx.parser.parse_graph("g (x) => (y) { y = Identity(x) }")},
    "Einsum": {"equation": "i->i"},
    "BitShift": {"direction": "LEFT"},
}


def schemas_at(opset):
    names = sorted({schema.name for schema in onnx.defs.get_all_schemas_with_history() if not schema.domain})
    return [s for name in names if (s := schema_for(name, opset)) and not s.deprecated and name != "Constant"]


@functools.cache
def versions():
    """Each version of an operator that some opset has, and the first such opset."""
    found = {}
    for opset in OPSETS:
        for schema in schemas_at(opset):
            found.setdefault((schema.name, schema.since_version), (schema, opset))
    return list(found.values())


def allowed_types(schema):
    """Of each type variable that may be a tensor, the short names."""
    named = {
        c.type_param_str: [n for t, n in NAMES.items() if t in c.allowed_type_strs] for c in schema.type_constraints
    }
    return {variable: names for variable, names in named.items() if names}


def probes(schema):
    """For each choice of types that is free to make, a node and its inputs."""
    variables = {formal.type_str for formal in schema.inputs} | ({"T2"} if schema.name == "Cast" else set())
    free = {variable: names for variable, names in allowed_types(schema).items() if variable in variables}
    if schema.name in ("Loop", "Scan"):
        free["V"] = ["f32"]
    required = {name: _PLAIN.get(a.type) for name, a in schema.attributes.items() if a.required}
    for number, names in enumerate(itertools.product(*free.values())):
        chosen, name = dict(zip(free, names)), f"{schema.name}_{number}"
        inputs = [_value(f"{name}_{index}", formal, chosen) for index, formal in enumerate(schema.inputs)]
        attributes = required | _ATTRIBUTES.get(schema.name, {})
        if schema.name == "Cast":
            attributes["to"] = TYPES[chosen["T2"]]
        if schema.name == "Attention":
            inputs = inputs[:4]
        if "num_outputs" in schema.attributes:
            inputs, attributes = inputs[:1], {"num_outputs": 1}
        outputs = [f"{name}_y{index}" for index in range(schema.min_output or 1)]
        yield chosen, helper.make_node(schema.name, [x.name for x in inputs], outputs, name, **attributes), inputs


def _value(name, formal, chosen):
    if formal.type_str in chosen or formal.type_str in NAMES:
        return helper.make_tensor_value_info(name, TYPES[chosen.get(formal.type_str) or NAMES[formal.type_str]], None)
    if "seq(tensor(float))" in formal.types:
        return helper.make_tensor_sequence_value_info(name, TensorProto.FLOAT, None)
    return helper.make_tensor_value_info(name, TensorProto.STRING, None)


def model_of(made, opset):
    outputs = [onnx.ValueInfoProto(name=node.output[0]) for _, node, _ in made]
    graph = helper.make_graph([node for _, node, _ in made], "g", [x for *_, inputs in made for x in inputs], outputs)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def taken_on_webgpu(log_of):
    """The types that each version of an operator takes. `log_of` loads a model, and the provider logs what it lacks."""
    taken = {}
    for opset in OPSETS:
        schemas = [schema for schema, first in versions() if first == opset and not UNPROBED.match(schema.name)]
        made = {schema: list(probes(schema)) for schema in schemas}
        # Nothing has a kernel for this node. So loading stops once the nodes are shared out, before any kernel is made.
        stop = helper.make_node("Det", ["half"], ["det"], "stop"), [helper.make_tensor_value_info("half", 11, None)]
        model = model_of([({}, *stop), *itertools.chain(*made.values())], opset)
        lacking = set(re.findall(r"kernel not found in registries for Op type: \w+ node name: (\w+)", log_of(model)))
        if "stop" not in lacking:
            assert opset > 26, "the provider did not start"
            break  # It loads no such opset.
        for schema, tried in made.items():
            if choices := [chosen for chosen, node, _ in tried if node.name not in lacking]:
                variables = set(choices[0]) - {"V"} if schema.name in _ATTRIBUTES else choices[0]
                taken[schema.name, schema.since_version] = {v: {c[v] for c in choices} for v in variables}
    return taken


def log_of_the_plugin(model):
    options = ort.SessionOptions()
    options.log_severity_level, options.graph_optimization_level = 1, ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_aot_function_inlining", "1")
    provider, stderr = webgpu(), os.dup(2)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        os.dup2(log.fileno(), 2)
        ort.set_default_logger_severity(1)  # A plugin writes there.
        try:
            with contextlib.suppress(*CANNOT_RUN):
                ort.InferenceSession(model.SerializeToString(), options, [provider], enable_fallback=False)
        finally:
            ort.set_default_logger_severity(2)
            os.dup2(stderr, 2)
            os.close(stderr)
        log.seek(0)
        return log.read()


def taken_in_a_browser(build):
    options = {"graphOptimizationLevel": "disabled", "extra": {"session": {"disable_aot_function_inlining": "1"}}}
    with browser(build) as run:

        def log_of(model):
            with pytest.raises(WebError) as refusal:
                run(model, {}, **options)
            return refusal.value.log

        return taken_on_webgpu(log_of)


def taken_by_a_registry(provider):
    """The same for a provider that is built into onnxruntime, from its own list of kernels."""
    kernels = [k for k in ort.capi._pybind_state.get_all_opkernel_def() if k.provider == provider and not k.domain]
    taken = {}
    for (schema, _), kernel in itertools.product(versions(), kernels):
        first, last = kernel.version_range
        # A kernel with no last version serves only its first.
        if kernel.op_name == schema.name and first <= schema.since_version <= (last if last < 2**31 - 1 else first):
            types = taken.setdefault((schema.name, schema.since_version), defaultdict(set))
            for variable, names in allowed_types(schema).items():
                listed = kernel.type_constraints.get(variable)
                types[variable].update(names if listed is None else {NAMES.get(t) for t in listed} & set(names))
    return taken


def taken_by_openvino():
    """Its front end chooses a translator by name and opset alone."""
    sys.modules.setdefault("openvino_telemetry", None)  # Importing openvino would report its use.
    import openvino

    core, taken = openvino.Core(), {}
    for schema, opset in versions():
        made = [probe for probe in probes(schema) if "f32" in probe[0].values()][:1] or [next(probes(schema))]
        model = model_of(made, opset)
        for x in model.graph.input:
            if x.type.HasField("sequence_type"):  # It takes a sequence only where it sees how that is made.
                model.graph.node.insert(0, helper.make_node("SequenceConstruct", [f"{x.name}_item"], [x.name]))
                x.CopyFrom(helper.make_tensor_value_info(f"{x.name}_item", TensorProto.FLOAT, [2]))
        try:
            core.read_model(model.SerializeToString())
        except RuntimeError as error:
            # Its source has translators for these, which fail here since the probes are not valid.
            is_invalid = re.match("Optional|SequenceMap", schema.name)
            if re.search(rf"No conversion rule found .*\b{schema.name}-\d", str(error)) and not is_invalid:
                continue
        taken[schema.name, schema.since_version] = {}
    return taken


def rows_of(taken):
    """As `Kernels` holds them."""
    keys = defaultdict(dict)
    for opset in OPSETS:
        for schema in schemas_at(opset):
            keys[schema.name][opset] = None
            if (types := taken.get((schema.name, schema.since_version))) is not None:
                narrower = [v for v, names in allowed_types(schema).items() if set(names) - set(types.get(v, names))]
                listed = (f"{v}={','.join(name for name in TYPES if name in types[v])}" for v in sorted(narrower))
                keys[schema.name][opset] = " ".join(listed)
    rows = defaultdict(list)
    for name, by_opset in sorted(keys.items()):
        for key, run in itertools.groupby(by_opset, by_opset.get):
            opsets = list(run)
            if key is not None:
                rows[key].append(name if len(opsets) == len(by_opset) else f"{name}:{opsets[0]}-{opsets[-1]}")
    return {key: " ".join(names) for key, names in sorted(rows.items())}


def as_source(rows):
    for key, names in rows.items():
        if len(line := f'    "{key}": "{names}",') <= 120:
            yield line
        else:
            *lines, last = textwrap.wrap(names, 109, break_on_hyphens=False)
            yield from (f'    "{key}": (', *(f'        "{line} "' for line in lines), f'        "{last}"', "    ),")


ASK = {
    "webgpu": lambda: taken_on_webgpu(log_of_the_plugin),
    "jsep": lambda: taken_in_a_browser(JSEP),
    "web": lambda: taken_in_a_browser(NATIVE),
    "cuda": lambda: taken_by_a_registry("CUDAExecutionProvider"),
    "openvino": taken_by_openvino,
}

if __name__ == "__main__":
    print(*as_source(rows_of(ASK[sys.argv[1]]())), sep="\n")
