// Convolutions of small images, and their gradients. Images are [examples, channels, rows, columns].
//
// The windows of a few planes become the columns of a matrix, which stays in the cache for its product.
#include "multiply.c"
#include "windows.c"

enum { UNFOLDED = 1 << 16 };

// Copy a plane's windows to a row for each tap, or else add those rows up into the plane.
INLINE void unfold_plane(Windows w, float *restrict plane, float *restrict taps, float *restrict x, int is_unfolding) {
    if (is_unfolding) deal(w, plane, x, 1);
    else EACH(k, PADDED) x[k] = 0;
    EACH_TAP(nounroll) ROLLED EACH(i, w.rows.count) STRIDE(j, w.columns.count, LANES) {
        float *tap = taps + (a * w.columns.kernel + b) * RESULTS + i * w.columns.count + j;
        Size count = w.columns.count - j;
        if (is_unfolding) store(tap, load(&x[TAPPED], count), count);
        else store(&x[TAPPED], load(&x[TAPPED], count) + load(tap, count), count);
    }
    if (!is_unfolding) deal(w, plane, x, 0);
}

INLINE void unfold(Windows w, float *planes, float *taps, Size count, int is_unfolding) {
    float x[PADDED];
    EACH(k, PADDED) x[k] = 0;
    ROLLED EACH(c, count) unfold_plane(w, planes + c * IMAGE, taps + c * TAPS * RESULTS, x, is_unfolding);
}

typedef void Unfold(float *planes, float *taps, Size count);

// For the filters' gradient, `filters` has room for each example's, with the filters last.
typedef struct {
    Windows w;
    Unfold *unfold;
    enum Factor lacking;
    float *input, *filters, *result, *bias;
    Size channels, count, parts;
} Convolution;

// The parts of an example divide what its result does not sum over.
static void convolve_share(void *argument, Size task, float *room) {
    const Convolution *s = argument;
    Windows w = s->w;
    Size example = task / s->parts, part = task % s->parts, depth = s->channels * TAPS;
    Size divided = s->lacking == RESULT ? s->count : s->channels;
    Size low = divided * part / s->parts, high = divided * (part + 1) / s->parts;
    Size step = even_share(s->channels, UNFOLDED / (TAPS * RESULTS)), end = s->lacking == RESULT ? s->channels : high;
    Matrix taps = {room, RESULTS, 1}, y = {s->result + example * s->count * RESULTS, RESULTS, 1};
    for (Size channel = s->lacking == RESULT ? 0 : low; channel < end; channel += step) {
        Size channels = least(step, end - channel), rows = channels * TAPS;
        float *planes = s->input + (example * s->channels + channel) * IMAGE;
        Matrix filters = {s->filters + channel * TAPS, depth, 1}, addend = channel ? y : (Matrix){s->bias, 1, 0};
        Matrix own = {s->filters + (example * depth + channel * TAPS) * s->count, s->count, 1};
        float *rest = room + rounded_up(rows * RESULTS, LINE);
        Product forms[] = {
            [INPUT] = {rows, RESULTS, s->count, flipped(filters), y, {0}, taps, 1},
            [FILTERS] = {rows, s->count, RESULTS, taps, flipped(y), {0}, own, 1},
            [RESULT] = {s->count, RESULTS, rows, filters, taps, addend, y, 1},
        };
        if (s->lacking != INPUT) s->unfold(planes, taps.data, channels);
        multiply(s->lacking == RESULT ? part_of(forms[RESULT], low, high - low, 0, RESULTS) : forms[s->lacking], rest);
        if (s->lacking == INPUT) s->unfold(planes, taps.data, channels);
    }
}

static Status convolve(Call *call, Unfold *unfold, Windows w, enum Factor lacking) {
    const Tensor *operands = call->tensors, *bias = call->kernel->inputs > 2 ? &operands[2] : 0;
    Size examples = operands[lacking == INPUT].shape[0];
    Size channels = operands[0].shape[1], count = operands[lacking != INPUT].shape[lacking == FILTERS];
    Tensor factors[] = {
        {0, 4, {examples, channels, w.rows.size, w.columns.size}},
        {0, 4, {count, channels, w.rows.kernel, w.columns.kernel}},
        {0, 4, {examples, count, w.rows.count, w.columns.count}},
    };
    TRY(require(channels && (!bias || bias->shape[0] == count), "a convolution's sizes do not fit"));
    TRY(bind_factors(call, factors, lacking));
    Convolution s = {w, unfold, lacking, factors[INPUT].data, factors[FILTERS].data, factors[RESULT].data,
                     bias ? bias->data : 0, channels, count, examples ? parts_of(THREADS, examples) : 1};
    Size depth = channels * TAPS;
    if (lacking == FILTERS) TRY(borrow(call, (examples + !examples) * depth * count, &s.filters));
    TRY(in_rooms(call, convolve_share, examples * s.parts, THREADS, UNFOLDED + PRODUCT_ROOM, &s));
    if (lacking != FILTERS) return 0;
    add_rows(s.filters, s.filters, examples, depth * count);
    copy_matrix((Matrix){factors[FILTERS].data, depth, 1}, (Matrix){s.filters, 1, count}, count, depth);
    return 0;
}
