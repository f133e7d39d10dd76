// Windows that slide over each plane of an image. Every function is inlined where the sizes are constants.
//
// A plane is first padded, and its columns are dealt into `stride` phases. Then each tap reads whole rows.
#pragma once

typedef struct { int size, count, kernel, stride, before; } Axis;
typedef struct { Axis rows, columns; } Windows;

#define WIDE ((w.columns.count + 7) / 8 * 8)  // A row of results, in whole vectors
#define PITCH (WIDE + (w.columns.size + w.columns.before + w.columns.kernel) / w.columns.stride - w.columns.count + 1)
#define TALL (w.rows.before + w.rows.size + w.rows.kernel)
#define PADDED (TALL * w.columns.stride * PITCH)
#define AT(row, column) (((row) * w.columns.stride + (column) % w.columns.stride) * PITCH + (column) / w.columns.stride)
#define IMAGE (w.rows.size * w.columns.size)
#define RESULTS (w.rows.count * w.columns.count)
#define TAPS (w.rows.kernel * w.columns.kernel)
#define EACH_TAP(manner) _Pragma(#manner) EACH(a, w.rows.kernel) _Pragma(#manner) EACH(b, w.columns.kernel)
#define IN_VECTORS _Pragma("clang loop vectorize_width(8) interleave(disable) unroll(disable)")
#define EACH_WINDOW EACH(i, w.rows.count) IN_VECTORS EACH(j, WIDE)
#define TAPPED (AT(i * w.rows.stride + a, b) + j)

// Copy between a plane and its padded form.
INLINE void deal(Windows w, float *restrict plane, float *restrict padded, int is_padding) {
    _Pragma("nounroll") EACH(row, w.rows.size) EACH(phase, w.columns.stride)
        EACH(k, (w.columns.size - phase + w.columns.stride - 1) / w.columns.stride) {
            float *pixel = &plane[row * w.columns.size + k * w.columns.stride + phase];
            float *copy = &padded[AT(row + w.rows.before, phase + w.columns.before) + k];
            if (is_padding) *copy = *pixel; else *pixel = *copy;
        }
}

static Status require_planes(const Tensor *x, Size rows, Size columns, const Tensor *like) {
    int is_alike = x->shape[0] == like->shape[0] && x->shape[1] == like->shape[1];
    return require(is_alike && x->shape[2] == rows && x->shape[3] == columns, "an image has an unexpected size");
}

// A convolution and its two gradients are one sum of products, of which each lacks another factor.
// The operands come in this order, and the one that is lacking is the output.
enum Factor { INPUT, FILTERS, RESULT };

#define FACTOR(factor) (&call->tensors[(factor) == lacking ? call->kernel->inputs : (factor) - ((factor) > lacking)])

// The `factors` come with the shapes that they must have, and get their data.
static Status bind_factors(Call *call, Tensor factors[3], enum Factor lacking) {
    EACH(k, 3) if (k != lacking) TRY(require_planes(FACTOR(k), factors[k].shape[2], factors[k].shape[3], &factors[k]));
    TRY(allocate(call, 0, 4, factors[lacking].shape));
    EACH(k, 3) factors[k].data = FACTOR(k)->data;
    return 0;
}

// Here images are [channels, examples, rows, columns].
INLINE void depthwise_channel(Call *call, Size channel, Windows w, enum Factor lacking) {
#pragma clang fp contract(fast)
    Size examples = FACTOR(lacking == INPUT ? RESULT : INPUT)->shape[1];
    float (*filter)[w.columns.kernel] = FACTOR(FILTERS)->data, x[PADDED], y[w.rows.count][WIDE];
    float weights[w.rows.kernel][w.columns.kernel], sums[w.rows.kernel][w.columns.kernel][WIDE];
    filter += channel * w.rows.kernel;
    EACH(k, PADDED) x[k] = 0;
    EACH_WINDOW y[i][j] = 0;
    if (lacking == FILTERS) EACH_TAP(nounroll) EACH(j, WIDE) sums[a][b][j] = 0;
    else EACH_TAP(nounroll) weights[a][b] = filter[a][b];
    for (Size plane = channel * examples; plane < (channel + 1) * examples; plane++) {
        float *input = (float *)FACTOR(INPUT)->data + plane * IMAGE;
        float *result = (float *)FACTOR(RESULT)->data + plane * RESULTS;
        if (lacking == INPUT) EACH(k, PADDED) x[k] = 0;
        else deal(w, input, x, 1);
        if (lacking == RESULT) EACH_WINDOW y[i][j] = 0;
        else EACH(i, w.rows.count) EACH(j, w.columns.count) y[i][j] = result[i * w.columns.count + j];
        // Each order of the loops keeps one sum from waiting for the last.
        if (lacking == INPUT) EACH_TAP(nounroll) EACH_WINDOW x[TAPPED] += weights[a][b] * y[i][j];
        if (lacking == FILTERS) EACH_WINDOW EACH_TAP(unroll) sums[a][b][j] += x[TAPPED] * y[i][j];
        if (lacking == RESULT) EACH_WINDOW EACH_TAP(unroll) y[i][j] += x[TAPPED] * weights[a][b];
        if (lacking == INPUT) deal(w, input, x, 0);
        if (lacking == RESULT) EACH(i, w.rows.count) EACH(j, w.columns.count) result[i * w.columns.count + j] = y[i][j];
    }
    if (lacking == FILTERS) EACH_TAP(nounroll) {
        filter[a][b] = 0;
        EACH(j, w.columns.count) filter[a][b] += sums[a][b][j];
    }
}

