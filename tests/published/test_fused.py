"""Fused nodes, beyond the table of cases. One that is damaged, or that uses an unknown option, is refused."""

import pytest

import onnx_autodiff as ad
from tests.support.models import parse


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        ("BiasGelu<novel = 1>(x, x)", "its attribute novel is not supported"),
        ("nchwc.Conv(x, x)", "ORT_ENABLE_EXTENDED"),
        ("QuickGelu(x, x)", "its optional input 1, 'x', is not supported"),
        ('SkipLayerNormalization(x, "", x)', "it lacks its input 1"),
        ("MultiHeadAttention<num_heads = 0>(x, x, x)", "num_heads is 0"),
        ("MultiHeadAttention<num_heads = 2>(x)", "packed into another input"),
        ("Attention<num_heads = 2, do_rotary = 1>(x, x)", "it sets do_rotary"),
        ('FusedConv<activation = "Novel">(x, x)', "its activation Novel"),
        ("MoE<use_sparse_mixer = 1>(x, x, x, x, x)", "it sets use_sparse_mixer"),
        ('QMoE(x, x, levels, scales, "", levels, scales)', "follows on a GPU and not on the CPU"),
        ('QMoE<weights_prepacked = 1>(x, x, levels, scales, "", levels, scales)', "laid out for CUDA"),
        ("MatMulNBits<K = 4, N = 4, block_size = 0>(x, levels, scales)", "block_size is 0"),
    ],
)
def test_the_reason_is_named(node, reason):
    inputs = "float[4, 4, 4] x, uint8[4, 1, 8] levels, float[4] scales"
    with pytest.raises(ad.NotDifferentiableError, match=reason):
        ad.grad(parse(f"g ({inputs}) => (float[] y) {{ y = com.microsoft.{node} }}"), wrt=["x"])


def test_experts_in_float16_must_say_how_they_are_laid_out():
    inputs = "float16[4, 4] x, uint8[4, 4, 2] levels, float16[4, 4] scales"
    node = 'QMoE<normalize_routing_weights = 1%s>(x, x, levels, scales, "", levels, scales)'
    graph = f"g ({inputs}) => (float16[4, 4] y) {{ y = com.microsoft.{node} }}"
    with pytest.raises(ad.NotDifferentiableError, match="laid out for CUDA"):
        ad.grad(parse(graph % ""), wrt=["x"])
    assert ad.grad(parse(graph % ", weights_prepacked = 0"), wrt=["x"]).graph.output[-1].name == "x_grad"


def test_the_scores_of_attention_are_differentiable():
    """onnxruntime cannot infer their type, so this is no row of the table of cases."""
    node = "y, k, v, scores = com.microsoft.MultiHeadAttention<num_heads = 2, scale = 0.3>(x, x, x)"
    ad.verify(parse(f"g (float[2, 3, 4] x) => (float[2, 2, 3, 3] scores) {{ {node} }}")).raise_for_failure()
