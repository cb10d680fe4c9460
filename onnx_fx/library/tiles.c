// What the kernels that multiply tiles share. `tiles.h` describes it.
#include "tiles.h"

void multiply_panels(Strip *s, int64_t rows, int64_t columns) {
#define CASE(n) case n: return tiles(s, columns, n, PANEL_VECTORS, 1)
    switch (rows) { CASE(1); CASE(2); CASE(3); CASE(4); CASE(5); CASE(6); }
}

void multiply_loose(const Strip *s, int64_t rows, int64_t columns) {
    const int64_t depth = s->depth;
    const float *left[ROWS];
    UNROLLED(i, ROWS) left[i] = s->left + MIN(i, rows - 1) * s->left_pitch;
    for (int64_t column = 0; column < columns; column++) {
        const float *right = s->right + column * parts(depth, LANES) * LANES;
        Floats partial[ROWS] = {0};
        int64_t k = 0;
        for (; k + LANES <= depth; k += LANES) UNROLLED(i, ROWS) partial[i] = multiply_add(load(left[i] + k), load(right + k), partial[i]);
        const Lanes rest = first_lanes(depth - k);
        if (k < depth) UNROLLED(i, ROWS) partial[i] = multiply_add(load_lanes(left[i] + k, rest), load_lanes(right + k, rest), partial[i]);
        UNROLLED(i, ROWS) if (i < rows) {
            float *sum = s->sums + i * s->sums_pitch + column;
            *sum = total_of(s->continues ? plus(partial[i], (Floats){*sum}) : partial[i]);
        }
    }
}

void stage(float *to, int64_t pitch, const float *from, int64_t rows, int64_t row_stride, int64_t columns,
           int64_t column_stride) {
    if (column_stride == 1) {
        for (int64_t i = 0; i < rows; i++) copy(to + i * pitch, from + i * row_stride, columns);
        return;
    }
    const int64_t turned = row_stride == 1 && columns >= LANES ? rows / 4 * 4 : 0;
    for (int64_t next = 0; turned && next < columns; next += LANES)
        for (int64_t i = 0, j = MIN(next, columns - LANES); i < turned; i += 4) {
            Floats four[4];
            load_columns(four, from + j * column_stride + i, column_stride);
            UNROLLED(k, 4) store(to + (i + k) * pitch + j, four[k]);
        }
    for (int64_t i = turned; i < rows; i++)
        for (int64_t j = 0; j < columns; j++) to[i * pitch + j] = from[i * row_stride + j * column_stride];
}

void stage_panels(float *to, const float *from, int64_t rows, int64_t row_stride, int64_t columns, int64_t column_stride) {
    const int64_t whole = column_stride == 1 ? columns / PANEL * PANEL : 0;
    for (int64_t i = 0; i < rows; i++)
        for (int64_t j = 0; j < whole; j += PANEL) UNROLLED(v, PANEL_VECTORS) {
            Floats x = load(from + i * row_stride + j + v * LANES);
            store(to + panel_start(j, rows) + i * PANEL + v * LANES, x);
        }
    for (int64_t j = whole; j < columns; j += PANEL)
        stage(to + panel_start(j, rows), PANEL, from + j * column_stride, rows, row_stride,
              MIN(PANEL, columns - j), column_stride);
}

const float *stage_loose(float *panels, int64_t columns, int64_t depth) {
    const int64_t whole = in_vectors(columns, depth);
    float *loose = panels + loose_start(columns, depth);
    stage(loose, parts(depth, LANES) * LANES, panels + panel_start(whole / PANEL * PANEL, depth) + whole % PANEL,
          columns - whole, 1, depth, PANEL);
    return loose;
}

// A staged block, with the next one and the sums, fits a second-level cache of 512 KB.
enum { BLOCK_DEPTH = 384, BLOCK_SIZE = 1 << 15, BLOCK_ROWS = 768 };

void plan_blocks(Blocks *p, int64_t threads, int64_t taps) {
    p->block_depth = evened(p->depth, BLOCK_DEPTH, taps);
    // Threads share the columns if each gets enough of them, as then none is staged twice.
    const int64_t sharing = p->columns >= 12 * LANES * threads || p->rows < 4 * ROWS * threads ? threads : 1;
    p->block_columns = shared_out(p->columns, MAX(BLOCK_SIZE / MAX(p->block_depth, 64), 64), PANEL, sharing);
    p->block_rows = shared_out(p->rows, BLOCK_ROWS, ROWS, threads / sharing);
    p->pitch = pitch_of(p->block_columns);
    p->staged_at = (p->block_depth < p->depth ? p->block_rows : ROWS) * p->pitch + SLACK;
    p->scratch = p->staged_at + (p->block_depth + LANES) * (p->block_columns + 2 * LANES) + SLACK;
}

void multiply_block(const Blocks *p, const Context *c, float *scratch, const float *x, Block b, const float *loose,
                    Upcoming next) {
    const float *staged = scratch + p->staged_at;
    const int64_t pitch = p->pitch, depth = b.depth, whole = in_vectors(b.columns, depth);
    const int64_t width = depth < 128 ? 8 * PANEL : 2 * PANEL, is_last = b.k + depth == p->depth;
    const int64_t turns = parts(b.end - b.first, ROWS) * parts(whole, width);
    const int64_t share = parts(next.runs * parts(next.length, 64), turns);
    for (int64_t row = b.first, rows; row < b.end; row += rows) {
        rows = strip_rows(b.end - row);
        float *sums = scratch + (depth < p->depth ? (row - b.first) * pitch : 0);
        const float *result = p->y + (b.batch * p->rows + row) * p->columns + b.column;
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
        if (is_last) finish(c, sums, pitch, b.batch, row, rows, b.column, b.columns);
    }
}
