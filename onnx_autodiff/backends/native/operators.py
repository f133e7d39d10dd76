"""Putting compiled kernels in the place of a graph's slow parts, as onnxruntime's custom operators."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx_ir as ir

from onnx_autodiff.backends.native import fusion, products, scatters, softmaxes, sums, windows, winograd
from onnx_autodiff.backends.native.compiler import compiled, compiler
from onnx_autodiff.backends.native.kernel import Kernel
from onnx_autodiff.emit.call import Call
from onnx_autodiff.errors import Unsupported
from onnx_autodiff.graph.edit import erase, graph_of, orphan, redirect
from onnx_autodiff.graph.scopes import all_nodes, downstream, nested, sources_of
from onnx_autodiff.graph.walks import closure
from onnx_autodiff.passes.dce import erase_dead_code
from onnx_autodiff.passes.declare import declare
from onnx_autodiff.shapes.facts import facts_of

_DOMAIN = "onnx_autodiff.compiled"
_FOR_SINGLE_NODES = (
    *(products.product, products.transpose, sums.reduction, softmaxes.softmax, scatters.scatter_add),
    *(windows.dense, windows.depthwise, windows.max_pool, windows.tiles, winograd.frozen_convolution),
)


@contextlib.contextmanager
def with_kernels(model: ir.Model, given: Sequence[Kernel], threads: int) -> Iterator[tuple[set[str], list[Path]]]:
    """Rewrite `model`, which has its facts, with the `given` kernels and more. Gives their kinds, and the libraries.

    Where compiling is not possible, there are none, and the model stays as it is.
    """
    with contextlib.ExitStack() as stack:
        kernels: list[Kernel] = []
        libraries: list[Path] = []
        with contextlib.suppress(Unsupported):
            compiler()
            if found := [*_kernels(model), *given]:
                names = {entry: f"kernel{index}" for index, entry in enumerate(dict.fromkeys(map(_entry, found)))}
                libraries, kernels = [stack.enter_context(compiled(_library(found, names, threads)))], found
        for kernel in kernels:
            _install(kernel, names[_entry(kernel)])
        if kernels:
            model.opset_imports[_DOMAIN] = 1
            _share_repeats(model)
            erase_dead_code(model)
        yield {kernel.kind for kernel in kernels}, libraries


def _kernels(model: ir.Model) -> list[Kernel]:
    graphs = list(nested(model.graph))
    varying = downstream((x for graph in graphs for x in graph.inputs), itertools.chain(*graphs))
    taken: dict[ir.Value, Kernel] = {}
    for node, form in itertools.product(itertools.chain(*graphs), _FOR_SINGLE_NODES):
        if any(y in varying and y not in taken for y in node.outputs) and (kernel := form(Call(node, model))):
            taken |= dict.fromkeys((y for replaced in kernel.nodes for y in replaced.outputs), kernel)

    def sources(value: ir.Value) -> Sequence[ir.Value]:
        return taken[value].inputs if value in taken else sources_of(value)

    alive = closure([y for graph in graphs for y in graph.outputs], sources)
    singles = dict.fromkeys(kernel for value, kernel in taken.items() if value in alive)
    free = {value for value in alive if value in varying and value not in taken}
    return [*singles, *(kernel for graph in graphs for kernel in fusion.fused(graph, free))]


def _entry(kernel: Kernel) -> tuple[str, str]:
    """Its source, and the rest of its entry in the table of kernels. Kernels that agree in these share their code."""
    facts = map(facts_of, (*kernel.inputs, *kernel.outputs))
    ports = ", ".join(f"{{{int(f.dtype)}, {int(f.dtype.itemsize)}, {-1 if f.rank is None else f.rank}}}" for f in facts)
    return kernel.source, f"{len(kernel.inputs)}, {len(kernel.outputs)}, (const Port[]){{{ports}}}"


def _library(kernels: Sequence[Kernel], names: dict[tuple[str, str], str], threads: int) -> str:
    table = (f'{{CUSTOM_OP, "{name}", {name}, {ports}}},' for (_, ports), name in names.items())
    return "\n".join(
        [
            f"#define THREADS {threads:d}",
            *(f'#include "{file}.c"' for file in ("operators", *sorted({kernel.kind for kernel in kernels}))),
            *(source.replace("SELF", name) for (source, _), name in names.items()),
            *("static const Kernel kernels[] = {", *table, "};"),
            "Status RegisterCustomOps(void *options, void *base) {",
            f'    return register_kernels(options, base, "{_DOMAIN}", kernels, {len(names)});',
            "}",
        ]
    )


def _install(kernel: Kernel, name: str) -> None:
    last = kernel.nodes[-1]
    node = ir.Node(_DOMAIN, name, kernel.inputs, outputs=list(map(orphan, kernel.outputs)), name=last.name)
    graph_of(last).insert_before(last, node)
    for replaced in kernel.nodes:
        erase(replaced)
    for value in kernel.outputs:
        declare(value, with_names=True)  # By these, onnxruntime sees that it may fuse a residual sum.


def _share_repeats(model: ir.Model) -> None:
    """onnxruntime does that only for its own operators."""
    firsts: dict[object, ir.Node] = {}
    for node in (node for node in all_nodes(model) if node.domain == _DOMAIN):
        first = firsts.setdefault((node.graph, node.op_type, *node.inputs), node)
        if first is not node and not any(y.is_graph_output() for y in node.outputs):
            for repeat, y in zip(node.outputs, first.outputs):
                redirect(repeat, y)
