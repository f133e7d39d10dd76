// Transpose, as copies of matrices.
#include "strides.c"

enum { ELEMENTS_IN_COPY = 1 << 14 };

// The views are the result's and the source's. A task copies several matrices, or `rows` by `columns` of one.
typedef struct { View views[2]; Size rows, columns, matrices_in_task, matrices; } Copies;

static void copy_share(void *argument, size_t task) {
    const Copies *s = argument;
    const View *y = s->views, *x = y + 1;
    Size down = parts_of(y->shape[ROWS], s->rows), across = parts_of(y->shape[COLUMNS], s->columns);
    Size i = task / across % down * s->rows, j = task % across * s->columns;
    Size first = task / across / down * s->matrices_in_task;
    Size rows = least(s->rows, y->shape[ROWS] - i), columns = least(s->columns, y->shape[COLUMNS] - j);
    for (Size number = first; number < least(first + s->matrices_in_task, s->matrices); number++)
        copy_matrix(from(matrix_of(y, y, number), i, j), from(matrix_of(x, y, number), i, j), rows, columns);
}

static Status transpose(Call *call, Order result, Order source) {
    Copies s;
    View *y = s.views, *x = y + 1;
    *y = *x = viewed(&call->tensors[0], source);
    TRY(allocate_viewed(call, y, result));
    if (!(count_matrices(y) * y->shape[ROWS] * y->shape[COLUMNS])) return 0;
    for (int k = ROWS; k >= 0; k--) merge_axes(y, 2, k, COLUMNS);
    // The rows are along the source's nearest other axis, so that both sides are touched in long runs.
    for (int k = ROWS - 1; k >= 0; k--)
        if (y->shape[k] > 1 && (y->shape[ROWS] == 1 || x->strides[k] < x->strides[ROWS]))
            swap_axes(y, k, ROWS), swap_axes(x, k, ROWS);
    for (int k = ROWS - 1; k >= 0; k--) merge_axes(y, 2, k, ROWS);
    Size rows = y->shape[ROWS], columns = y->shape[COLUMNS];
    s.rows = rounded_up(even_share(rows, ELEMENTS_IN_COPY / least(columns, 128)), LANES);
    s.columns = rounded_up(even_share(columns, ELEMENTS_IN_COPY / least(rows, 128)), LANES);
    s.matrices = count_matrices(y), s.matrices_in_task = parts_of(ELEMENTS_IN_COPY, rows * columns);
    Size tasks = parts_of(s.matrices, s.matrices_in_task) * parts_of(rows, s.rows) * parts_of(columns, s.columns);
    return in_parallel(call, copy_share, tasks, &s);
}
