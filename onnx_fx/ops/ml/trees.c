// Walk blocks of rows through one tree after another. `forest.py` describes the tables.
//
// The rows of a block take each step together, so that the CPU has many independent loads and no
// branch to guess. A row that has reached its leaf drops out of the list.

#include <math.h>
#include <stdint.h>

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

typedef struct {
    Weight *totals;
    const Input *x;
    const int64_t *roots, *features;
    const Threshold *thresholds;
    const int64_t *successors, *columns;
    const Weight *weights;
    uint64_t rows, inputs, trees, nodes, leaves, votes, depth, width, reduction, threads;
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

int64_t totals(const Forest *f) {
    const uint64_t share = (f->rows + f->threads - 1) / f->threads;
    const uint64_t block = share < BLOCK_ROWS ? share : BLOCK_ROWS;
    int failed = 0;
#pragma omp parallel for num_threads(f->threads) reduction(| : failed)
    for (uint64_t first = 0; first < f->rows; first += block)
        failed |= walk(*f, first, f->rows - first < block ? f->rows - first : block);
    return failed;
}
