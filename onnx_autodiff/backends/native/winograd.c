// A 3x3 convolution by Winograd's minimal filtering. A few rows of tiles go through all three stages in the cache.
#include "multiply.c"

enum { TILE_SIDE = 4, SIDE = TILE_SIDE + 2, POINTS = SIDE * SIDE, FEWEST_TILES = 56 };

// Along one axis, a tile `d` and a filter `w` give `results @ ((filters @ w) * (tiles @ d))`.
typedef const float Transform[SIDE][SIDE];
typedef struct { Transform tiles, filters, results; } Transforms;

// A band is one row of tiles in one example. For each point, there is a matrix of filters by channel.
typedef struct {
    float *x, *w, *bias, *y, *filters;
    Size channels, count, height, width, top, left, rows, columns;
    Size bands, bands_in_image, tiles_in_band, bands_at_once, tasks;
} Winograd;

// In place, along both axes, from `from` to `to` elements
INLINE void transform(Vector square[SIDE][SIDE], Transform matrix, int from, int to) {
#pragma clang fp contract(fast)
    Vector half[SIDE][SIDE] = {0};
    UNROLLED EACH(j, from) UNROLLED EACH(i, to) UNROLLED EACH(k, from)
        if (matrix[i][k]) half[i][j] += matrix[i][k] * square[k][j];
    UNROLLED EACH(i, to) UNROLLED EACH(j, to) {
        square[i][j] = (Vector){0};
        UNROLLED EACH(k, from) if (matrix[j][k]) square[i][j] += matrix[j][k] * half[i][k];
    }
}

#define EACH_IN_SQUARE(side) UNROLLED EACH(i, side) UNROLLED EACH(j, side)

// The points' matrices are a line apart, or they would all compete for one place in the cache.
INLINE Size pitch_of(Size rows, Size columns) { return rounded_up(rows * columns, LINE) + LINE; }

INLINE void transform_filters(const Winograd *s, Size channel, Transform matrix) {
    Size pitch = pitch_of(s->channels, s->count);
    STRIDE(f, s->count, LANES) {
        Vector taps[9], square[SIDE][SIDE];
        Matrix by_filter = {s->w + (f * s->channels + channel) * 9, 1, s->channels * 9};
        copy_matrix((Matrix){(float *)taps, LANES, 1}, by_filter, 9, LANES);
        EACH_IN_SQUARE(3) square[i][j] = taps[3 * i + j];
        transform(square, matrix, 3, SIDE);
        EACH_IN_SQUARE(SIDE) store(s->filters + (i * SIDE + j) * pitch + channel * s->count + f, square[i][j], LANES);
    }
}

INLINE void transform_band(const Winograd s, Size band, float *pixels, Matrix points, Transform matrix) {
    Size top = band % s.bands_in_image * TILE_SIDE - s.top;
    Size first = top < 0 ? 0 : top, end = least(top + SIDE, s.height);
    Matrix planes = {s.x + band / s.bands_in_image * s.channels * s.height * s.width, 1, s.height * s.width};
    copy_matrix((Matrix){pixels, s.channels, 1}, from(planes, first * s.width, 0), (end - first) * s.width, s.channels);
    EACH(tile, s.tiles_in_band) STRIDE(c, s.channels, LANES) {
        Vector square[SIDE][SIDE];
        EACH_IN_SQUARE(SIDE) {
            Size row = top + i, column = tile * TILE_SIDE - s.left + j;
            int is_inside = row >= 0 && row < s.height && column >= 0 && column < s.width;
            Size pixel = (row - first) * s.width + column;
            square[i][j] = is_inside ? load(pixels + pixel * s.channels + c, LANES) : (Vector){0};
        }
        transform(square, matrix, SIDE, SIDE);
        EACH_IN_SQUARE(SIDE) store(at(points, i * SIDE + j, tile) + c, square[i][j], LANES);
    }
}

