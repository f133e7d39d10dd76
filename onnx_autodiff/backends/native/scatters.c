// ScatterElements that adds. Its inputs are viewed as [slabs, along the axis, inner].

enum { ELEMENTS_IN_PIECE = 1 << 20 };  // A single slab, such as a table of embeddings, is filled by all the threads.

typedef struct {
    const Tensor *tensors;
    const float *start;  // Null for zeros
    Size size, count, inner;
    Size shift;  // What the indices of each slab exceed those of the one before by
    Size slabs;
    _Atomic int is_outside;
} Scatter;

static void fill(const Scatter *s, Size first, Size count) {
    float *y = (float *)s->tensors[3].data + first;
    if (s->start) __builtin_memcpy(y, s->start + first, count * sizeof *y);
    else __builtin_memset(y, 0, count * sizeof *y);
}

static void fill_piece(void *argument, size_t piece) {
    const Scatter *s = argument;
    fill(s, piece * ELEMENTS_IN_PIECE, least(ELEMENTS_IN_PIECE, s->size * s->inner - piece * ELEMENTS_IN_PIECE));
}

static void scatter_slab(void *argument, size_t slab) {
    Scatter *s = argument;
    Size size = s->size, inner = s->inner, count = s->count * inner, written = size * inner, shift = slab * s->shift;
    const Size *indices = (Size *)s->tensors[1].data + slab * count;
    const float *updates = (float *)s->tensors[2].data + slab * count;
    float *restrict y = (float *)s->tensors[3].data + slab * written;
    if (s->slabs > 1) fill(s, slab * written, written);
    for (Size i = 0, j = 0; i < count; i++, j = j + 1 < inner ? j + 1 : 0) {
        Size index = indices[i] < 0 ? indices[i] + size : indices[i] - shift;
        if (index < 0 || index >= size) s->is_outside = 1;
        else y[index * inner + j] += updates[i];
    }
}

static Status scatter(Call *call, Scatter *s, Size slabs, const Size *shape) {
    TRY(allocate(call, 0, call->tensors[2].rank, shape));
    if ((s->slabs = slabs) == 1) TRY(in_parallel(call, fill_piece, parts_of(s->size * s->inner, ELEMENTS_IN_PIECE), s));
    TRY(in_parallel(call, scatter_slab, slabs, s));
    return require(!s->is_outside, "an index is out of range");
}

// If it starts `from_zeros`, the first input has only their shape.
static Status scatter_add(Call *call, int axis, int from_zeros) {
    const Tensor *x = &call->tensors[0], *indices = &call->tensors[1], *updates = &call->tensors[2];
    TRY(require(!from_zeros || x->shape[0] == updates->rank, "the indices do not fit the data"));
    const Size *shape = from_zeros ? x->data : x->shape;
    Scatter s = {call->tensors, from_zeros ? 0 : x->data, shape[axis], indices->shape[axis], 1};
    Size slabs = 1;
    for (int a = 0; a < updates->rank; a++) {
        TRY(require(updates->shape[a] == indices->shape[a], "the indices and the updates differ in shape"));
        TRY(require(a == axis || shape[a] == indices->shape[a], "the indices do not fit the data"));
        if (a != axis) *(a < axis ? &slabs : &s.inner) *= shape[a];
    }
    return scatter(call, &s, slabs, shape);
}

// Into a vector of zeros, at the indices that a MaxPool gave. Those of each example lie in its own part of the vector.
static Status unpool(Call *call) {
    const Tensor *sizes = &call->tensors[0], *indices = &call->tensors[1];
    Size examples = indices->shape[0], count = 1, *total = sizes->data;
    for (int a = 1; a < indices->rank; a++) count *= indices->shape[a];
    TRY(require(sizes->shape[0] == 1 && call->tensors[2].shape[0] == examples * count, "the sizes do not fit"));
    Size size = examples ? *total / examples : 0;
    TRY(require(size * examples == *total, "the sizes do not fit"));
    return scatter(call, &(Scatter){call->tensors, 0, size, count, 1, size}, examples, total);
}
