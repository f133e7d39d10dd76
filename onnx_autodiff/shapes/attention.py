"""Facts of Attention. ONNX's own inference goes by its attributes, which PyTorch also sets where they do not apply."""

from __future__ import annotations

from onnx_autodiff.shapes import dims
from onnx_autodiff.shapes.facts import Facts, Shape
from onnx_autodiff.shapes.infer import Site, shape_rule


@shape_rule("Attention")
def attention(n: Site) -> list[Facts]:
    (q, k, v), past = n.inputs[:3], n.optional(4)
    if q.shape is None or k.shape is None or v.shape is None or (past is not None and past.shape is None):
        return [x.shaped(None) for x in (q, k, v, q)]

    def as_heads(shape: Shape, attribute: str) -> Shape:
        if len(shape) == 4:
            return shape
        return shape[0], n.int(attribute), shape[1], dims.floor_quotient(shape[2], n.int(attribute))

    batch, heads, steps, _ = as_heads(q.shape, "q_num_heads")
    key, value = as_heads(k.shape, "kv_num_heads"), as_heads(v.shape, "kv_num_heads")
    slots = key[2] + (past.shape[2] if past is not None and past.shape else 0)
    return [
        q.shaped([batch, heads, steps, value[3]] if q.rank == 4 else [batch, steps, heads * value[3]]),
        k.shaped([*key[:2], slots, key[3]]),
        v.shaped([*value[:2], slots, value[3]]),
        q.shaped([batch, heads, steps, slots]),
    ]
