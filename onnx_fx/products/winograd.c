// A 3x3 convolution by Winograd's F(2x2, 3x3): 16 products for a tile of 2x2 results, and not 36.
//
// Its transforms only add and halve, so it rounds about as much as the direct form. Each result
// depends only on its own window. But it may subtract an infinity from itself, and then gives up.

INLINE void transform_input(Floats *d, int step) {
    Floats a = d[0], b = d[step], c = d[2 * step], e = d[3 * step];
    d[0] = a - c, d[step] = b + c, d[2 * step] = c - b, d[3 * step] = b - e;
}

INLINE void transform_filter(Floats *g, int step) {
    Floats ends = (g[0] + g[2 * step]) * 0.5f, middle = g[step] * 0.5f;
    g[3 * step] = g[2 * step], g[step] = ends + middle, g[2 * step] = ends - middle;
}

INLINE void transform_sums(Floats *m, int step) {
    m[0] += m[step] + m[2 * step];
    m[step] -= m[2 * step] + m[3 * step];
}

// Write 16 matrices of channels by tiles. Each vector may spill into what is written after it.
static void stage_tiles(const Plan *p, float *staged, float *padded, const float *x, int64_t top,
                        int64_t left, int64_t down, int64_t across) {
    const int64_t y0 = 2 * top - p->pad_y, x0 = 2 * left - p->pad_x, pitch = p->padded_pitch;
    const int64_t matrix = p->input_matrix;
    int64_t ys[2], xs[2];
    inside(y0, 1, 2 * down + 2, p->height, ys);
    inside(x0, 1, 2 * across + 2, p->width, xs);
    fill(padded, (2 * down + 2) * pitch, 0);
    const Window window = {ys[1] - ys[0], xs[1] - xs[0], p->row_stride, p->column_stride};
    x += (y0 + ys[0]) * p->row_stride + (x0 + xs[0]) * p->column_stride;
    for (int64_t c = 0; c < p->channels; c++, x += p->channel_stride) {
        for (int64_t i = 0; i < window.rows; i++)
            for (int64_t j = 0; j < window.count + 15; j += 16)
                __builtin_prefetch(x + p->channel_stride + i * window.down + j);
        copy_window(padded + ys[0] * pitch + xs[0], pitch, x, window, 0);
        for (int64_t y = 0; y < down; y++) for (int64_t j = 0; j < across; j += LANES) {
            Floats d[16];
            UNROLLED(i, 4) {
                UNROLLED(k, 2) {
                    const float *from = padded + (2 * y + i) * pitch + 2 * (j + k);
                    d[4 * i + 2 * k] = SHUFFLED(load(from), load(from + LANES), EVEN);
                    d[4 * i + 2 * k + 1] = SHUFFLED(load(from), load(from + LANES), ODD);
                }
                transform_input(d + 4 * i, 1);
            }
            UNROLLED(i, 4) transform_input(d + i, 4);
            UNROLLED(i, 16) store(staged + i * matrix + c * p->pitch + y * across + j, d[i]);
        }
    }
}

// Write one row of each of 16 matrices of filters by channels.
static void stage_filter(const Plan *p, float *staged, float *taps, const float *filter) {
    const int64_t pitch = p->filter_pitch, matrix = p->filter_matrix;
    stage(taps, pitch, filter, 8, 1, p->channels, 9);
    stage(taps + 5 * pitch, pitch, filter + 5, 4, 1, p->channels, 9);
    for (int64_t c = 0; c < p->channels; c += LANES) {
        Floats g[16];
        UNROLLED(i, 3) {
            UNROLLED(j, 3) g[4 * i + j] = load(taps + (3 * i + j) * pitch + c);
            transform_filter(g + 4 * i, 1);
        }
        UNROLLED(i, 4) transform_filter(g + i, 4);
        UNROLLED(i, 16) store(staged + i * matrix + c, g[i]);
    }
}

