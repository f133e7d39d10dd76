// Sums over the leading and the trailing axes. The input is viewed as [outer, kept, inner].
#include "vectors.c"

enum { TERMS_IN_TASK = 1 << 15, MOST_PARTS = 16, COLUMNS_IN_TASK = 1024, ROWS_AT_ONCE = 8, TERMS_IN_FLOAT = 4096 };

// The sizes alone decide the parts of a long sum, so its rounding does not depend on the number of threads.
// Each term is an element of `x`, times that of `factor` if there is one.
typedef struct { const float *x, *factor; float *sums; Size outer, kept, inner, kept_in_task, parts; } Sums;

INLINE Vector term(const Sums *s, Size at, Size count) {
    return s->factor ? load(s->x + at, count) * load(s->factor + at, count) : load(s->x + at, count);
}

INLINE float sum_run(const Sums *s, Size at, Size count) {
    Vector sums[4] = {0};
    for (; count >= 4 * LANES; count -= 4 * LANES) UNROLLED EACH(k, 4) sums[k] += term(s, at, LANES), at += LANES;
    ROLLED STRIDE(i, count, LANES) sums[0] += term(s, at + i, count - i);
    return sum_lanes(sums[0] + sums[1] + (sums[2] + sums[3]));
}

// Where `inner` is 1, neighbouring sums share a vector.
INLINE void sum_columns(const Sums *s, Size part, Size first, Size count, float *y) {
    Size start = s->outer * part / s->parts, rows = s->outer * (part + 1) / s->parts - start;
    __builtin_memset(y, 0, count * sizeof *y);
    STRIDE(i, rows, ROWS_AT_ONCE) STRIDE(k, count, LANES) {
        Vector total = {0};
        Size at = (start + i) * s->kept + first + k;
        ROLLED EACH(row, least(ROWS_AT_ONCE, rows - i)) total += term(s, at + row * s->kept, count - k);
        store(y + k, load(y + k, count - k) + total, count - k);
    }
}

INLINE void sum_rows(const Sums *s, Size part, Size first, Size count, float *y) {
    Size start = s->inner * part / s->parts, length = s->inner * (part + 1) / s->parts - start;
    EACH(k, count) {
        double total = 0;
        EACH(i, s->outer) STRIDE(j, length, TERMS_IN_FLOAT)
            total += sum_run(s, (i * s->kept + first + k) * s->inner + start + j, least(TERMS_IN_FLOAT, length - j));
        y[k] = total;
    }
}

static void sum_share(void *argument, size_t task) {
    const Sums s = *(Sums *)argument;
    Size part = task % s.parts, first = task / s.parts * s.kept_in_task, count = least(s.kept_in_task, s.kept - first);
    float *y = s.sums + part * s.kept + first;
    if (s.inner == 1) sum_columns(&s, part, first, count, y);
    else sum_rows(&s, part, first, count, y);
}

// The axes from `first` to just before `end` are kept.
static Status sum(Call *call, int first, int end, int keeps_rank, int averages) {
    const Tensor *x = &call->tensors[0], *factor = &call->tensors[call->kernel->inputs - 1];
    Size shape[MOST_AXES], rank = 0;
    Sums s = {x->data, factor == x ? 0 : factor->data, 0, 1, 1, 1};
    ROLLED EACH(a, (int)x->rank) {
        TRY(require(factor->shape[a] == x->shape[a], "the factors of a sum differ in shape"));
        *(a < first ? &s.outer : a < end ? &s.kept : &s.inner) *= x->shape[a];
        if (keeps_rank || (first <= a && a < end)) shape[rank++] = first <= a && a < end ? x->shape[a] : 1;
    }
    TRY(allocate(call, 0, rank, shape));
    if (!s.kept) return 0;
    float *y = call->tensors[call->kernel->inputs].data;
    Size terms = s.outer * s.inner;
    if (s.kept == 1) s.outer = 1, s.inner = terms;
    s.kept_in_task = least(s.kept, s.inner == 1 ? COLUMNS_IN_TASK : parts_of(TERMS_IN_TASK, terms + 1));
    s.parts = least(MOST_PARTS, 1 + terms * s.kept_in_task / (2 * TERMS_IN_TASK));
    s.sums = y;
    if (s.parts > 1) TRY(borrow(call, s.parts * s.kept, &s.sums));
    TRY(in_parallel(call, sum_share, s.parts * parts_of(s.kept, s.kept_in_task), &s));
    if (s.parts > 1) add_rows(y, s.sums, s.parts, s.kept);
    if (averages && terms) ROLLED EACH(k, s.kept) y[k] /= terms;
    return 0;
}
