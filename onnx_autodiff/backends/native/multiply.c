// One matrix product, on one thread.
//
// A block of the right factor is copied into narrow panels, which fit the second-level cache together. A few rows of
// the left factor then meet each panel, and that tile of the result stays in registers.
#pragma once
#include "matrices.c"

enum { TILE_ROWS = 6, TILE_VECTORS = LANES == 16 ? 4 : 2, PANEL = TILE_VECTORS * LANES };
enum { BLOCK = 1 << 16, SHALLOW = 256, DEEP = BLOCK / 64 };  // A block's size, and its depth if it is wide or narrow
enum { BAND_ROWS = 16 * TILE_ROWS, FORECAST_ROWS = 3 * BAND_ROWS, PRODUCT_ROOM = BLOCK + BAND_ROWS * DEEP };

// result = scale * left @ right + addend. The result's rows are contiguous. The addend's are, or repeat one element.
typedef struct { Size rows, columns, depth; Matrix left, right, addend, result; float scale; } Product;

INLINE Product part_of(Product p, Size row, Size rows, Size column, Size columns) {
    p.rows = least(rows, p.rows - row), p.columns = least(columns, p.columns - column);
    p.left = from(p.left, row, 0), p.right = from(p.right, 0, column);
    p.addend = from(p.addend, row, column), p.result = from(p.result, row, column);
    return p;
}

INLINE void multiply_tile(const Product *p, Size column, int rows, int vectors) {
#pragma clang fp contract(fast)
    Vector sums[TILE_ROWS][TILE_VECTORS] = {0};
    const float *left[TILE_ROWS], *right = p->right.data + column * p->depth;
    float *result = p->result.data + column;
    UNROLLED EACH(i, rows) left[i] = at(p->left, least(i, p->rows - 1), 0);
    UNROLLED EACH(i, rows) UNROLLED EACH(j, vectors) {
        __builtin_prefetch(result + i * p->result.down + j * LANES, 1);
        if (p->addend.data) __builtin_prefetch(at(p->addend, i, column + j * LANES));
    }
#pragma unroll 2
    for (Size k = 0, along = 0; k < p->depth; k++, along += p->left.across, right += vectors * LANES)
        UNROLLED EACH(i, rows) UNROLLED EACH(j, vectors) sums[i][j] += left[i][along] * ((Vector *)right)[j];
    Product q = *p;  // The stores below cannot change a copy.
    UNROLLED EACH(i, rows) if (i < rows - 1 || i < q.rows) UNROLLED EACH(j, vectors) {
        Size count = j < vectors - 1 ? LANES : q.columns - column - j * LANES;
        Vector y = sums[i][j] * q.scale;
        if (q.addend.data && q.addend.across) y += load(q.addend.data + i * q.addend.down + column + j * LANES, count);
        else if (q.addend.data) y += q.addend.data[i * q.addend.down];
        store(result + i * q.result.down + j * LANES, y, count);
    }
}

// Each size of a tile gets code of its own.
static __attribute__((noinline)) void multiply_few_rows(const Product *p, Forecast *left, Forecast *right) {
    STRIDE(j, p->columns, PANEL) {
        prefetch(left), prefetch(right);
        Size pairs = parts_of(p->rows, 2), vectors = parts_of(least(p->columns - j, PANEL), LANES);
        UNROLLED for (int r = 1; r <= TILE_ROWS / 2; r++) UNROLLED for (int v = 1; v <= TILE_VECTORS; v++)
            if (r == pairs && v == vectors) multiply_tile(p, j, 2 * r, v);
    }
}

// Whether the right factor needs no copy, as the state of a recurrent layer may not.
INLINE int is_panel(Product p) {
    return p.right.across == 1 && p.right.down == p.columns && p.columns <= PANEL && p.columns % LANES == 0;
}

static void fill_panels(float *panels, Product p) {
    Size stretch = p.right.across == 1 ? 8 : p.depth;  // So that memory is read in long runs
    STRIDE(k, p.depth, stretch) STRIDE(j, p.columns, PANEL) {
        Size rows = least(stretch, p.depth - k), columns = least(PANEL, p.columns - j);
        Size pitch = rounded_up(columns, LANES);
        Matrix panel = {panels + j * p.depth + k * pitch, pitch, 1};
        // The lanes beyond the last column are computed too, and what was left in them might be slow denormals.
        if (pitch > columns) EACH(i, rows) store(at(panel, i, pitch - LANES), (Vector){0}, LANES);
        if (p.right.across == 1 && columns == PANEL) copy_rows(panel, from(p.right, k, j), rows, PANEL);
        else copy_matrix(panel, from(p.right, k, j), rows, columns);
    }
}

static void multiply_block(Product p, Product next, float *panels) {
    float *band = panels + rounded_up(p.columns, LANES) * p.depth;
    Size tiles = BAND_ROWS / TILE_ROWS * parts_of(p.columns, PANEL), late = least(p.rows, FORECAST_ROWS);
    Forecast right = forecast(next.right, next.depth, next.columns, parts_of(tiles * late, BAND_ROWS)), none = {0};
    if (is_panel(p)) panels = p.right.data;
    else fill_panels(panels, p);
    STRIDE(first, p.rows, BAND_ROWS) {
        Product now = part_of(p, first, BAND_ROWS, 0, p.columns);
        Forecast left = none;  // The processor itself keeps ahead of contiguous rows.
        if (p.left.across > BAND_ROWS) {  // Distant columns would evict each other, so they are copied.
            Product then = first + BAND_ROWS < p.rows ? part_of(p, first + BAND_ROWS, BAND_ROWS, 0, p.columns) : next;
            left = forecast(then.left, least(then.rows, BAND_ROWS), then.depth, tiles);
            copy_matrix((Matrix){band, BAND_ROWS, 1}, flipped(now.left), p.depth, now.rows);
            now.left = (Matrix){band, 1, BAND_ROWS};
        }
        STRIDE(i, now.rows, TILE_ROWS) {
            Product few = part_of(now, i, TILE_ROWS, 0, p.columns);
            few.right.data = panels;
            multiply_few_rows(&few, &left, first + i < p.rows - late ? &none : &right);
        }
    }
}

INLINE Product block_of(Product p, Size column, Size columns, Size k, Size depth) {
    p = part_of(p, 0, p.rows, column, columns);
    p.left = from(p.left, 0, k), p.right = from(p.right, k, 0), p.depth = least(depth, p.depth - k);
    if (k) p.addend = p.result;
    return p;
}

// The `whole` decides in what order each sum is taken, so its parts give the same bits however it is divided.
static void multiply_part(Product whole, Size row, Size rows, Size column, Size columns, float *room) {
    Product p = part_of(whole, row, rows, column, columns);
    if (p.rows <= 0 || p.columns <= 0) return;
    Size depth = even_share(p.depth, whole.columns <= PANEL ? DEEP : SHALLOW);
    Size width = rounded_up(even_share(p.columns, BLOCK / depth), PANEL);
    STRIDE(j, p.columns, width) STRIDE(k, p.depth + !p.depth, depth) {
        int is_last = k + depth >= p.depth;
        Product next = block_of(p, is_last ? j + width : j, width, is_last ? 0 : k + depth, depth);
        multiply_block(block_of(p, j, width, k, depth), next, room);
    }
}

INLINE void multiply(Product p, float *room) { multiply_part(p, 0, p.rows, 0, p.columns, room); }
