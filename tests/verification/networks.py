"""Small networks. Each has a square weight `w` that is used twice, the second time under the name `w_again`."""

import numpy as np

from tests.support.models import parse, random


def _weights(scale, **shapes):
    return {name: scale * random(*shape, seed=index) for index, (name, shape) in enumerate(shapes.items())}


def bert():
    square, vector = (8, 8), (8,)
    return parse(
        """bert (int64[batch, length] input_ids, int64[batch, length] attention_mask) => (float[batch, length, 8] y) {
            w_again = Identity(w)
            words = Gather(table, input_ids)
            x = LayerNormalization(words, gain, shift)
            q = MatMul(x, w)
            keys = MatMul(x, w_key)
            k = Add(keys, key_bias)
            v = MatMul(x, w_value)
            k_t = Transpose<perm = [0, 2, 1]>(k)
            scores = MatMul(q, k_t)
            mask = Cast<to = 1>(attention_mask)
            penalty = Log(mask)
            one = Constant<value_ints = [1]>()
            row = Unsqueeze(penalty, one)
            masked = Add(scores, row)
            attention = Softmax(masked)
            mixed = MatMul(attention, v)
            residual = Add(x, mixed)
            hidden = MatMul(residual, w_again)
            biased = Add(hidden, bias)
            y = Gelu(biased)
        }""",
        gain=np.ones(8, np.float32),
        **_weights(
            0.3, table=(11, 8), shift=vector, w=square, w_key=square, key_bias=vector, w_value=square, bias=vector
        ),
    )


def resnet():
    return parse(
        """resnet (float[batch, 3, height, width] image) => (float[batch, 4] y) {
            w_again = Identity(w)
            a = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(image, stem)
            b = BatchNormalization(a, gain, shift, mean, variance)
            c = Relu(b)
            d = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(c)
            e = Conv<pads = [1, 1, 1, 1]>(d, w)
            f = Relu(e)
            g = Conv<pads = [1, 1, 1, 1]>(f, w_again)
            h = Add(d, g)
            i = Relu(h)
            j = GlobalAveragePool(i)
            y = Flatten(j)
        }""",
        variance=np.full(4, 0.7, np.float32),
        **_weights(0.3, stem=(4, 3, 3, 3), gain=(4,), shift=(4,), mean=(4,), w=(4, 4, 3, 3)),
    )


def loop():
    return parse(
        """loop (float[batch, 4] x, int64 trips) => (float[batch, 4] y) {
            w_again = Identity(w)
            last = Loop(trips, , x) <body = step (int64 i, bool go, float[n, 4] h) => (bool on, float[n, 4] next) {
                on = Identity(go)
                a = Gemm(h, w, bias)
                next = Tanh(a)
            }>
            y = MatMul(last, w_again)
        }""",
        **_weights(0.6, w=(4, 4), bias=(4,)),
    )


def lstm():
    return parse(
        """lstm (float[length, batch, 12] x) => (float[length, 1, batch, 3] y) {
            w_again = Identity(w)
            mixed = MatMul(x, w_again)
            y = LSTM<hidden_size = 3>(mixed, w, r, bias)
        }""",
        **_weights(0.3, w=(1, 12, 12), r=(1, 12, 3), bias=(1, 24)),
    )
