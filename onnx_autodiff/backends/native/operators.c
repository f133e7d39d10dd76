// Kernels as onnxruntime's custom operators. Its wheels hold no header, but the table of its C functions only ever
// grows at the end, so the few that we call are found by their places in it.

typedef __SIZE_TYPE__ size_t;
typedef long long Size;
typedef void *Status;  // Null for success

#define INLINE static inline __attribute__((always_inline))
#define EACH(i, count) for (__typeof__(+(count)) i = 0; i < (count); i++)
#define STRIDE(i, count, step) for (Size i = 0; i < (count); i += (step))
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("clang loop unroll(disable) vectorize(disable)")
#define TRY(call) do { Status status = (call); if (status) return status; } while (0)
#define ORT(function, ...) ((Status (*)(PARAMETERS_##function))api[function])(__VA_ARGS__)

enum { API_VERSION = 17, OPERATOR_VERSION = 16, INVALID_ARGUMENT = 2, MOST_AXES = 8, MOST_TENSORS = 24 };
enum Function {
    CreateStatus = 0,
    CreateCustomOpDomain = 26,
    CustomOpDomain_Add = 27,
    AddCustomOpDomain = 28,
    GetTensorMutableData = 51,
    GetDimensionsCount = 61,
    GetDimensions = 62,
    GetTensorTypeAndShape = 65,
    AllocatorAlloc = 75,
    AllocatorFree = 76,
    KernelContext_GetInput = 90,
    KernelContext_GetOutput = 91,
    ReleaseTensorTypeAndShapeInfo = 99,
    ReleaseAllocator = 132,
    GetTensorMemoryInfo = 194,
    KernelContext_GetAllocator = 253,
    KernelContext_ParallelFor = 274,
};
#define PARAMETERS_CreateStatus int, const char *
#define PARAMETERS_CreateCustomOpDomain const char *, void **
#define PARAMETERS_CustomOpDomain_Add void *, const void *
#define PARAMETERS_AddCustomOpDomain void *, void *
#define PARAMETERS_GetTensorMutableData void *, void **
#define PARAMETERS_GetDimensionsCount void *, size_t *
#define PARAMETERS_GetDimensions void *, Size *, size_t
#define PARAMETERS_GetTensorTypeAndShape void *, void **
#define PARAMETERS_AllocatorAlloc void *, size_t, void **
#define PARAMETERS_AllocatorFree void *, void *
#define PARAMETERS_KernelContext_GetInput void *, size_t, void **
#define PARAMETERS_KernelContext_GetOutput void *, size_t, const Size *, size_t, void **
#define PARAMETERS_ReleaseTensorTypeAndShapeInfo void *
#define PARAMETERS_ReleaseAllocator void *
#define PARAMETERS_GetTensorMemoryInfo void *, void **
#define PARAMETERS_KernelContext_GetAllocator void *, void *, void **
#define PARAMETERS_KernelContext_ParallelFor void *, void (*)(void *, size_t), size_t, size_t, void *

static void *const *api;

INLINE Size least(Size a, Size b) { return a < b ? a : b; }
INLINE Size parts_of(Size total, Size part) { return (total + part - 1) / part; }
INLINE Size rounded_up(Size n, Size unit) { return parts_of(n, unit) * unit; }

// The size of equal parts of `total` that are at most about `most`
INLINE Size even_share(Size total, Size most) { return total ? parts_of(total, parts_of(total, most)) : 1; }

typedef struct { void *data; size_t rank; Size shape[MOST_AXES]; } Tensor;
typedef struct { int type, bytes, rank; } Port;  // The rank is -1 if any will do.
typedef struct Call Call;

typedef struct {
    struct { unsigned version; void *methods[18]; } custom_op;
    const char *name;
    Status (*compute)(Call *);
    int inputs, outputs;
    const Port *ports;
} Kernel;

struct Call {
    const Kernel *kernel;
    void *context, *allocator, *borrowed[2];
    Tensor tensors[MOST_TENSORS];  // The inputs, and then the outputs. A kernel with more reads its own.
};

static Status require(int condition, const char *fault) {
    return condition ? 0 : ORT(CreateStatus, INVALID_ARGUMENT, fault);
}

