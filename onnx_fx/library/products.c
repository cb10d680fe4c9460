// `a @ b` for stacks of matrices, in the way that suits their sizes and strides.
#include "tiles.h"

typedef struct {
    float *y;
    TENSOR(const float, 3) a, b;  // the rows of `a` are contiguous
} Arguments;

typedef struct {
    Blocks blocks;
    const float *a, *b;
    int64_t a_stride, b_stride, depth_stride, column_stride;
} Plan;

static void stage_columns(float *to, const float *from, int64_t depth, int64_t depth_stride, int64_t whole,
                          int64_t columns, int64_t column_stride) {
    stage_panels(to, from, depth, depth_stride, whole, column_stride);
    stage(to + loose_start(whole, depth), parts(depth, LANES) * LANES, from + whole * column_stride,
          columns - whole, column_stride, depth, depth_stride);
}

static Upcoming upcoming(const Plan *p, const float *b, int64_t k, int64_t column) {
    const Blocks *s = &p->blocks;
    if (k >= s->depth) k = 0, column += s->block_columns;
    if (column >= s->columns) return (Upcoming){0};
    const char *start = (const char *)(b + k * p->depth_stride + column * p->column_stride);
    const int64_t depth = MIN(s->block_depth, s->depth - k), columns = MIN(s->block_columns, s->columns - column);
    if (p->depth_stride == 1) return (Upcoming){start, columns, p->column_stride * 4, depth * 4};
    return (Upcoming){start, depth, p->depth_stride * 4, columns * 4};
}

// Stage a block of `b`, and multiply many rows with it.
static void staged_columns(const void *plan, const Context *c, float *scratch, int64_t task) {
    const Plan *p = plan;
    const Blocks *s = &p->blocks;
    Block block = block_of(s, task);
    const float *a = p->a + block.batch * p->a_stride, *b = p->b + block.batch * p->b_stride;
    float *staged = scratch + s->staged_at;
    for (; block.k < s->depth; block.k += s->block_depth) {
        block.depth = MIN(s->block_depth, s->depth - block.k);
        const float *from = b + block.k * p->depth_stride + block.column * p->column_stride;
        const int64_t whole = in_vectors(block.columns, block.depth);
        stage_columns(staged, from, block.depth, p->depth_stride, whole, block.columns, p->column_stride);
        multiply_block(s, c, scratch, a, block, staged + loose_start(whole, block.depth),
                       upcoming(p, b, block.k + block.depth, block.column));
    }
}

// So many columns are finished together. A staged block of rows and its sums fit a cache of 512 KB.
enum { FEATURES = 12 * LANES, STAGED_ROWS = 256, STAGED_DEPTH = 1024, STAGED_SIZE = 3 << 14 };

// Stage the rows, which are fewer, and read `b` where it lies. The sums come out transposed.
static void staged_rows(const void *plan, const Context *c, float *sums, int64_t task) {
    const Plan *p = plan;
    const Blocks *s = &p->blocks;
    const Block block = block_of(s, task);
    const int64_t first = block.first, rows = block.end - first, end = block.column + block.columns;
    const int64_t pitch = s->pitch, staged_size = panel_start(pitch + PANEL, s->block_depth);
    const int64_t whole = in_vectors(rows, s->block_depth);
    const float *a = p->a + block.batch * p->a_stride, *b = p->b + block.batch * p->b_stride;
    float *staged = sums + s->staged_at, turned[8 * FEATURES] __attribute__((aligned(64)));
    for (int64_t k = 0, i = 0; k < s->depth; k += s->block_depth, i++)
        stage_columns(staged + i * staged_size, a + first * s->row_stride + k, MIN(s->block_depth, s->depth - k), 1,
                      whole, rows, s->row_stride);
    for (int64_t column = block.column; column < end; column += FEATURES) {
        const int64_t columns = MIN(FEATURES, end - column);
        const float *result = s->y + (block.batch * s->rows + first) * s->columns + column;
        Upcoming next = {(const char *)result, rows, 4 * s->columns, 4 * columns};
        const int64_t share = parts(rows * parts(columns, 16), parts(columns, ROWS));
        for (int64_t k = 0, i = 0; k < s->depth; k += s->block_depth, i++)
            for (int64_t j = 0, count; j < columns; j += count) {
                count = strip_rows(columns - j);
                Strip strip = {MIN(s->block_depth, s->depth - k), b + (column + j) * p->column_stride + k,
                               p->column_stride, staged + i * staged_size, NULL, sums + j * pitch, pitch, k > 0};
                if (k + strip.depth == s->depth) fetch(&next, share);
                multiply_panels(&strip, count, whole);
                strip.right += loose_start(whole, strip.depth), strip.sums += whole;
                if (whole < rows) multiply_loose(&strip, count, rows - whole);
            }
        for (int64_t row = 0; row < rows; row += 8) {
            stage(turned, FEATURES, sums + row, 8, 1, columns, pitch);
            finish(c, turned, FEATURES, block.batch, first + row, MIN(8, rows - row), column, columns);
        }
    }
}

