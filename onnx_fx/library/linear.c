// Rows times a weight, in three ways. `dense.py` chooses among them.

static void stage_columns(float *to, const float *from, int64_t depth, int64_t depth_stride, int64_t whole,
                          int64_t columns, int64_t column_stride) {
    stage_panels(to, from, depth, depth_stride, whole, column_stride);
    stage(to + loose_start(whole, depth), parts(depth, LANES) * LANES, from + whole * column_stride,
          columns - whole, column_stride, depth, depth_stride);
}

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
    Block b = block_of(p, task);
    const float *x = p->is_convolution ? call->weight : call->x;
    const float *weight = (p->is_convolution ? call->x : call->weight) + b.batch * p->batch_stride;
    float *staged = scratch + p->staged_at;
    for (; b.k < p->depth; b.k += p->block_depth) {
        b.depth = MIN(p->block_depth, p->depth - b.k);
        const float *from = weight + b.k * p->depth_stride + b.column * p->column_stride;
        const int64_t whole = in_vectors(b.columns, b.depth);
        stage_columns(staged, from, b.depth, p->depth_stride, whole, b.columns, p->column_stride);
        multiply_block(p, call, scratch, x, b, staged + loose_start(whole, b.depth),
                       upcoming(p, weight, b.k + b.depth, b.column));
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
    const int64_t pitch = p->pitch, staged_size = panel_start(pitch + PANEL, p->block_depth);
    const int64_t whole = in_vectors(rows, p->block_depth);
    float *staged = sums + p->staged_at, turned[8 * FEATURES] __attribute__((aligned(64)));
    for (int64_t k = 0, i = 0; k < p->depth; k += p->block_depth, i++)
        stage_columns(staged + i * staged_size, call->x + first * p->row_stride + k,
                      MIN(p->block_depth, p->depth - k), 1, whole, rows, p->row_stride);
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
                multiply_panels(&strip, count, whole);
                strip.right += loose_start(whole, strip.depth), strip.sums += whole;
                if (whole < rows) multiply_loose(&strip, count, rows - whole);
            }
        for (int64_t row = 0; row < rows; row += 8) {
            stage(turned, FEATURES, sums + row, 8, 1, columns, pitch);
            finish((Rows){result + row * p->columns, p->columns}, (Rows){turned, FEATURES}, MIN(8, rows - row),
                   columns, call, 0, first + row, column);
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
    finish((Rows){call->y + column, p->columns}, (Rows){sums, p->pitch}, p->rows, columns, call, 0, 0, column);
    return DONE;
}

KERNEL(few_rows, few_rows_task(p, call, scratch, task))
#endif