static Status read_input(Call *call, int index, Tensor *x) {
    void *value, *facts;
    TRY(ORT(KernelContext_GetInput, call->context, index, &value));
    TRY(ORT(GetTensorMutableData, value, &x->data));
    TRY(ORT(GetTensorTypeAndShape, value, &facts));
    ORT(GetDimensionsCount, facts, &x->rank);
    ORT(GetDimensions, facts, x->shape, x->rank < MOST_AXES ? x->rank : MOST_AXES);
    ORT(ReleaseTensorTypeAndShapeInfo, facts);
    int rank = call->kernel->ports[index].rank;
    return require(x->rank <= MOST_AXES && (rank < 0 || x->rank == rank), "a value has an unexpected rank");
}

static Status allocate(Call *call, int output, size_t rank, const Size *shape) {
    void *value;
    TRY(ORT(KernelContext_GetOutput, call->context, output, shape, rank, &value));
    return ORT(GetTensorMutableData, value, &call->tensors[call->kernel->inputs + output].data);
}

// Room from the session's arena, until the kernel returns. A kernel may ask twice.
static Status borrow(Call *call, Size count, float **room) {
    void *value, *memory;
    TRY(ORT(KernelContext_GetInput, call->context, 0, &value));
    TRY(ORT(GetTensorMemoryInfo, value, &memory));
    if (!call->allocator) TRY(ORT(KernelContext_GetAllocator, call->context, memory, &call->allocator));
    TRY(ORT(AllocatorAlloc, call->allocator, count * sizeof(float), &value));
    *room = call->borrowed[call->borrowed[0] != 0] = value;
    return 0;
}

typedef void Task(void *argument, size_t number);

// Each task writes its own elements, so a result does not depend on the number of threads.
static Status in_parallel(Call *call, Task *task, Size tasks, void *argument) {
    if (tasks == 1) task(argument, 0);
    return tasks > 1 ? ORT(KernelContext_ParallelFor, call->context, task, tasks, 0, argument) : 0;
}

typedef void Job(void *argument, Size number, float *room);
typedef struct { Job *job; void *argument; Size jobs, tasks, room; float *rooms; } Jobs;

static void run_jobs(void *argument, size_t task) {
    const Jobs *s = argument;
    for (Size k = s->jobs * task / s->tasks; k < s->jobs * (task + 1) / s->tasks; k++)
        s->job(s->argument, k, s->rooms + task * s->room);
}

// For jobs that need room to work in. Each thread takes its share of them, in a room of its own.
static Status in_rooms(Call *call, Job *job, Size jobs, Size threads, Size room, void *argument) {
    Jobs s = {job, argument, jobs, least(jobs, threads), room};
    if (jobs) TRY(borrow(call, s.tasks * room, &s.rooms));
    return in_parallel(call, run_jobs, s.tasks, &s);
}

static Status compute(const Kernel *kernel, void *context) {
    Call call;
    call.kernel = kernel, call.context = context, call.allocator = call.borrowed[0] = call.borrowed[1] = 0;
    if (kernel->inputs < MOST_TENSORS) EACH(index, kernel->inputs) TRY(read_input(&call, index, &call.tensors[index]));
    Status outcome = kernel->compute(&call);
    EACH(k, 2) if (call.borrowed[k]) ORT(AllocatorFree, call.allocator, call.borrowed[k]);
    if (call.allocator) ORT(ReleaseAllocator, call.allocator);
    return outcome;
}

static Status create(Kernel *kernel, void *api, void *info, Kernel **state) { *state = kernel; return 0; }
static const char *name(Kernel *kernel) { return kernel->name; }
static int input_type(Kernel *kernel, size_t index) { return kernel->ports[index].type; }
static int output_type(Kernel *kernel, size_t index) { return kernel->ports[kernel->inputs + index].type; }
static size_t inputs(Kernel *kernel) { return kernel->inputs; }
static size_t outputs(Kernel *kernel) { return kernel->outputs; }
static size_t usual(void) { return 0; }  // For each setting, 0 is the default.

// In the order of OrtCustomOp's members
#define CUSTOM_OP {OPERATOR_VERSION, {0, name, usual, input_type, inputs, output_type, outputs, 0, usual, \
                                      usual, usual, usual, usual, usual, usual, usual, create, compute}}

static Status register_kernels(void *options, void *const *(**get_api)(unsigned), const char *domain_name,
                               const Kernel *kernels, int count) {
    void *domain;
    api = (*get_api)(API_VERSION);
    TRY(ORT(CreateCustomOpDomain, domain_name, &domain));
    for (int index = 0; index < count; index++) TRY(ORT(CustomOpDomain_Add, domain, &kernels[index]));
    return ORT(AddCustomOpDomain, options, domain);
}
