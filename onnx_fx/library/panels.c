// `a @ b`, where `b` never changes and so has been cut into panels once. The last one is filled up.
#include "tiles.h"

_Static_assert(WIDTH == PANEL, "the weights are packed for vectors of another size");

typedef struct {
    float *y;
    TENSOR(const float, 2) a;  // its rows are contiguous
    TENSOR(const float, 3) b;  // panel, depth, column
    int64_t columns;
} Arguments;

typedef struct {
    Blocks blocks;
    const float *a, *b;
} Plan;

static Upcoming upcoming(const Plan *p, int64_t k, int64_t column) {
    const Blocks *s = &p->blocks;
    if (k >= s->depth) k = 0, column += s->block_columns;
    if (column >= s->columns) return (Upcoming){0};
    return (Upcoming){(const char *)(p->b + column * s->depth + k * PANEL), parts(MIN(s->block_columns, s->columns - column), PANEL),
                      4 * PANEL * s->depth, 4 * PANEL * MIN(s->block_depth, s->depth - k)};
}

static void multiply(const void *plan, const Context *c, float *scratch, int64_t task) {
    const Plan *p = plan;
    const Blocks *s = &p->blocks;
    const Block b = block_of(s, task);
    const int64_t strips = parts(b.end - b.first, ROWS);
    for (int64_t k = 0; k < s->depth; k += s->block_depth) {
        const int64_t depth = MIN(s->block_depth, s->depth - k), is_last = k + depth == s->depth;
        Upcoming next = upcoming(p, k + depth, b.column);
        // One strip reads the panels in their order, which the processor sees by itself.
        const int64_t share = strips > 1 ? parts(depth * PANEL / 16, strips) : 0;
        for (int64_t row = b.first, rows; row < b.end; row += rows) {
            rows = strip_rows(b.end - row);
            float *sums = scratch + (depth < s->depth ? (row - b.first) * s->pitch : 0);
            Strip strip = {depth, p->a + row * s->row_stride + k, s->row_stride, NULL, NULL, NULL, s->pitch, k > 0, NULL, s->columns};
            for (int64_t j = 0; j < b.columns; j += PANEL) {
                strip.right = p->b + (b.column + j) * s->depth + k * PANEL, strip.sums = sums + j;
                strip.destination = is_last ? s->y + row * s->columns + b.column + j : NULL;
                fetch(&next, share);
                multiply_panels(&strip, rows, MIN(PANEL, b.columns - j));
            }
            if (is_last) finish(c, sums, s->pitch, 0, row, rows, b.column, b.columns);
        }
    }
}

int64_t KERNEL(const void *arguments, const Context *c) {
    const Arguments *x = arguments;
    Plan p = {{x->y, x->a.size[0], x->columns, x->a.size[1], x->a.stride[0]}, x->a.data, x->b.data};
    Blocks *s = &p.blocks;
    if (!s->rows) return DONE;
    const int64_t threads = threads_for(c, (double)MAX(s->rows, 4) * s->depth * s->columns);
    plan_blocks(s, threads, 8);
    if (s->rows <= ROWS) s->block_depth = s->depth;
    return run_tasks(multiply, &p, c, block_count(s), s->staged_at, threads);
}