static void plan_staged_rows(Blocks *s, int64_t threads) {
    s->block_rows = evened(s->rows, STAGED_ROWS, PANEL);
    const int64_t sharing = parts(s->rows, s->block_rows) % threads ? threads : 1;
    s->block_columns = evened(s->columns, parts(s->columns, sharing), ROWS * 4);
    s->block_depth = evened(s->depth, MIN(STAGED_SIZE / s->block_rows, STAGED_DEPTH), 16);
    s->pitch = pitch_of(s->block_rows), s->staged_at = FEATURES * s->pitch + SLACK;
    s->scratch = s->staged_at + parts(s->depth, s->block_depth) * panel_start(s->pitch + PANEL, s->block_depth) + SLACK;
}

// Up to this many rows do not repay staging, and read `b` where it lies.
enum { FEW_ROWS = 6, FEW_ROWS_COLUMNS = 2048 };

// Rows of `a` meet four columns at a time.
INLINE void dot_products(const Blocks *s, float *sums, int64_t apart, const float *a, const float *const *b, int rows) {
    Floats partial[3][4];
    UNROLLED(i, rows) UNROLLED(j, 4) partial[i][j] = all(0);
    const int64_t depth = s->depth, row_stride = s->row_stride;
    int64_t k = 0;
    for (; k + LANES <= depth; k += LANES) UNROLLED(j, 4) {
        __builtin_prefetch(b[j] + k + 512, 0, 2);
        const Floats w = load(b[j] + k);
        UNROLLED(i, rows) partial[i][j] = multiply_add(load(a + i * row_stride + k), w, partial[i][j]);
    }
    const Lanes rest = first_lanes(depth - k);
    if (k < depth) UNROLLED(j, 4) UNROLLED(i, rows)
        partial[i][j] = multiply_add(load_lanes(a + i * row_stride + k, rest), load_lanes(b[j] + k, rest), partial[i][j]);
    UNROLLED(i, rows) {
        float four[4];
        totals_of_four(partial[i], four);
        UNROLLED(j, 4) sums[i * s->pitch + j * apart] = four[j];
    }
}

// The four lie far apart, since memory delivers four streams half as fast again as one.
static void contiguous_columns(const void *plan, const Context *c, float *sums, int64_t task) {
    const Plan *p = plan;
    const Blocks *s = &p->blocks;
    const Block block = block_of(s, task);
    const int64_t apart = parts(block.columns, 4);
    for (int64_t i = 0; i < apart; i++) {
        const float *b[4];
        UNROLLED(j, 4) b[j] = p->b + block.batch * p->b_stride
                              + (block.column + MIN(i + j * apart, block.columns - 1)) * p->column_stride;
        for (int64_t row = 0; row < s->rows; row += 3) {
            float *to = sums + row * s->pitch + i;
            const float *a = p->a + block.batch * p->a_stride + row * s->row_stride;
            if (s->rows - row == 1) dot_products(s, to, apart, a, b, 1);
            else if (s->rows - row == 2) dot_products(s, to, apart, a, b, 2);
            else dot_products(s, to, apart, a, b, 3);
        }
    }
    finish(c, sums, s->pitch, block.batch, 0, s->rows, block.column, block.columns);
}

