// ScatterElements that adds. Its inputs are viewed as [outer, along the axis, inner].

typedef struct { Call *call; Size size, count, inner; _Atomic int is_outside; } Scatter;

static void scatter_slab(void *argument, size_t slab) {
    Scatter *s = argument;
    const Tensor *tensors = s->call->tensors;
    Size size = s->size, inner = s->inner, read = slab * s->count * inner, written = slab * size * inner;
    const Size *indices = (Size *)tensors[1].data + read;
    const float *updates = (float *)tensors[2].data + read;
    float *restrict y = (float *)tensors[3].data + written;
    __builtin_memcpy(y, (float *)tensors[0].data + written, size * inner * sizeof *y);
    for (Size i = 0, j = 0, end = s->count * inner; i < end; i++, j = j + 1 < inner ? j + 1 : 0) {
        if (indices[i] < -size || indices[i] >= size) s->is_outside = 1;
        else y[(indices[i] + size * (indices[i] < 0)) * inner + j] += updates[i];
    }
}

static Status scatter_add(Call *call, int axis) {
    const Tensor *x = &call->tensors[0], *indices = &call->tensors[1], *updates = &call->tensors[2];
    Scatter s = {call, x->shape[axis], indices->shape[axis], 1};
    Size outer = 1;
    for (int a = 0; a < x->rank; a++) {
        TRY(require(updates->shape[a] == indices->shape[a], "the indices and the updates differ in shape"));
        TRY(require(a == axis || x->shape[a] == indices->shape[a], "the indices do not fit the data"));
        if (a != axis) *(a < axis ? &outer : &s.inner) *= x->shape[a];
    }
    TRY(allocate(call, 0, x->rank, x->shape));
    TRY(in_parallel(call, scatter_slab, outer, &s));
    return require(!s.is_outside, "an index is out of range");
}
