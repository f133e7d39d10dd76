// The C library's functions do not vectorize. These are within a few units of float32's last place.
#pragma once

INLINE float clamped(float x, float low, float high) {
    x = low > x ? low : x;
    return high < x ? high : x;
}

INLINE float madd(float a, float b, float c) {
#pragma clang fp contract(on)
    return a * b + c;
}

INLINE float power_of_two(int n) { return (union { unsigned bits; float number; }){(n + 127u) << 23}.number; }

// exp(x) is (1 + the result) * 2 ** *n.
INLINE float reduced_expm1(float x, int *n) {
    union { float number; int bits; } rounded = {madd(x, 0x1.715476p0f, 0x1.8p23f)};
    float whole = rounded.number - 0x1.8p23f, sum = 1.f / 5040;
    float r = madd(whole, 0x1.bd0106p-13f, madd(whole, -0x1.63p-1f, x));  // x - whole * ln 2, in two parts
    *n = (rounded.bits & 0x7fffff) - 0x400000;
    sum = madd(madd(madd(madd(madd(sum, r, 1.f / 720), r, 1.f / 120), r, 1.f / 24), r, 1.f / 6), r, .5f);
    return madd(sum * r, r, r);
}

INLINE float Exp(float x) {
    int n;
    float rest = 1 + reduced_expm1(clamped(x, -105, 89), &n);
    if (x < -104) rest = 0;  // Reaching 0 by underflow is slow on Intel's processors.
    return rest * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
}

INLINE float Sigmoid(float x) {
    int n;
    float rest = reduced_expm1(clamped(-x, -20, 89), &n);  // At the upper end, the power is infinite.
    return 1 / madd(1 + rest, power_of_two(n), 1);
}

INLINE float Tanh(float x) {
    int n;
    float rest = reduced_expm1(clamped(2 * __builtin_fabsf(x), 0, 20), &n);
    float excess = madd(rest, power_of_two(n), power_of_two(n) - 1);
    return __builtin_copysignf(excess / (excess + 2), x);
}

// erf(x) / x, interpolated at Chebyshev's points of 1 / (x * x + 8), for x up to 4
INLINE float Erf(float x) {
    const float terms[] = {-1.06448875e-4f, 2.71659344e-4f, 7.74643326e-4f, -2.57737702e-3f, -4.6440321e-3f,
                           1.67627521e-2f,  8.5419476e-2f,  .177090198f,    .357745916f,     .497661144f};
    float t = 24 / madd(x, x, 8) - 2, sum = -1.877676e-5f;
    _Pragma("unroll") for (int k = 0; k < 10; k++) sum = madd(sum, t, terms[k]);
    return __builtin_fabsf(x) > 3.9f ? __builtin_copysignf(1, x) : clamped(x * sum, -1, 1);
}
