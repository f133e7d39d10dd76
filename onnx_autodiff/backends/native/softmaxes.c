// Softmax of each row.
#include "functions.c"
#include "vectors.c"

enum { SCORES_IN_TASK = 1 << 14, SCORES_AT_ONCE = 1 << 10 };

typedef struct { const float *x; float *y; Size rows, columns, rows_in_task; } Softmax;

INLINE void subtract_largest(float *y, const float *x, Size count) {
    Size whole = (count - 1) / LANES * LANES;
    float top = x[0];
    if (whole) {
        Vector tops = load(x + count - LANES, LANES);
        ROLLED STRIDE(i, whole, LANES) tops = __builtin_elementwise_max(tops, load(x + i, LANES));
        top = __builtin_reduce_max(tops);
    } else ROLLED EACH(i, count) top = x[i] > top ? x[i] : top;
    ROLLED STRIDE(i, whole, LANES) store(y + i, load(x + i, LANES) - top, LANES);
    store(y + whole, load(x + whole, count - whole) - top, count - whole);
}

// The results are 2 ** 64 times too large, which cancels, and keeps them from underflowing.
INLINE void exponentiate(float *y, Size count) {
#pragma clang loop vectorize_width(LANES) interleave_count(4)
    EACH(i, count) {
        int n;
        float rest = 1 + reduced_expm1(y[i], &n);
        y[i] = y[i] < -104 ? 0 : rest * power_of_two(n + 64);
    }
}

INLINE void divide_by_sum(float *y, Size count) {
    Size whole = (count - 1) / LANES * LANES;
    Vector last = load(y + whole, count - whole), total = last;
    ROLLED STRIDE(i, whole, LANES) total += load(y + i, LANES);
    float share = 1 / sum_lanes(total);
    ROLLED STRIDE(i, whole, LANES) store(y + i, load(y + i, LANES) * share, LANES);
    store(y + whole, last * share, count - whole);
}

static void softmax_share(void *argument, size_t task) {
    const Softmax s = *(Softmax *)argument;
    Size n = s.columns, end = least((task + 1) * s.rows_in_task, s.rows), at_once = parts_of(SCORES_AT_ONCE, n);
    for (Size first = task * s.rows_in_task, rows; (rows = least(at_once, end - first)); first += rows) {
        ROLLED EACH(i, rows) subtract_largest(s.y + (first + i) * n, s.x + (first + i) * n, n);
        exponentiate(s.y + first * n, rows * n);
        ROLLED EACH(i, rows) divide_by_sum(s.y + (first + i) * n, n);
    }
}

static Status softmax(Call *call) {
    const Tensor *x = &call->tensors[0];
    TRY(allocate(call, 0, x->rank, x->shape));
    Softmax s = {x->data, call->tensors[1].data, 1, x->shape[x->rank - 1]};
    EACH(axis, x->rank - 1) s.rows *= x->shape[axis];
    if (!s.columns) return 0;
    s.rows_in_task = parts_of(SCORES_IN_TASK, s.columns);
    return in_parallel(call, softmax_share, parts_of(s.rows, s.rows_in_task), &s);
}
