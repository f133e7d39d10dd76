// Matrices of any strides, and copying them.
#pragma once
#include "vectors.c"

typedef struct { float *data; Size down, across; } Matrix;  // The strides are in elements.

INLINE float *at(Matrix m, Size row, Size column) { return m.data + row * m.down + column * m.across; }
INLINE Matrix flipped(Matrix m) { return (Matrix){m.data, m.across, m.down}; }

INLINE Matrix from(Matrix m, Size row, Size column) {
    return (Matrix){m.data ? at(m, row, column) : 0, m.down, m.across};
}

INLINE void copy_rows(Matrix to, Matrix m, Size rows, Size columns) {
    Size whole = columns / LANES * LANES;
    ROLLED EACH(i, rows) {
        float *y = at(to, i, 0), *x = at(m, i, 0);
        STRIDE(j, whole, LANES) store(y + j, load(x + j, LANES), LANES);
        if (columns > whole) store(y + whole, load(x + whole, columns - whole), columns - whole);
    }
}

INLINE void copy_square_of_columns(Matrix to, Matrix m, Size rows, Size columns) {
    Vector square[LANES];
    UNROLLED EACH(j, LANES) square[j] = load(m.data + least(j, columns - 1) * m.across, rows);
    transpose_square(square);
    UNROLLED EACH(i, LANES) if (i < rows) store(to.data + i * to.down, square[i], columns);
}

// The rows of `to` are contiguous.
static void copy_matrix(Matrix to, Matrix m, Size rows, Size columns) {
    if (m.across == 1) copy_rows(to, m, rows, columns);
    else if (m.down != 1) EACH(i, rows) ROLLED EACH(j, columns) *at(to, i, j) = *at(m, i, j);
    else STRIDE(j, columns, LANES) STRIDE(i, rows, LANES) {
        if (least(rows - i, columns - j) >= LANES) copy_square_of_columns(from(to, i, j), from(m, i, j), LANES, LANES);
        else copy_square_of_columns(from(to, i, j), from(m, i, j), rows - i, columns - j);
    }
}

// A matrix that will soon be read. Its cache lines are asked for a few at a time, between other work.
typedef struct { const float *row; Size rows, columns, down, column, lines_in_turn; } Forecast;

INLINE Forecast forecast(Matrix m, Size rows, Size columns, Size turns) {
    if (rows <= 0 || columns <= 0) return (Forecast){0};
    Forecast f = {m.data, rows, columns, m.down};
    if (m.across != 1) f = (Forecast){m.data, columns, rows, m.across};
    if (f.down == f.columns) f.columns *= f.rows, f.rows = 1;
    f.lines_in_turn = parts_of(f.rows * (parts_of(f.columns, LINE) + 1), turns);
    return f;
}

INLINE void prefetch(Forecast *f) {
    ROLLED for (Size lines = f->lines_in_turn; lines && f->rows; lines--) {
        __builtin_prefetch(f->row + f->column, 0, 2);
        if ((f->column += LINE) >= f->columns + LINE - 1) f->column = 0, f->row += f->down, f->rows--;
    }
}
