// Walk blocks of rows through one tree after another. `forest.py` describes the tables.
//
// The rows of a block take each step together, so that the CPU has many independent loads and no
// branch to guess. A row that has reached its leaf drops out of the list.
#include "calls.h"

#if DOUBLE_INPUT
typedef double Input;
#else
typedef float Input;
#endif
#if DOUBLE_THRESHOLDS
typedef double Threshold;
#else
typedef float Threshold;
#endif
#if DOUBLE_WEIGHTS
typedef double Weight;
#else
typedef float Weight;
#endif

enum { BLOCK_ROWS = 512 };
enum { SUM, LEAST, GREATEST };

// All tensors are contiguous, and their sizes fit each other.
typedef struct {
    Weight *y;
    TENSOR(const Input, 2) x;
    TENSOR(const int64_t, 1) roots, features;
    TENSOR(const Threshold, 1) thresholds;
    TENSOR(const int64_t, 1) successors;
    TENSOR(const int64_t, 2) columns;
    TENSOR(const Weight, 2) weights;
    int64_t depth, width, reduction;
} Arguments;

typedef struct {
    Weight *totals;
    const Input *x;
    const int64_t *roots, *features;
    const Threshold *thresholds;
    const int64_t *successors, *columns;
    const Weight *weights;
    uint64_t rows, inputs, trees, nodes, leaves, votes, depth, width, reduction, block;
    int *has_failed;
} Forest;

// Returns 1 if an index is out of range.
static int walk(const Forest f, uint64_t first, uint64_t count) {
    uint64_t at[BLOCK_ROWS];
    uint32_t walking[BLOCK_ROWS];
    const Input *x = f.x + first * f.inputs;
    Weight *totals = f.totals + first * f.width;
    // NaN marks a column that has had no vote.
    for (uint64_t i = 0; i < count * f.width; i++) totals[i] = f.reduction == SUM ? 0 : NAN;
    for (uint64_t tree = 0; tree < f.trees; tree++) {
        for (uint64_t row = 0; row < count; row++) at[row] = f.roots[tree], walking[row] = row;
        for (uint64_t step = 0, left = count; left && step < f.depth; step++) {
            uint64_t kept = 0;
            for (uint64_t i = 0; i < left; i++) {
                const uint64_t row = walking[i], node = at[row];
                if (node >= f.nodes || (uint64_t)f.features[node] >= f.inputs) return 1;
                const Input value = x[row * f.inputs + f.features[node]];
                const Threshold threshold = f.thresholds[node];
                const uint64_t next = f.successors[4 * node + (value >= threshold) + 2 * (value <= threshold)];
                at[row] = next, walking[kept] = row, kept += next >= f.leaves;
            }
            left = kept;
        }
        for (uint64_t row = 0; row < count; row++) {
            if (at[row] >= f.leaves) return 1;
            for (uint64_t vote = at[row] * f.votes; vote < (at[row] + 1) * f.votes; vote++) {
                if ((uint64_t)f.columns[vote] >= f.width) return 1;
                Weight *total = totals + row * f.width + f.columns[vote], weight = f.weights[vote];
                if (f.reduction == SUM) *total += weight;
                else if (!(f.reduction == LEAST ? *total <= weight : *total >= weight)) *total = weight;
            }
        }
    }
    for (uint64_t i = 0; f.reduction != SUM && i < count * f.width; i++)
        if (isnan(totals[i])) totals[i] = 0;
    return 0;
}

static void walk_task(const void *plan, const Context *c, float *scratch, int64_t task) {
    const Forest *f = plan;
    const uint64_t first = task * f->block;
    if (walk(*f, first, MIN(f->block, f->rows - first))) __atomic_store_n(f->has_failed, 1, __ATOMIC_RELAXED);
}

int64_t KERNEL(const void *arguments, const Context *c) {
    const Arguments *a = arguments;
    const int64_t rows = a->x.size[0], trees = a->roots.size[0], threads = threads_for(c, 16. * rows * trees * a->depth);
    if (!rows) return DONE;
    int has_failed = 0;
    const Forest f = {a->y, a->x.data, a->roots.data, a->features.data, a->thresholds.data, a->successors.data,
                      a->columns.data, a->weights.data, rows, a->x.size[1], trees, a->features.size[0], a->columns.size[0],
                      a->columns.size[1], a->depth, a->width, a->reduction, shared_out(rows, BLOCK_ROWS, 1, threads), &has_failed};
    const int64_t wanted = run_tasks(walk_task, &f, c, parts(rows, f.block), 0, threads);
    return has_failed ? INVALID : wanted;
}
