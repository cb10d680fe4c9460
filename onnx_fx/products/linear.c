// Rows times a weight, in three ways. `dense.py` chooses among them.

static Upcoming upcoming(const Plan *p, const float *weight, int64_t k, int64_t column) {
    if (k >= p->depth) k = 0, column += p->block_columns;
    if (column >= p->columns) return (Upcoming){0};
    const char *start = (const char *)(weight + k * p->depth_stride + column * p->column_stride);
    int64_t depth = MIN(p->block_depth, p->depth - k), columns = MIN(p->block_columns, p->columns - column);
    if (p->depth_stride == 1) return (Upcoming){start, columns, p->column_stride * 4, depth * 4};
    return (Upcoming){start, depth, p->depth_stride * 4, columns * 4};
}

// Stage a block of the weight, and multiply many rows with it. A convolution has its pixels for a
// weight, and its filters for rows.
static int linear_task(const Plan *p, const Call *call, float *scratch, int64_t task) {
    const int64_t column = take(&task, p->columns, p->block_columns);
    const int64_t first = take(&task, p->rows, p->block_rows), batch = task;
    const int64_t columns = MIN(p->block_columns, p->columns - column);
    const int64_t end = MIN(first + p->block_rows, p->rows), pitch = p->pitch;
    const float *x = p->is_convolution ? call->weight : call->x;
    const float *weight = (p->is_convolution ? call->x : call->weight) + batch * p->batch_stride;
    float *staged = scratch + p->staged_at;
    for (int64_t k = 0; k < p->depth; k += p->block_depth) {
        const int64_t depth = MIN(p->block_depth, p->depth - k);
        const float *block = weight + k * p->depth_stride + column * p->column_stride;
        stage_panels(staged, block, depth, p->depth_stride, columns, p->column_stride);
        Upcoming next = upcoming(p, weight, k + depth, column);
        const int64_t width = depth < 128 ? 8 * PANEL : 2 * PANEL;
        const int64_t turns = parts(end - first, ROWS) * parts(columns, width);
        const int64_t share = parts(next.runs * parts(next.length, 64), turns);
        for (int64_t row = first, rows; row < end; row += rows) {
            rows = strip_rows(end - row);
            float *sums = scratch + (depth < p->depth ? (row - first) * pitch : 0);
            float *result = call->y + (batch * p->rows + row) * p->columns + column;
            for (int64_t j = 0; j < columns; j += width) {
                Strip strip = {depth, x + row * p->row_stride + k, p->row_stride,
                               staged + panel_start(j, depth), NULL, sums + j, pitch, k > 0,
                               k + depth == p->depth ? result + j : NULL, p->columns};
                fetch(&next, share);
                multiply_panels(&strip, rows, MIN(width, columns - j));
            }
            for (int64_t i = 0; i < rows && k + depth == p->depth; i++)
                finish(result + i * p->columns, sums + i * pitch, columns, call, batch, row + i, column);
        }
    }
    return DONE;
}

KERNEL(linear, linear_task(p, call, scratch, task))

#if !IS_INTEGER
// So many columns are finished together.
enum { FEATURES = 12 * LANES };

// Stage the rows, which are fewer, and read the weight where it lies. The sums come out transposed.
static int transposed_task(const Plan *p, const Call *call, float *sums, int64_t task) {
    const int64_t start = take(&task, p->columns, p->block_columns), first = task * p->block_rows;
    const int64_t end = MIN(start + p->block_columns, p->columns), rows = MIN(p->block_rows, p->rows - first);
    const int64_t pitch = p->pitch, staged_size = panel_start(pitch, p->block_depth);
    float *staged = sums + p->staged_at, turned[8 * FEATURES + GROUP] __attribute__((aligned(64)));
    for (int64_t k = 0, i = 0; k < p->depth; k += p->block_depth, i++)
        stage_panels(staged + i * staged_size, call->x + first * p->row_stride + k,
                     MIN(p->block_depth, p->depth - k), 1, rows, p->row_stride);
    for (int64_t column = start; column < end; column += FEATURES) {
        const int64_t columns = MIN(FEATURES, end - column);
        float *result = call->y + first * p->columns + column;
        Upcoming next = {(const char *)result, rows, 4 * p->columns, 4 * columns};
        const int64_t share = parts(rows * parts(columns, 16), parts(columns, ROWS));
        for (int64_t k = 0, i = 0; k < p->depth; k += p->block_depth, i++)
            for (int64_t j = 0, count; j < columns; j += count) {
                count = strip_rows(columns - j);
                Strip strip = {MIN(p->block_depth, p->depth - k),
                               call->weight + (column + j) * p->column_stride + k, p->column_stride,
                               staged + i * staged_size, NULL, sums + j * pitch, pitch, k > 0};
                if (k + strip.depth == p->depth) fetch(&next, share);
                multiply_panels(&strip, count, rows);
            }
        for (int64_t row = 0; row < rows; row += 8) {
            stage(turned, FEATURES, sums + row, 8, 1, columns, pitch);
            for (int64_t i = row; i < MIN(row + 8, rows); i++)
                finish(result + i * p->columns, turned + (i - row) * FEATURES, columns, call, 0, first + i, column);
        }
    }
    return DONE;
}

KERNEL(transposed, transposed_task(p, call, scratch, task))

// A few rows do not repay staging. They meet four rows of the weight at a time, where those lie.
INLINE void dot_products(const Plan *p, float *sums, int64_t apart, const float *x,
                         const float *const *weight, int rows) {
    Floats partial[3][4];
    UNROLLED(i, rows) EACH partial[i][j] = all(0);
    const int64_t depth = p->depth, row_stride = p->row_stride;
    int64_t k = 0;
    for (; k + LANES <= depth; k += LANES) EACH {
        __builtin_prefetch(weight[j] + k + 512, 0, 2);
        Floats w = load(weight[j] + k);
        UNROLLED(i, rows) partial[i][j] = fused(w, load(x + i * row_stride + k), partial[i][j]);
    }
    UNROLLED(i, rows) EACH {
        float sum = sum_of(partial[i][j]);
        for (int64_t rest = k; rest < depth; rest++) sum += weight[j][rest] * x[i * row_stride + rest];
        sums[i * p->pitch + j * apart] = sum;
    }
}

// The four lie far apart, since memory delivers four streams half as fast again as one.
static int few_rows_task(const Plan *p, const Call *call, float *sums, int64_t task) {
    const int64_t column = task * p->block_columns;
    const int64_t columns = MIN(p->block_columns, p->columns - column), apart = parts(columns, 4);
    for (int64_t i = 0; i < apart; i++) {
        const float *weight[4];
        EACH weight[j] = call->weight + (column + MIN(i + j * apart, columns - 1)) * p->column_stride;
        for (int64_t row = 0; row < p->rows; row += 3) {
            float *to = sums + row * p->pitch + i;
            const float *x = call->x + row * p->row_stride;
            if (p->rows - row == 1) dot_products(p, to, apart, x, weight, 1);
            else if (p->rows - row == 2) dot_products(p, to, apart, x, weight, 2);
            else dot_products(p, to, apart, x, weight, 3);
        }
    }
    for (int64_t row = 0; row < p->rows; row++)
        finish(call->y + row * p->columns + column, sums + row * p->pitch, columns, call, 0, row, column);
    return DONE;
}

KERNEL(few_rows, few_rows_task(p, call, scratch, task))
#endif
