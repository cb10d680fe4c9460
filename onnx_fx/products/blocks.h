// Many rows times a block of columns that has been staged.

// A task's rows and columns, and the part of the depth that is staged.
typedef struct {
    int64_t batch, first, end, column, columns, k, depth;
} Block;

INLINE Block block_of(const Plan *p, int64_t task) {
    const int64_t column = take(&task, p->columns, p->block_columns), first = take(&task, p->rows, p->block_rows);
    return (Block){task, first, MIN(first + p->block_rows, p->rows), column, MIN(p->block_columns, p->columns - column)};
}

// Add the block's products to the sums, and finish them if it is the last. `next` is fetched meanwhile.
static void multiply_block(const Plan *p, const Call *call, float *scratch, const float *x, const Block b,
                           const float *loose, Upcoming next) {
    const float *staged = scratch + p->staged_at;
    const int64_t pitch = p->pitch, depth = b.depth, whole = in_vectors(b.columns, depth);
    const int64_t width = depth < 128 ? 8 * PANEL : 2 * PANEL, is_last = b.k + depth == p->depth;
    const int64_t turns = parts(b.end - b.first, ROWS) * parts(whole, width);
    const int64_t share = parts(next.runs * parts(next.length, 64), turns);
    for (int64_t row = b.first, rows; row < b.end; row += rows) {
        rows = strip_rows(b.end - row);
        float *sums = scratch + (depth < p->depth ? (row - b.first) * pitch : 0);
        float *result = call->y + (b.batch * p->rows + row) * p->columns + b.column;
        const float *left = x + row * p->row_stride + b.k;
        for (int64_t j = 0; j < whole; j += width) {
            Strip strip = {depth, left, p->row_stride, staged + panel_start(j, depth), NULL, sums + j, pitch,
                           b.k > 0, is_last ? result + j : NULL, p->columns};
            fetch(&next, share);
            multiply_panels(&strip, rows, MIN(width, whole - j));
        }
        if (whole < b.columns)
            multiply_loose(&(Strip){depth, left, p->row_stride, loose, NULL, sums + whole, pitch, b.k > 0},
                           rows, b.columns - whole);
        if (is_last)
            finish((Rows){result, p->columns}, (Rows){sums, pitch}, rows, b.columns, call, b.batch, row, b.column);
    }
}
