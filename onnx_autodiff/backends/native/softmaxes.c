// Softmax of each row.
#include "functions.c"
#include "vectors.c"

enum { SCORES_IN_TASK = 1 << 13 };

typedef struct { const float *x; float *y; Size rows, columns, rows_in_task; } Softmax;

INLINE float largest(const float *x, Size count) {
    if (count < LANES) { float top = x[0]; ROLLED EACH(i, count) top = x[i] > top ? x[i] : top; return top; }
    Vector top = load(x + count - LANES, LANES);
    STRIDE(i, count - LANES, LANES) top = __builtin_elementwise_max(top, load(x + i, LANES));
    return __builtin_reduce_max(top);
}

static void softmax_share(void *argument, size_t task) {
    const Softmax s = *(Softmax *)argument;
    Size first = task * s.rows_in_task, rows = least(s.rows_in_task, s.rows - first), n = s.columns;
    const float *x = s.x + first * n;
    float *restrict y = s.y + first * n;
    EACH(i, rows) {
        float top = largest(x + i * n, n);
        STRIDE(j, n, LANES) store(y + i * n + j, load(x + i * n + j, n - j) - top, n - j);
    }
#pragma clang loop interleave_count(4)
    EACH(k, rows * n) y[k] = Exp(y[k]);  // In one run, however short the rows are
    EACH(i, rows) {
        Vector total = {0};
        STRIDE(j, n, LANES) total += load(y + i * n + j, n - j);
        float share = 1 / sum_lanes(total);
        STRIDE(j, n, LANES) store(y + i * n + j, load(y + i * n + j, n - j) * share, n - j);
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
