// Broadcasting, for a loop that computes several elementwise nodes at once.

enum { ELEMENTS_IN_TASK = 1 << 14 };

// It takes `n` elements in a row of each tensor, or the same one `n` times.
typedef void Loop(Size n, char **tensors);

typedef struct {
    Call *call;
    Loop *loop;
    int outer;                              // The axes before this one number the runs.
    Size total, run, shape[MOST_AXES];      // A run is what one call of the loop can take.
    Size strides[MOST_TENSORS][MOST_AXES];  // In bytes
    int steps[MOST_TENSORS];                // The same, within a run
} Sweep;

static void sweep_part(void *argument, size_t task) {
    const Sweep *s = argument;
    int count = s->call->kernel->inputs + s->call->kernel->outputs;
    Size at = task * ELEMENTS_IN_TASK, end = at + ELEMENTS_IN_TASK < s->total ? at + ELEMENTS_IN_TASK : s->total;
    Size within = at % s->run, place[MOST_AXES];
    for (Size axis = s->outer - 1, rest = at / s->run; axis >= 0; rest /= s->shape[axis--])
        place[axis] = rest % s->shape[axis];
    for (; at < end; at += s->run - within, within = 0) {
        char *tensors[MOST_TENSORS];
        for (int k = 0; k < count; k++) {
            tensors[k] = (char *)s->call->tensors[k].data + within * s->steps[k];
            for (int axis = 0; axis < s->outer; axis++) tensors[k] += place[axis] * s->strides[k][axis];
        }
        s->loop(s->run - within < end - at ? s->run - within : end - at, tensors);
        for (int axis = s->outer - 1; axis >= 0 && ++place[axis] == s->shape[axis]; axis--) place[axis] = 0;
    }
}

// `repeated` has a bit for each input of which the loop reads one element. Other shapes only make the runs shorter.
static Status broadcast(Call *call, Loop *loop, unsigned repeated) {
    const Kernel *kernel = call->kernel;
    int count = kernel->inputs + kernel->outputs, first = MOST_AXES;
    Sweep s;
    s.call = call, s.loop = loop, s.total = s.run = 1;
    for (int axis = 0; axis < MOST_AXES; axis++) s.shape[axis] = 1;
    for (int k = 0; k < count; k++) {
        Port port = kernel->ports[k];
        Size *shape = s.shape + MOST_AXES - port.rank, *own = k < kernel->inputs ? call->tensors[k].shape : shape;
        Size stride = port.bytes;
        for (int axis = port.rank - 1; axis >= port.rank - MOST_AXES; axis--) {
            Size size = axis < 0 ? 1 : own[axis];
            if (shape[axis] == 1) shape[axis] = size;
            TRY(require(size == shape[axis] || (size == 1 && k < kernel->inputs), "the sizes do not broadcast"));
            s.strides[k][MOST_AXES - port.rank + axis] = size == 1 ? 0 : stride;
            stride *= size;
        }
        s.steps[k] = repeated >> k & 1 ? 0 : port.bytes;
        if (k >= kernel->inputs) TRY(allocate(call, k - kernel->inputs, port.rank, shape));
    }
    for (int axis = MOST_AXES - 1, joins = 1; axis >= 0; s.total *= s.shape[axis--]) {
        for (int k = 0; k < count; k++) joins &= s.shape[axis] == 1 || s.strides[k][axis] == s.run * s.steps[k];
        if (joins) s.run *= s.shape[axis], first = axis;
    }
    s.outer = 0;
    for (int axis = 0; axis < first; axis++) {  // Axes of size 1 would only cost time.
        for (int k = 0; k < count; k++) s.strides[k][s.outer] = s.strides[k][axis];
        s.outer += (s.shape[s.outer] = s.shape[axis]) != 1;
    }
    return in_parallel(call, sweep_part, (s.total + ELEMENTS_IN_TASK - 1) / ELEMENTS_IN_TASK, &s);
}

// The C library's functions do not vectorize. These are within a few units of float32's last place.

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