// Turn one filter's sums into rows of `width` results, and say whether all are finite.
static int untile(const Plan *p, float *dense, const float *sums, int64_t down, int64_t across, int64_t width) {
    Ints wild = {0};
    for (int64_t y = 0; y < down; y++) {
        Floats lower[2 * parts(across, LANES)];
        for (int64_t j = 0; j < across; j += LANES) {
            Floats m[16];
            UNROLLED(i, 16) m[i] = load(sums + i * p->sums_matrix + y * across + j);
            UNROLLED(i, 4) transform_sums(m + i, 4);
            UNROLLED(i, 2) transform_sums(m + 4 * i, 1);
            wild |= (((m[0] + m[1]) + (m[4] + m[5])) * 0 != 0) & (LANE_NUMBERS < (int32_t)(across - j));
            store(dense + 2 * y * width + 2 * j, SHUFFLED(m[0], m[1], LOW_PAIRS));
            store(dense + 2 * y * width + 2 * j + LANES, SHUFFLED(m[0], m[1], HIGH_PAIRS));
            lower[2 * j / LANES] = SHUFFLED(m[4], m[5], LOW_PAIRS);
            lower[2 * j / LANES + 1] = SHUFFLED(m[4], m[5], HIGH_PAIRS);
        }
        for (int64_t j = 0; j < width; j += LANES) store(dense + (2 * y + 1) * width + j, lower[j / LANES]);
    }
    return sum_of((Floats)wild) == 0;
}

static int winograd_task(const Plan *p, const Call *call, float *scratch, int64_t task) {
    const int64_t first = take(&task, p->filters, p->block_filters);
    const int64_t left = take(&task, parts(p->result_width, 2), p->block_across);
    const int64_t top = take(&task, parts(p->result_height, 2), p->block_down), batch = task;
    const int64_t width = MIN(2 * p->block_across, p->result_width - 2 * left), across = parts(width, 2);
    const int64_t height = MIN(2 * p->block_down, p->result_height - 2 * top), down = parts(height, 2);
    const int64_t end = MIN(first + p->block_filters, p->filters), pixels = p->result_height * p->result_width;
    const int64_t pixel = 2 * top * p->result_width + 2 * left, filter_size = 9 * p->channels;
    const int64_t runs = width == p->result_width ? 1 : height, run = height * width / runs;
    float *inputs = scratch + p->inputs_at, *filters = scratch + p->filters_at, *sums = scratch + p->sums_at;
    stage_tiles(p, inputs, scratch, call->x + batch * p->batch_stride, top, left, down, across);
    for (int64_t filter = first, rows; filter < end; filter += rows) {
        rows = strip_rows(end - filter);
        const float *weight = call->weight + filter * filter_size;
        float *result = call->y + (batch * p->filters + filter) * pixels + pixel;
        for (int64_t i = 0; i < rows; i++)
            stage_filter(p, filters + i * p->filter_pitch, scratch, weight + i * filter_size);
        Upcoming next = {(const char *)(weight + rows * filter_size), 1, 0, 4 * ROWS * filter_size};
        for (int64_t i = 0; i < 16; i++) {
            Strip strip = {p->channels, filters + i * p->filter_matrix, p->filter_pitch,
                           inputs + i * p->input_matrix, call->offsets, sums + i * p->sums_matrix,
                           p->sums_pitch, 0, i < 4 ? result + i * down * across : NULL, pixels};
            fetch(&next, parts(next.length, 16 * 64));
            multiply_shifted(&strip, rows, down * across);
        }
        for (int64_t i = 0; i < rows; i++) {
            if (!untile(p, scratch, sums + i * p->sums_pitch, down, across, width)) return GAVE_UP;
            for (int64_t y = 0; y < runs; y++) {
                float *to = result + i * pixels + y * p->result_width;
                finish((Rows){to}, (Rows){scratch + y * run}, 1, run, call, batch, filter + i, pixel + y * p->result_width);
            }
        }
    }
    return DONE;
}

KERNEL(winograd, winograd_task(p, call, scratch, task))
