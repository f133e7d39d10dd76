// The update of a step's state, which overwrites its own inputs. The first input says whether to, and is the output.

#ifndef ELEMENTS_FOR_A_THREAD
#define ELEMENTS_FOR_A_THREAD (1 << 15)
#endif
enum { MOST_THREADS = 8 };  // More would only wait for memory.
enum { FLUSH_TO_ZERO = 1 << 15 };

// Each part replaces its share of every tensor. If there are several, a last call with `parts` replaces the scalars.
typedef void Replace(void **operands, int part, int parts);
typedef struct { Replace *replace; void **operands; int flushes, parts; } Update;

// An average that gets no gradient decays into the denormals and stays there, where Intel's processors are slow.
static void update_share(void *argument, size_t part) {
    const Update *s = argument;
#if __SSE__
    unsigned mode = __builtin_ia32_stmxcsr();
    if (s->flushes) __builtin_ia32_ldmxcsr(mode | FLUSH_TO_ZERO);
    s->replace(s->operands, part, s->parts);
    __builtin_ia32_ldmxcsr(mode);
#else
    s->replace(s->operands, part, s->parts);
#endif
}

static Status update(Call *call, Replace *replace, const Size *sizes, int count, Size divisible, int flushes) {
    Tensor applies, x;
    float *room;
    void *output;
    TRY(read_input(call, 0, &applies));
    TRY(ORT(KernelContext_GetOutput, call->context, 0, applies.shape, 0, &output));
    TRY(ORT(GetTensorMutableData, output, &output));
    if (!(*(_Bool *)output = *(_Bool *)applies.data)) return 0;
    TRY(borrow(call, count * sizeof(void *) / sizeof *room, &room));
    Update s = {replace, (void **)room, flushes};
    s.parts = least(1 + divisible / ELEMENTS_FOR_A_THREAD, least(THREADS, MOST_THREADS));
    EACH(k, count) {
        Size size = 1;
        TRY(read_input(call, 1 + k, &x));
        EACH(axis, x.rank) size *= x.shape[axis];
        TRY(require(size == sizes[k], "a gradient has another size than its weight"));
        s.operands[k] = x.data;
    }
    TRY(in_parallel(call, update_share, s.parts, &s));
    if (s.parts > 1) update_share(&s, s.parts);
    return 0;
}
