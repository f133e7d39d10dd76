// The widest vectors of this processor.
#pragma once

#if __AVX512F__
#define LANES 16
#define INTERLEAVED(k) k, k + 16, k + 1, k + 17, k + 2, k + 18, k + 3, k + 19, \
                       k + 4, k + 20, k + 5, k + 21, k + 6, k + 22, k + 7, k + 23
#elif __AVX2__
#define LANES 8
#define INTERLEAVED(k) k, k + 8, k + 1, k + 9, k + 2, k + 10, k + 3, k + 11
#else
#define LANES 4
#define INTERLEAVED(k) k, k + 4, k + 1, k + 5
#endif

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4)));

enum { LINE = 16 };  // Floats in a cache line

// These touch only the first `count` lanes in memory. The others are loaded as zeros.
#if LANES == 16
#define MASK(count) (count >= LANES ? 0xffff : (1 << count) - 1)
INLINE Vector load(const float *x, Size count) { return __builtin_ia32_loadups512_mask(x, (Vector){0}, MASK(count)); }
INLINE void store(float *y, Vector x, Size count) { __builtin_ia32_storeups512_mask(y, x, MASK(count)); }
#else
INLINE Vector load(const float *x, Size count) {
    if (count >= LANES) return *(Vector *)x;
    Vector y = {0};
    UNROLLED EACH(k, LANES) if (k < count) y[k] = x[k];
    return y;
}

INLINE void store(float *y, Vector x, Size count) {
    if (count >= LANES) *(Vector *)y = x;
    else UNROLLED EACH(k, LANES) if (k < count) y[k] = x[k];
}
#endif

INLINE void transpose_square(Vector rows[LANES]) {
    UNROLLED for (int round = 1; round < LANES; round *= 2) {
        Vector next[LANES];
        UNROLLED EACH(i, LANES / 2) {
            next[2 * i] = __builtin_shufflevector(rows[i], rows[i + LANES / 2], INTERLEAVED(0));
            next[2 * i + 1] = __builtin_shufflevector(rows[i], rows[i + LANES / 2], INTERLEAVED(LANES / 2));
        }
        UNROLLED EACH(i, LANES) rows[i] = next[i];
    }
}

INLINE float sum_lanes(Vector x) {
    UNROLLED for (int count = LANES; count > 1; count /= 2)
        x = __builtin_shufflevector(x, x, INTERLEAVED(0)) + __builtin_shufflevector(x, x, INTERLEAVED(LANES / 2));
    return x[0];
}

static void add_rows(float *y, const float *x, Size rows, Size columns) {
    STRIDE(j, columns, LANES) {
        Vector total = {0};
        ROLLED EACH(i, rows) total += load(x + i * columns + j, columns - j);
        store(y + j, total, columns - j);
    }
}