static Status depthwise(Call *call, Task *task, Windows w, enum Factor lacking) {
    const Tensor *image = FACTOR(lacking == INPUT ? RESULT : INPUT);
    Size channels = image->shape[0], examples = image->shape[1];
    Tensor factors[] = {
        {0, 4, {channels, examples, w.rows.size, w.columns.size}},
        {0, 4, {channels, 1, w.rows.kernel, w.columns.kernel}},
        {0, 4, {channels, examples, w.rows.count, w.columns.count}},
    };
    TRY(bind_factors(call, factors, lacking));
    return in_parallel(call, task, channels, call);
}

// MaxPool with its indices. As in onnxruntime, a window's first element stands until a larger one comes.
INLINE void pool_example(Call *call, Size example, Windows w) {
    Size channels = call->tensors[0].shape[1];
    float x[PADDED], best[w.rows.count][WIDE];
    int starts[w.rows.count][WIDE], places[w.rows.count][WIDE];
    EACH(k, PADDED) x[k] = -__builtin_inff();
    EACH_WINDOW {
        starts[i][j] = (i * w.rows.stride - w.rows.before) * w.columns.size + j * w.columns.stride - w.columns.before;
        best[i][j] = places[i][j] = 0;
    }
    for (Size plane = example * channels; plane < (example + 1) * channels; plane++) {
        deal(w, (float *)call->tensors[0].data + plane * IMAGE, x, 1);
        EACH_TAP(nounroll) EACH_WINDOW {
            int top = w.rows.before - i * w.rows.stride, left = w.columns.before - j * w.columns.stride;
            int wins = ((a == (top > 0 ? top : 0)) & (b == (left > 0 ? left : 0))) | (x[TAPPED] > best[i][j]);
            places[i][j] = wins ? starts[i][j] + a * w.columns.size + b : places[i][j];
            best[i][j] = wins ? x[TAPPED] : best[i][j];
        }
        EACH(i, w.rows.count) EACH(j, w.columns.count) {
            Size at = plane * RESULTS + i * w.columns.count + j;
            ((float *)call->tensors[1].data)[at] = best[i][j];
            ((Size *)call->tensors[2].data)[at] = plane * IMAGE + places[i][j];
        }
    }
}

static Status pool(Call *call, Task *task, Windows w) {
    const Tensor *x = &call->tensors[0];
    TRY(require_planes(x, w.rows.size, w.columns.size, x));
    EACH(k, 2) TRY(allocate(call, k, 4, (Size[]){x->shape[0], x->shape[1], w.rows.count, w.columns.count}));
    return in_parallel(call, task, x->shape[0], call);
}

// A MaxPool whose windows tile the image. Its filters are the ranks of the taps that it chose, as in tiles.py.
INLINE void tile_example(Call *call, Size example, Windows w, enum Factor lacking, float most_taps) {
    Size rows = FACTOR(RESULT)->shape[1] * w.rows.count;
    float (*restrict x)[w.rows.kernel][w.columns.count][w.columns.kernel] = FACTOR(INPUT)->data;
    float (*restrict choice)[w.columns.count] = FACTOR(FILTERS)->data;
    float (*restrict y)[w.columns.count] = FACTOR(RESULT)->data;
    ROLLED for (Size i = example * rows; i < (example + 1) * rows; i++) EACH(j, w.columns.count) {
        float best = -1;
        EACH_TAP(unroll) {
            float rank = -(a * w.columns.kernel + b) / most_taps, score = rank - (x[i][a][j][b] < y[i][j]);
            if (lacking == INPUT) x[i][a][j][b] = y[i][j] * (choice[i][j] == rank);
            else best = score > best ? score : best;
        }
        if (lacking == FILTERS) choice[i][j] = best;
    }
}

static Status tiles(Call *call, Task *task, Windows w, enum Factor lacking) {
    Size examples = FACTOR(RESULT)->shape[0], channels = FACTOR(RESULT)->shape[1];
    Tensor small = {0, 4, {examples, channels, w.rows.count, w.columns.count}};
    TRY(bind_factors(call, (Tensor[]){{0, 4, {examples, channels, w.rows.size, w.columns.size}}, small, small}, lacking));
    return in_parallel(call, task, examples, call);
}
