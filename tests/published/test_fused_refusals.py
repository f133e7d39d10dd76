"""A fused node that is damaged, or that uses an option which its expansion does not know, is refused."""

import pytest

import onnx_autodiff as ad
from tests.support.models import parse


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        ("BiasGelu<novel = 1>(x, x)", "its attribute novel is not supported"),
        ("QuickGelu(x, x)", "its optional input 1, 'x', is not supported"),
        ('SkipLayerNormalization(x, "", x)', "it lacks its input 1"),
        ("MultiHeadAttention<num_heads = 0>(x, x, x)", "num_heads is 0"),
        ("MultiHeadAttention<num_heads = 2>(x)", "packed into another input"),
        ("Attention<num_heads = 2, do_rotary = 1>(x, x)", "it sets do_rotary"),
        ('FusedConv<activation = "Novel">(x, x)', "its activation Novel"),
        ("MatMulNBits<K = 4, N = 4, block_size = 0>(x, x, x)", "block_size is 0"),
    ],
)
def test_the_reason_is_named(node, reason):
    with pytest.raises(ad.NotDifferentiableError, match=reason):
        ad.grad(parse(f"g (float[4, 4, 4] x) => (float[] y) {{ y = com.microsoft.{node} }}"))