INLINE void restore_band(const Winograd s, Size band, float *pixels, Matrix points, Transform matrix) {
    Size top = band % s.bands_in_image * TILE_SIDE;
    EACH(tile, s.tiles_in_band) STRIDE(f, s.count, LANES) {
        Vector square[SIDE][SIDE], bias = s.bias ? load(s.bias + f, LANES) : (Vector){0};
        EACH_IN_SQUARE(SIDE) square[i][j] = load(at(points, i * SIDE + j, tile) + f, LANES);
        transform(square, matrix, SIDE, TILE_SIDE);
        EACH_IN_SQUARE(TILE_SIDE) if (tile * TILE_SIDE + j < s.columns)
            store(pixels + (i * s.columns + tile * TILE_SIDE + j) * s.count + f, square[i][j] + bias, LANES);
    }
    Matrix planes = {s.y + band / s.bands_in_image * s.count * s.rows * s.columns, s.rows * s.columns, 1};
    Size length = least(TILE_SIDE, s.rows - top) * s.columns;
    copy_matrix(from(planes, 0, top * s.columns), (Matrix){pixels, 1, s.count}, s.count, length);
}

INLINE void filter_bands(const Winograd *s, Size task, float *room, const Transforms *t) {
    Size most = s->bands_at_once * s->tiles_in_band, end = s->bands * (task + 1) / s->tasks;
    Matrix before = {room + PRODUCT_ROOM, pitch_of(most, s->channels), s->channels};  // By point and tile
    Matrix after = {at(before, POINTS, 0), pitch_of(most, s->count), s->count};
    float *pixels = at(after, POINTS, 0);
    for (Size first = s->bands * task / s->tasks, bands; first < end; first += bands) {
        bands = even_share(end - first, s->bands_at_once);
        ROLLED EACH(k, bands) transform_band(*s, first + k, pixels, from(before, 0, k * s->tiles_in_band), t->tiles);
        ROLLED EACH(point, (int)POINTS) {
            Matrix filters = {s->filters + point * pitch_of(s->channels, s->count), s->count, 1};
            Matrix tiles = {at(before, point, 0), s->channels, 1}, products = {at(after, point, 0), s->count, 1};
            Product p = {bands * s->tiles_in_band, s->count, s->channels, tiles, filters, {0}, products, 1};
            multiply(p, room);
        }
        ROLLED EACH(k, bands) restore_band(*s, first + k, pixels, from(after, 0, k * s->tiles_in_band), t->results);
    }
}

// The numbers of channels and of filters are multiples of 16.
static Status winograd(Call *call, Task *filters, Job *bands, Size top, Size left, Size bottom, Size right) {
    const Tensor *x = &call->tensors[0], *w = x + 1, *bias = call->kernel->inputs > 2 ? x + 2 : 0;
    Winograd s = {x->data, w->data, bias ? bias->data : 0, .top = top, .left = left};
    s.count = w->shape[0], s.channels = w->shape[1], s.height = x->shape[2], s.width = x->shape[3];
    s.rows = top + s.height + bottom - 2, s.columns = left + s.width + right - 2;
    TRY(require(x->shape[1] == s.channels && s.rows > 0 && s.columns > 0, "an image has an unexpected size"));
    TRY(require(!bias || bias->shape[0] == s.count, "a convolution's sizes do not fit"));
    s.bands_in_image = parts_of(s.rows, TILE_SIDE), s.tiles_in_band = parts_of(s.columns, TILE_SIDE);
    s.bands = x->shape[0] * s.bands_in_image, s.bands_at_once = parts_of(FEWEST_TILES, s.tiles_in_band);
    s.tasks = least(THREADS, s.bands);
    Size most = s.bands_at_once * s.tiles_in_band, pixels = SIDE * (s.width + s.columns) * (s.channels + s.count);
    Size room = PRODUCT_ROOM + POINTS * (pitch_of(most, s.channels) + pitch_of(most, s.count)) + pixels;
    TRY(allocate(call, 0, 4, (Size[]){x->shape[0], s.count, s.rows, s.columns}));
    TRY(borrow(call, POINTS * pitch_of(s.channels, s.count), &s.filters));
    s.y = x[call->kernel->inputs].data;
    TRY(in_parallel(call, filters, s.channels, &s));
    return in_rooms(call, bands, s.tasks, THREADS, room, &s);
}
