// MatMul and Gemm, with the Transposes around them and the Add after them.
#include "multiply.c"
#include "strides.c"

enum { FEWEST_SHARED = 1 << 19, STORING = 8 };  // In multiplications: what it costs to share work, or to store a sum
enum { FEW_ROWS = 64, MOST_TURNED = 8192 };
enum { LEFT = 1, RIGHT, ADDEND };  // Among the views, after the result

// Each of the matrices is divided into `down` times `across` parts.
typedef struct { View views[4]; float scale; Size down, across; } Products;

static void multiply_one_part(void *argument, Size job, float *room) {
    const Products *s = argument;
    const View *y = s->views;
    Size number = job / s->across / s->down;
    Product p = {y->shape[ROWS], y->shape[COLUMNS], y[LEFT].shape[COLUMNS], .scale = s->scale};
    p.left = matrix_of(y + LEFT, y, number), p.right = matrix_of(y + RIGHT, y, number);
    p.addend = matrix_of(y + ADDEND, y, number), p.result = matrix_of(y, y, number);
    Size rows = rounded_up(parts_of(p.rows, s->down), 2), columns = rounded_up(parts_of(p.columns, s->across), LANES);
    multiply_part(p, job / s->across % s->down * rows, rows, job % s->across * columns, columns, room);
}

// Copying a part's columns of the right factor takes as long as 24 more rows would, and reading its rows half that.
INLINE Size cost_of_part(const View *y, Size down, Size across) {
    return (parts_of(y->shape[ROWS], down) + 24) * (rounded_up(parts_of(y->shape[COLUMNS], across), LANES) + 12);
}

static Status multiply_all(Call *call, Products *s) {
    const View *y = s->views;
    Size matrices = count_matrices(y), parts = 1;
    Size work = matrices * y->shape[ROWS] * y->shape[COLUMNS] * (y[LEFT].shape[COLUMNS] + STORING);
    if (!work) return 0;
    Size threads = least(THREADS, 1 + work / FEWEST_SHARED);
    while (matrices * parts % threads && matrices * parts < 8 * threads) parts++;  // Until the shares are about even
    s->down = parts, s->across = 1;
    for (Size across = 2; across <= parts; across++)
        if (cost_of_part(y, parts / across, across) < cost_of_part(y, s->down, s->across))
            s->down = parts / across, s->across = across;
    return in_rooms(call, multiply_one_part, matrices * s->down * s->across, threads, PRODUCT_ROOM, s);
}

// To the transposed product
static void turn(View *y) {
    View left = y[LEFT];
    y[LEFT] = y[RIGHT], y[RIGHT] = left;
    ROLLED EACH(k, 4) swap_axes(y + k, ROWS, COLUMNS);
}

// A few rows meet the columns of a large factor, as on a small batch. The result is then the cheaper to transpose.
static int is_faster_turned(const View *y) {
    Size rows = y->shape[ROWS], columns = y->shape[COLUMNS];
    int is_flat = count_matrices(y) == 1 && LANES / 2 <= rows && rows <= FEW_ROWS && FEW_ROWS < columns;
    return is_flat && columns <= MOST_TURNED && y[RIGHT].strides[COLUMNS] > 1 && !y[ADDEND].strides[ROWS];
}

static Status multiply_turned(Call *call, Products *s) {
    View *y = s->views;
    Matrix result = matrix_of(y, y, 0);
    Size rows = y->shape[ROWS], columns = y->shape[COLUMNS];
    turn(y);
    y->strides[ROWS] = rows, y->strides[COLUMNS] = 1;
    TRY(borrow(call, rows * columns, &y->data));
    TRY(multiply_all(call, s));
    copy_matrix(result, flipped(matrix_of(y, y, 0)), rows, columns);
    return 0;
}

static Status product(Call *call, float scale, Order result, Order left, Order right, Order addend) {
    Products s = {.scale = scale};
    View *y = s.views, *a = y + LEFT, *b = y + RIGHT, *c = y + ADDEND;
    *a = viewed(&call->tensors[0], left), *b = viewed(&call->tensors[1], right);
    *c = viewed(call->kernel->inputs > 2 ? &call->tensors[2] : &(Tensor){0}, addend);
    int fits = a->shape[COLUMNS] == b->shape[ROWS];
    ROLLED EACH(k, MOST_AXES) {
        y->shape[k] = k == COLUMNS || (k < ROWS && a->shape[k] == 1) ? b->shape[k] : a->shape[k];
        fits &= k >= ROWS || b->shape[k] == 1 || b->shape[k] == y->shape[k];
        fits &= c->shape[k] == 1 || c->shape[k] == y->shape[k];
    }
    TRY(require(fits, "the sizes of a matrix product do not fit"));
    TRY(allocate_viewed(call, y, result));
    if (y->strides[COLUMNS] > 1) turn(y);
    for (int k = ROWS - 1; k >= 0 && b->shape[k] == 1; k--) {  // Those that share their right factor are one product.
        View stacked[] = {*y, *a, *c};
        if (merge_axes(stacked, 3, k, ROWS)) *y = stacked[0], *a = stacked[1], *c = stacked[2];
    }
    return is_faster_turned(y) ? multiply_turned(call, &s) : multiply_all(call, &s);
}
