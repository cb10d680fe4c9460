// How Python calls a kernel: with a plan, which depends only on shapes, and with addresses.

typedef struct {
    int32_t kind;
    float a, b;
    int64_t batch_stride, row_stride, column_stride;
} Step;

typedef struct {
    float *scratch;
    const int32_t *offsets;
    const Step *steps;
    float *y;
    const float *x, *weight;
    const float *operands[];
} Call;

// Take one coordinate off a task's number, and return where its block starts on that axis.
INLINE int64_t take(int64_t *task, int64_t size, int64_t block) {
    int64_t count = parts(size, block), index = *task % count;
    *task /= count;
    return index * block;
}

enum { DONE, GAVE_UP };

// Each thread takes a run of the plan's tasks, and has its own part of the scratch memory.
#define RUN_TASKS(run_task) \
    int status = DONE; \
    if (threads == 1) { /* even a team of one has a cost */ \
        float *scratch = call->scratch; \
        for (int64_t task = 0; task < p->tasks; task++) status |= run_task; \
        return status; \
    } \
    _Pragma("omp parallel for schedule(static) num_threads(threads) reduction(| : status)") \
    for (int64_t task = 0; task < p->tasks; task++) { \
        float *scratch = call->scratch + omp_get_thread_num() * p->scratch; \
        status |= run_task; \
    } \
    return status;

#define KERNEL(name, run_task) int name(const Plan *p, const Call *call, int threads) { RUN_TASKS(run_task) }
