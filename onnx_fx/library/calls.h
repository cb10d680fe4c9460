// The one way in which a kernel is called, by generated code and by Python.
//
// Its arguments are words: the address of the result, each operand, and then its options. It plans
// its work from their sizes at each call, and keeps nothing between calls.
#pragma once
#include "vectors.h"

#define EXPORTED __attribute__((visibility("default")))
#define TENSOR(type, rank) struct { type *data; int64_t size[rank], stride[rank]; }

// A kernel sees its result as [batch, rows, columns], and hands it over block by block. What takes
// the sums applies the elementwise work that follows, while they are in the nearest cache.
typedef void Epilogue(const int64_t *captured, const void *sums, int64_t pitch, int64_t batch, int64_t row,
                      int64_t rows, int64_t column, int64_t columns);

typedef struct {
    Epilogue *epilogue;  // if null, `captured` has the address and the pitch of a matrix for the sums
    const int64_t *captured;
    char *scratch;
    int64_t room, threads;
} Context;

// A kernel returns one of these, or else the bytes of scratch memory that it needs and lacks.
enum { DONE = 0, INVALID = -1 };
typedef int64_t Kernel(const void *arguments, const Context *);

#ifdef KERNEL
Kernel KERNEL;

#ifdef _OPENMP
int omp_get_thread_num(void);
#else
#define omp_get_thread_num() 0
#endif

// How many floats a kernel may touch beyond the end of a part of its scratch memory.
enum { SLACK = 128 };

INLINE int64_t parts(int64_t count, int64_t size) { return (count + size - 1) / size; }

// The size of the fewest blocks of equal size, up to about `most`, that hold `count`.
static __attribute__((noinline, unused)) int64_t evened(int64_t count, int64_t most, int64_t multiple) {
    return parts(parts(count, parts(count, MAX(most, 1))), multiple) * multiple;
}

// The same, but so that each thread gets as many blocks.
INLINE int64_t shared_out(int64_t count, int64_t most, int64_t multiple, int64_t threads) {
    return evened(count, parts(count, parts(parts(count, MAX(most, 1)), threads) * threads), multiple);
}

// Room for `count` floats in an odd number of cache lines, which spreads rows over all sets of the cache.
INLINE int64_t pitch_of(int64_t count) { return (parts(count, 16) | 1) * 16; }

// Waking the other threads takes about as long as 2^17 multiplications.
INLINE int64_t threads_for(const Context *c, double multiplications) { return multiplications < 1 << 17 ? 1 : c->threads; }

// Take one coordinate off a task's number, and return where its block starts on that axis.
INLINE int64_t next_block(int64_t *task, int64_t size, int64_t block) {
    const int64_t count = parts(size, block), index = *task % count;
    *task /= count;
    return index * block;
}

INLINE void finish(const Context *c, const float *sums, int64_t pitch, int64_t batch, int64_t row, int64_t rows,
                   int64_t column, int64_t columns) {
    if (c->epilogue) return c->epilogue(c->captured, sums, pitch, batch, row, rows, column, columns);
    for (int64_t i = 0; i < rows; i++)
        memcpy((float *)c->captured[0] + (row + i) * c->captured[1] + column, sums + i * pitch, 4 * columns);
}

typedef void Task(const void *plan, const Context *, float *scratch, int64_t task);

// Each thread takes a run of the tasks, and has `floats` of the scratch memory to itself.
static __attribute__((unused)) int64_t run_tasks(Task *run, const void *plan, const Context *c, int64_t tasks,
                                                 int64_t floats, int64_t threads) {
    threads = MIN(threads, tasks), floats = pitch_of(floats);
    if (4 * threads * floats > c->room) return 4 * threads * floats;
    float *scratch = (float *)c->scratch;
    if (threads <= 1) {  // even a team of one has a cost
        for (int64_t task = 0; task < tasks; task++) run(plan, c, scratch, task);
        return DONE;
    }
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t task = 0; task < tasks; task++) run(plan, c, scratch + omp_get_thread_num() * floats, task);
    return DONE;
}

// The context without the first bytes of its scratch memory, which all tasks share.
INLINE Context after(const Context *c, int64_t bytes) {
    return (Context){c->epilogue, c->captured, c->scratch + bytes, c->room - bytes, c->threads};
}
#endif
