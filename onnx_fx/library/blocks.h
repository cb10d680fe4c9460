// Many rows times a block of columns that has been staged.

// A task's rows and columns, and the part of the depth that is staged.
typedef struct {
    int64_t batch, first, end, column, columns, k, depth;
} Block;

INLINE Block block_of(const Plan *p, int64_t task) {
    const int64_t column = take(&task, p->columns, p->block_columns), first = take(&task, p->rows, p->block_rows);
    return (Block){task, first, MIN(first + p->block_rows, p->rows), column, MIN(p->block_columns, p->columns - column)};
}

// The bias, if the whole epilogue is a bias for each row and perhaps a clamp, which tiles do themselves.
INLINE const float *plain_bias(const Call *call, float *low, float *high) {
    const Step *step = call->steps;
    if (IS_INTEGER || step->kind != ADD || step->batch_stride || step->row_stride != 1 || step->column_stride) return NULL;
    if ((++step)->kind == CLAMP) *low = step->a, *high = step->b, step++;
    return step->kind == END ? call->operands[0] : NULL;
}

// Add the block's products to the sums, and finish them if it is the last. `next` is fetched meanwhile.
static void multiply_block(const Plan *p, const Call *call, float *scratch, const float *x, const Block b,
                           const float *loose, Upcoming next) {
    const float *staged = scratch + p->staged_at;
    const int64_t pitch = p->pitch, depth = b.depth, whole = in_vectors(b.columns, depth);
    const int64_t width = depth < 128 ? 8 * PANEL : 2 * PANEL, is_last = b.k + depth == p->depth;
    const int64_t turns = parts(b.end - b.first, ROWS) * parts(whole, width);
    const int64_t share = parts(next.runs * parts(next.length, 64), turns);
    float low = -INFINITY, high = INFINITY;
    const float *bias = is_last && whole % LANES == 0 ? plain_bias(call, &low, &high) : NULL;
    const int64_t done = bias ? whole : 0;
    for (int64_t row = b.first, rows; row < b.end; row += rows) {
        rows = strip_rows(b.end - row);
        float *sums = scratch + (depth < p->depth ? (row - b.first) * pitch : 0);
        float *result = call->y + (b.batch * p->rows + row) * p->columns + b.column;
        const float *left = x + row * p->row_stride + b.k;
        for (int64_t j = 0; j < whole; j += width) {
            Strip strip = {depth, left, p->row_stride, staged + panel_start(j, depth), NULL, sums + j, pitch,
                           b.k > 0, is_last ? result + j : NULL, p->columns, NULL, bias ? bias + row : NULL, low, high};
            fetch(&next, share);
            multiply_panels(&strip, rows, MIN(width, whole - j));
        }
        if (whole < b.columns)
            multiply_loose(&(Strip){depth, left, p->row_stride, loose, NULL, sums + whole, pitch, b.k > 0},
                           rows, b.columns - whole);
        if (is_last && done < b.columns)
            finish((Rows){result + done, p->columns}, (Rows){sums + done, pitch}, rows, b.columns - done, call,
                   b.batch, row, b.column + done);
    }
}
