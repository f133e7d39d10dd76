// Broadcasting, for a loop that computes several elementwise nodes at once.
#include "functions.c"

enum { ACCESSES_IN_TASK = 3 << 14 };

// It takes `n` elements in a row of each piece, or the same one `n` times if that `is_repeated`.
typedef void Loop(Size n, char **pieces);

// A tensor, or `size` of its entries along an axis that counts from the end. Those of a Concat come last, in order.
typedef struct { int tensor, is_repeated, axis; Size start, size; } Piece;

typedef struct {
    Loop *loop;
    int count, outer;                       // The axes before `outer` number the runs.
    Size total, run, shape[MOST_AXES];      // A run is what one call of the loop can take.
    Size in_task;
    char *data[MOST_TENSORS];
    Size strides[MOST_TENSORS][MOST_AXES];  // In bytes
    int steps[MOST_TENSORS];                // The same, within a run
} Sweep;

static void sweep_part(void *argument, size_t task) {
    const Sweep *s = argument;
    Size at = task * s->in_task, end = least(at + s->in_task, s->total), within = at % s->run, place[MOST_AXES];
    for (Size axis = s->outer - 1, rest = at / s->run; axis >= 0; rest /= s->shape[axis--])
        place[axis] = rest % s->shape[axis];
    for (; at < end; at += s->run - within, within = 0) {
        char *pieces[MOST_TENSORS];
        EACH(k, s->count) {
            pieces[k] = s->data[k] + within * s->steps[k];
            EACH(axis, s->outer) pieces[k] += place[axis] * s->strides[k][axis];
        }
        s->loop(least(s->run - within, end - at), pieces);
        for (int axis = s->outer - 1; axis >= 0 && ++place[axis] == s->shape[axis]; axis--) place[axis] = 0;
    }
}

// In the shape that the inputs broadcast to, but along the axis on which pieces up to `last` are joined.
static Status allocate_result(Call *call, const Sweep *s, Piece last) {
    Tensor *y = &call->tensors[last.tensor];
    y->rank = call->kernel->ports[last.tensor].rank;
    ROLLED EACH(axis, (int)y->rank) y->shape[axis] = s->shape[MOST_AXES - y->rank + axis];
    if (last.axis) y->shape[y->rank + last.axis] = last.start + last.size;
    return allocate(call, last.tensor - call->kernel->inputs, y->rank, y->shape);
}

static Status locate(Call *call, Sweep *s, int k, Piece piece) {
    const Tensor *x = &call->tensors[piece.tensor];
    Size stride = call->kernel->ports[piece.tensor].bytes, *shape = s->shape + MOST_AXES;
    s->data[k] = x->data, s->steps[k] = piece.is_repeated ? 0 : stride;
    ROLLED for (int axis = -1; axis >= -MOST_AXES; axis--) {
        Size whole = (int)x->rank + axis < 0 ? 1 : x->shape[x->rank + axis], size = whole;
        if (axis == piece.axis) size = piece.size, s->data[k] += piece.start * stride;
        if (shape[axis] == 1) shape[axis] = size;
        int fits = size == shape[axis] || (size == 1 && piece.tensor < call->kernel->inputs);
        TRY(require(fits && (axis != piece.axis || piece.start + size <= whole), "the sizes do not broadcast"));
        s->strides[k][MOST_AXES + axis] = size == 1 ? 0 : stride;
        stride *= whole;
    }
    return 0;
}

// Shapes other than those that the loop was written for only make the runs shorter.
static Status broadcast(Call *call, Loop *loop, const Piece *pieces, int count) {
    int first = MOST_AXES;
    Sweep s;
    s.loop = loop, s.count = count, s.total = s.run = 1;
    EACH(axis, MOST_AXES) s.shape[axis] = 1;
    EACH(k, count) {
        int is_new = pieces[k].tensor >= call->kernel->inputs && !pieces[k].start;
        if (is_new) TRY(allocate_result(call, &s, pieces[pieces[k].axis ? count - 1 : k]));
        TRY(locate(call, &s, k, pieces[k]));
    }
    for (int axis = MOST_AXES - 1, joins = 1; axis >= 0; s.total *= s.shape[axis--]) {
        EACH(k, count) joins &= s.shape[axis] == 1 || s.strides[k][axis] == s.run * s.steps[k];
        if (joins) s.run *= s.shape[axis], first = axis;
    }
    s.outer = 0;
    EACH(axis, first) {  // Axes of size 1 would only cost time.
        EACH(k, count) s.strides[k][s.outer] = s.strides[k][axis];
        s.outer += (s.shape[s.outer] = s.shape[axis]) != 1;
    }
    s.in_task = rounded_up(even_share(s.total, ACCESSES_IN_TASK / count), 64);
    return in_parallel(call, sweep_part, parts_of(s.total, s.in_task), &s);
}