// Each row of sums gains four rows of `b` at a time.
static void contiguous_rows(const void *plan, const Context *c, float *sums, int64_t task) {
    const Plan *p = plan;
    const Blocks *s = &p->blocks;
    const Block block = block_of(s, task);
    const int64_t whole = block.columns / LANES * LANES;
    const Lanes rest = first_lanes(block.columns - whole);
    fill(sums, s->rows * s->pitch, 0);
    for (int64_t k = 0; k < s->depth; k += 4) for (int64_t row = 0; row < s->rows; row++) {
        const float *a = p->a + block.batch * p->a_stride + row * s->row_stride + k;
        const float *b = p->b + block.batch * p->b_stride + k * p->depth_stride + block.column;
        const int64_t stride = p->depth_stride, count = MIN(4, s->depth - k);
        float *to = sums + row * s->pitch;
        int64_t i = 0;
        if (count == 4) {
            const Floats x[] = {all_of(a), all_of(a + 1), all_of(a + 2), all_of(a + 3)};
            for (; i < whole; i += LANES) {
                Floats sum = load(to + i), w[4];
                UNROLLED(j, 4) {
                    w[j] = load(b + j * stride + i);
                    if (DOT) { IN_REGISTER(w[j]); }  // or GCC loads it again for each use
                }
                if (DOT) sum = (Floats)dot_four_words(DOT, (Ints)sum, (const Ints *)x, (const Ints *)w);
                else UNROLLED(j, 4) sum += x[j] * w[j];
                store(to + i, sum);
            }
        }
        for (; i < block.columns; i += LANES) for (int64_t j = 0; j < count; j++) {
            const Floats w = i < whole ? load(b + j * stride + i) : load_lanes(b + j * stride + i, rest);
            store(to + i, multiply_add(all_of(a + j), w, load(to + i)));
        }
    }
    finish(c, sums, s->pitch, block.batch, 0, s->rows, block.column, block.columns);
}

int64_t KERNEL(const void *arguments, const Context *c) {
    const Arguments *x = arguments;
    const int64_t batch = x->a.size[0], rows = x->a.size[1], depth = x->a.size[2], columns = x->b.size[2];
    if (!batch || !rows || !columns) return DONE;
    if (!depth) return INVALID;
    Plan p = {{x->y, rows, columns, depth, x->a.stride[1]}, x->a.data, x->b.data,
              x->a.stride[0], x->b.stride[0], x->b.stride[1], x->b.stride[2]};
    Blocks *s = &p.blocks;
    // With few rows the time goes into reading `b`, which takes as long as several multiplications.
    const int64_t threads = threads_for(c, (double)batch * MAX(rows, 4) * depth * columns);
    const int64_t sharing = batch % threads ? threads : 1;
    Task *run = staged_columns;
    if (rows <= FEW_ROWS && (p.depth_stride == 1 || p.column_stride == 1)) {
        run = p.depth_stride == 1 ? contiguous_columns : contiguous_rows;
        s->block_rows = rows, s->block_columns = shared_out(columns, FEW_ROWS_COLUMNS, 16, sharing);
        s->pitch = pitch_of(s->block_columns), s->scratch = rows * s->pitch + SLACK;
    } else if (DOT != MIXED_BYTES && p.depth_stride == 1 && (double)rows * (depth + columns) < (double)depth * columns) {
        run = staged_rows;  // which then has less to transpose, and changes the sides of the operands
        plan_staged_rows(s, sharing);
    } else {
        plan_blocks(s, sharing, 8);
    }
    return run_tasks(run, &p, c, batch * block_count(s), s->scratch, threads);
}
