// Rows times a weight. A task stages a block of the weight, and multiplies many rows with it.

#if HAS_BYTES
typedef uint8_t Weight;

// Pair the rows of a weight of levels, less their zero points, as `levels.c` would.
static void stage_weight(const Plan *plan, const Call *call, float *to, const Weight *from, int64_t k,
                         int64_t depth, int64_t column, int64_t columns) {
    typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
    const Plan own = *plan, *p = &own;
    // Flipping the top bit of a signed level adds 128, so that all levels are read as unsigned.
    const Ints flip = (Ints){0} + (p->is_signed ? 128 : 0);
    const Shorts flips = (Shorts)paired(flip, flip);
    const uint8_t *given = (const uint8_t *)call->operands[0] + column * p->zero_stride;
    Shorts zeros[parts(columns, LANES)];
    for (int64_t j = 0; j < columns; j += LANES) {
        const Ints zero = p->zero_stride ? load_bytes(given + j, columns - j, 0) : (Ints){0} + *given;
        zeros[j / LANES] = (Shorts)paired(zero, zero) ^ flips;
    }
    for (int64_t i = 0; i < depth; i++) {
        // After an odd number of rows, the other operand has a zero for the one repeated here.
        const Weight *low = from + i * p->depth_stride;
        const Weight *high = k + i < p->paired_rows ? low + p->depth * p->depth_stride : low;
        const Shorts *zero = zeros;
        float *panel = to + i * PANEL;
        for (int64_t j = 0; j < columns; j += PANEL, panel += panel_start(PANEL, depth)) {
#define STAGE(v, count) \
    store(panel + v * LANES, (Floats)(((Shorts)(load_bytes(low + j + v * LANES, count, 0) | \
        load_bytes(high + j + v * LANES, count, 0) << 16) ^ flips) - *zero++))
            if (j + PANEL <= columns) UNROLLED(v, PANEL_VECTORS) STAGE(v, LANES);
            else for (int v = 0; j + v * LANES < columns; v++) STAGE(v, columns - j - v * LANES);
        }
    }
}
#else
typedef float Weight;

static void stage_weight(const Plan *p, const Call *call, float *to, const Weight *from, int64_t k,
                         int64_t depth, int64_t column, int64_t columns) {
    stage_panels(to, from, depth, p->depth_stride, columns, p->column_stride);
}
#endif

static Upcoming upcoming(const Plan *p, const Weight *weight, int64_t k, int64_t column) {
    if (k >= p->depth) k = 0, column += p->block_columns;
    if (column >= p->columns) return (Upcoming){0};
    const char *start = (const char *)(weight + k * p->depth_stride + column * p->column_stride);
    int64_t depth = MIN(p->block_depth, p->depth - k), size = sizeof(Weight);
    int64_t columns = MIN(p->block_columns, p->columns - column);
    if (p->depth_stride == 1) return (Upcoming){start, columns, p->column_stride * size, depth * size};
    return (Upcoming){start, depth, p->depth_stride * size, columns * size};
}

static int linear_task(const Plan *p, const Call *call, float *scratch, int64_t task) {
    const int64_t column = take(&task, p->columns, p->block_columns);
    const int64_t first = take(&task, p->rows, p->block_rows), batch = task;
    const int64_t columns = MIN(p->block_columns, p->columns - column);
    const int64_t end = MIN(first + p->block_rows, p->rows), pitch = p->pitch;
    const Weight *weight = (const Weight *)call->weight + batch * p->batch_stride;
    float *staged = scratch + p->staged_at;
    for (int64_t k = 0; k < p->depth; k += p->block_depth) {
        const int64_t depth = MIN(p->block_depth, p->depth - k);
        const Weight *block = weight + k * p->depth_stride + column * p->column_stride;
        stage_weight(p, call, staged, block, k, depth, column, columns);
        Upcoming next = upcoming(p, weight, k + depth, column);
        Upcoming other = next;  // the rows that those are paired with
        other.run += p->depth * p->depth_stride;
        const int64_t width = depth < 128 ? 4 * PANEL : PANEL;
        const int64_t turns = parts(end - first, ROWS) * parts(columns, width);
        const int64_t share = parts(next.runs * parts(next.length, 64), turns);
        for (int64_t row = first, rows; row < end; row += rows) {
            rows = strip_rows(end - row);
            float *sums = scratch + (depth < p->depth ? (row - first) * pitch : 0);
            float *result = call->y + (batch * p->rows + row) * p->columns + column;
            for (int64_t j = 0; j < columns; j += width) {
                Strip strip = {depth, call->x + row * p->row_stride + k, p->row_stride,
                               staged + panel_start(j, depth), NULL, sums + j, pitch, k > 0,
                               k + depth == p->depth ? result + j : NULL, p->columns};
                fetch(&next, share);
                if (HAS_BYTES) fetch(&other, share);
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
// A few rows do not repay staging. They meet four rows of the weight at a time, where those lie.
INLINE void dot_products(const Plan *p, float *sums, const float *x, const float *const *weight,
                         int rows) {
    Floats partial[3][4];
    UNROLLED(i, rows) UNROLLED(j, 4) partial[i][j] = all(0);
    int64_t k = 0;
    for (; k + LANES <= p->depth; k += LANES) UNROLLED(j, 4) {
        __builtin_prefetch(weight[j] + k + 8 * p->column_stride, 0, 2);
        Floats w = load(weight[j] + k);
        UNROLLED(i, rows) partial[i][j] = fused(w, load(x + i * p->row_stride + k), partial[i][j]);
    }
    UNROLLED(i, rows) UNROLLED(j, 4) {
        float sum = sum_of(partial[i][j]);
        for (int64_t rest = k; rest < p->depth; rest++)
            sum += weight[j][rest] * x[i * p->row_stride + rest];
        sums[i * p->pitch + j] = sum;
    }
}

static int few_rows_task(const Plan *p, const Call *call, float *sums, int64_t task) {
    const int64_t column = task * p->block_columns;
    const int64_t columns = MIN(p->block_columns, p->columns - column);
    for (int64_t j = 0; j < columns; j += 4) {
        const float *weight[4];
        UNROLLED(i, 4) weight[i] = call->weight;
        UNROLLED(i, 4) weight[i] += MIN(column + j + i, p->columns - 1) * p->column_stride;
        for (int64_t row = 0; row < p->rows; row += 3) {
            float *to = sums + row * p->pitch + j;
            const float *x = call->x + row * p->row_stride;
            if (p->rows - row == 1) dot_products(p, to, x, weight, 1);
            else if (p->rows - row == 2) dot_products(p, to, x, weight, 2);
            else dot_products(p, to, x, weight, 3);
        }
    }
    for (int64_t row = 0; row < p->rows; row++)
        finish(call->y + row * p->columns + column, sums + row * p->pitch, columns, call, 0, row, column);
    return DONE;
}

KERNEL(few_rows, few_rows_task(p, call, scratch, task))
#endif
