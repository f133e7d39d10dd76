// Reading a tensor with its axes in another order, without a copy.
#pragma once
#include "matrices.c"

// For each axis, the stored tensor's axis, or -1 for a new one of size 1. The axes end at the last place.
typedef struct { int axes[MOST_AXES]; } Order;
typedef struct { float *data; Size shape[MOST_AXES], strides[MOST_AXES]; } View;  // An axis of size 1 has no stride.

enum { ROWS = MOST_AXES - 2, COLUMNS };

static View viewed(const Tensor *x, Order order) {
    View view = {x->data};
    ROLLED EACH(a, MOST_AXES) {
        int axis = order.axes[a];
        view.shape[a] = axis < 0 ? 1 : x->shape[axis];
        view.strides[a] = view.shape[a] != 1;
        ROLLED for (int inner = axis + 1; inner < x->rank; inner++) view.strides[a] *= x->shape[inner];
    }
    return view;
}

static Size count_matrices(const View *view) {
    Size count = 1;
    ROLLED EACH(a, ROWS) count *= view->shape[a];
    return count;
}

// The matrices are numbered by the leading axes of `like`, to which those of `view` broadcast.
static Matrix matrix_of(const View *view, const View *like, Size number) {
    Matrix m = {view->data, view->strides[ROWS], view->strides[COLUMNS]};
    ROLLED for (int a = ROWS - 1; number && m.data; number /= like->shape[a--])
        m.data += number % like->shape[a] * view->strides[a];
    return m;
}

static void swap_axes(View *view, int a, int b) {
    Size size = view->shape[a], stride = view->strides[a];
    view->shape[a] = view->shape[b], view->strides[a] = view->strides[b];
    view->shape[b] = size, view->strides[b] = stride;
}

// Make axis `outer` a part of axis `inner` in all the views, if their strides allow it. The first has the whole shape.
static int merge_axes(View *views, int count, int outer, int inner) {
    Size size = views->shape[inner];
    if (views->shape[outer] == 1) return 1;
    ROLLED EACH(k, count) if (size != 1 && views[k].strides[outer] != size * views[k].strides[inner]) return 0;
    ROLLED EACH(k, count) if (size == 1) views[k].strides[inner] = views[k].strides[outer];
    views->shape[inner] *= views->shape[outer], views->shape[outer] = 1;
    return 1;
}

// Make the first output, of which `view` is a view in this order.
static Status allocate_viewed(Call *call, View *view, Order order) {
    Tensor *y = &call->tensors[call->kernel->inputs];
    y->rank = call->kernel->ports[call->kernel->inputs].rank;
    ROLLED EACH(a, MOST_AXES) if (order.axes[a] >= 0) y->shape[order.axes[a]] = view->shape[a];
    TRY(allocate(call, 0, y->rank, y->shape));
    *view = viewed(y, order);
    return 0;
}
