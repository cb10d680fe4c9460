// A 3x3 convolution by Winograd's F(2x2, 3x3): 16 products for a tile of 2x2 results, and not 36.
//
// Its transforms only add and halve, so it rounds about as much as the direct form. Each result
// depends only on its own window. But it may subtract an infinity from itself, so a result that is
// not finite is computed again in the direct form.
//
// With DOT, which must be SHORTS, it is exact. The filters' transforms double where they would
// halve, so the sums must hold four times the result.
#include "windows.h"

// Blocks are counted in tiles. A matrix is the distance between two of the 16.
typedef struct {
    const Arguments *a;
    int64_t channel_stride, row_stride, channels, height, width, pad_y, pad_x, filters, result_height, result_width;
    int64_t block_down, block_across, block_filters, plane, filter_pitch, sums_pitch;
    int64_t input_matrix, filter_matrix, sums_matrix, inputs_at, filters_at, sums_at;
} Plan;

#if DOT
typedef Shorts Elements;
typedef Ints Sums;
#define WHOLE(x) ((x) + (x))
#define HALF(x) (x)
#define RESULT(x) (Floats)((x) >> 2)
#else
typedef Floats Elements, Sums;
#define WHOLE(x) (x)
#define HALF(x) ((x) * 0.5f)
#define RESULT(x) (x)
#endif

INLINE void transform_input(Floats *d, int step) {
    Elements a = (Elements)d[0], b = (Elements)d[step], c = (Elements)d[2 * step], e = (Elements)d[3 * step];
    d[0] = (Floats)(a - c), d[step] = (Floats)(b + c), d[2 * step] = (Floats)(c - b), d[3 * step] = (Floats)(b - e);
}

INLINE void transform_filter(Floats *g, int step) {
    const Elements first = (Elements)g[0], middle = (Elements)g[step], last = (Elements)g[2 * step], ends = HALF(first + last);
    g[0] = (Floats)WHOLE(first), g[3 * step] = (Floats)WHOLE(last);
    g[step] = (Floats)(ends + HALF(middle)), g[2 * step] = (Floats)(ends - HALF(middle));
}

INLINE void transform_sums(Sums *m, int step) {
    m[0] += m[step] + m[2 * step];
    m[step] -= m[2 * step] + m[3 * step];
}

// Transform a row of pixels, from `start` on, into four rows of `count` values that are `apart`.
INLINE void transform_row(float *to, int64_t apart, const float *row, int64_t start, int64_t width, int64_t count) {
    for (int64_t tile = 0; tile < count; tile += LANES, start += 2 * LANES) {
        Floats d[4], x[4];
        if (start >= 0 && start + 2 * LANES + 2 <= width) UNROLLED(j, 4) x[j] = load(row + start + j / 2 * 2 + j % 2 * LANES);
        else UNROLLED(j, 4) {
            const int64_t at = start + j / 2 * 2 + j % 2 * LANES;
            x[j] = load_lanes(row + at, lanes_inside(at, width));
        }
        UNROLLED(k, 2) {
            d[2 * k] = SHUFFLED(x[2 * k], x[2 * k + 1], QUAD_EVEN);
            d[2 * k + 1] = SHUFFLED(x[2 * k], x[2 * k + 1], QUAD_ODD);
        }
        transform_input(d, 1);
        UNROLLED(k, 4) store(to + k * apart + tile, in_order(d[k]));
    }
}

// Write 16 matrices of channels by tiles, in panels. Even and odd rows are first transformed into
// planes of their own, where all tiles form one run. Each vector may spill into a later one.
static void stage_tiles(const Plan *p, float *staged, float *planes, const float *x, int64_t top,
                        int64_t left, int64_t down, int64_t across) {
    const int64_t y0 = 2 * top - p->pad_y, x0 = 2 * left - p->pad_x, plane = p->plane, matrix = p->input_matrix;
    const int64_t channels = p->channels, height = p->height, width = p->width, row_stride = p->row_stride;
    for (int64_t c = 0; c < channels; c++, x += p->channel_stride) {
        for (int64_t i = 0; i < 2 * down + 2; i++) {
            const int is_inside = y0 + i >= 0 && y0 + i < height;
            const float *row = x + (is_inside ? y0 + i : 0) * row_stride;
            for (int64_t j = 0; j < 2 * across + 16; j += 16) __builtin_prefetch(row + p->channel_stride + x0 + j);
            transform_row(planes + i % 2 * plane + i / 2 * across, 2 * plane, row, x0, is_inside ? width : 0, across);
        }
        for (int64_t tile = 0; tile < down * across; tile += LANES) {
            float *to = staged + panel_start(tile / PANEL * PANEL, channels) + c * PANEL + tile % PANEL;
            UNROLLED(k, 4) {
                Floats d[4];
                UNROLLED(i, 4) d[i] = load(planes + (2 * k + i % 2) * plane + i / 2 * across + tile);
                transform_input(d, 1);
                UNROLLED(i, 4) store(to + (4 * i + k) * matrix, d[i]);
            }
        }
    }
    for (int64_t i = 0; i < 16; i++) stage_loose(staged + i * matrix, down * across, channels);
}

// Write one row of each of 16 matrices of filters by channels.
static void stage_filter(const Plan *p, float *staged, float *spare, const float *filter) {
    const int64_t channels = p->channels, matrix = p->filter_matrix;
    for (int64_t c = 0; c < channels; c += LANES, filter += 9 * LANES) {
        if (c + LANES > channels) filter = memcpy(spare, filter, 9 * sizeof(float) * (channels - c));
        Floats taps[9], g[16];
        load_columns(taps + 5, filter + 5, 9), load_columns(taps, filter, 9), load_columns(taps + 4, filter + 4, 9);
        UNROLLED(i, 3) {
            UNROLLED(j, 3) g[4 * i + j] = taps[3 * i + j];
            transform_filter(g + 4 * i, 1);
        }
        float *to = staged + c;
        UNROLLED(j, 4) {
            transform_filter(g + j, 4);
            UNROLLED(i, 4) store(to + (4 * i + j) * matrix, g[4 * i + j]);
        }
    }
}

// Turn one filter's sums into rows of `width` results, and say whether all are finite.
static int untile(const Plan *p, float *dense, const float *sums, int64_t down, int64_t across, int64_t width) {
    Ints wild = {0};
    for (int64_t y = 0; y < down; y++) {
        Floats lower[2 * parts(across, LANES)];
        for (int64_t j = 0; j < across; j += LANES) {
            Sums all_sums[16];
            UNROLLED(i, 16) all_sums[i] = (Sums)load(sums + i * p->sums_matrix + y * across + j);
            UNROLLED(i, 4) transform_sums(all_sums + i, 4);
            UNROLLED(i, 2) transform_sums(all_sums + 4 * i, 1);
            Floats m[4];
            UNROLLED(i, 4) m[i] = RESULT(all_sums[i / 2 * 4 + i % 2]);
            if (!DOT) wild |= (((m[0] + m[1]) + (m[2] + m[3])) * 0 != 0) & (LANE_NUMBERS < (int32_t)(across - j));
            store(dense + 2 * y * width + 2 * j, SHUFFLED(m[0], m[1], LOW_PAIRS));
            store(dense + 2 * y * width + 2 * j + LANES, SHUFFLED(m[0], m[1], HIGH_PAIRS));
            lower[2 * j / LANES] = SHUFFLED(m[2], m[3], LOW_PAIRS);
            lower[2 * j / LANES + 1] = SHUFFLED(m[2], m[3], HIGH_PAIRS);
        }
        for (int64_t j = 0; j < width; j += LANES) store(dense + (2 * y + 1) * width + j, lower[j / LANES]);
    }
    return sum_of((Floats)wild) == 0;
}

static __attribute__((cold)) float direct_sum(const Plan *p, const float *x, const float *filter, int64_t top, int64_t left) {
    float sum = 0;
    for (int64_t k = 0; k < 9 * p->channels && sum == sum; k++) {
        const uint64_t y = top - p->pad_y + k % 9 / 3, across = left - p->pad_x + k % 3;
        sum += filter[k] * (y < p->height && across < p->width ? x[k / 9 * p->channel_stride + y * p->row_stride + across] : 0);
    }
    return sum;
}

static void winograd_task(const void *plan, const Context *c, float *scratch, int64_t task) {
    const Plan *p = plan;
    const int64_t first = next_block(&task, p->filters, p->block_filters);
    const int64_t left = next_block(&task, parts(p->result_width, 2), p->block_across);
    const int64_t top = next_block(&task, parts(p->result_height, 2), p->block_down), batch = task;
    const int64_t width = MIN(2 * p->block_across, p->result_width - 2 * left), across = parts(width, 2);
    const int64_t height = MIN(2 * p->block_down, p->result_height - 2 * top), down = parts(height, 2);
    const int64_t end = MIN(first + p->block_filters, p->filters), pixels = p->result_height * p->result_width;
    const int64_t pixel = 2 * top * p->result_width + 2 * left, filter_size = 9 * p->channels;
    const int64_t runs = width == p->result_width ? 1 : height, run = height * width / runs;
    const int64_t tiles = down * across, whole = in_vectors(tiles, p->channels);
    float *inputs = scratch + p->inputs_at, *filters = scratch + p->filters_at, *sums = scratch + p->sums_at;
    const float *x = p->a->x.data + batch * p->a->x.stride[0];
    stage_tiles(p, inputs, scratch, x, top, left, down, across);
    for (int64_t filter = first, rows; filter < end; filter += rows) {
        rows = strip_rows(end - filter);
        const float *weight = p->a->w.data + filter * filter_size;
        const float *result = p->a->y + (batch * p->filters + filter) * pixels + pixel;
        for (int64_t i = 0; i < rows; i++)
            stage_filter(p, filters + i * p->filter_pitch, scratch, weight + i * filter_size);
        for (int64_t i = 0; i < 16; i++) {
            Strip strip = {p->channels, filters + i * p->filter_matrix, p->filter_pitch,
                           inputs + i * p->input_matrix, NULL, sums + i * p->sums_matrix,
                           p->sums_pitch, 0, i < 4 ? result + i * tiles : NULL, pixels,
                           weight + rows * filter_size + i * ROWS * filter_size / 16};
            multiply_panels(&strip, rows, whole);
            strip.right += loose_start(tiles, p->channels), strip.sums += whole;
            if (whole < tiles) multiply_loose(&strip, rows, tiles - whole);
        }
        for (int64_t i = 0; i < rows; i++) {
            if (!untile(p, scratch, sums + i * p->sums_pitch, down, across, width))
                for (int64_t j = 0; j < height * width; j++) if (!isfinite(scratch[j]))
                    scratch[j] = direct_sum(p, x, weight + i * filter_size, 2 * top + j / width, 2 * left + j % width);
            for (int64_t y = 0; y < runs; y++)
                finish(c, scratch + y * run, 0, batch, filter + i, 1, pixel + y * p->result_width, run);
        }
    }
}

// A task's inputs fit a cache of 512 KB if they can. But it transforms all filters again, which
// costs more than to stream its panels from the next cache.
enum { STAGED_SIZE = 1 << 16, MIN_BLOCK_TILES = 112, MAX_BLOCK_TILES = 192 };

int64_t KERNEL(const void *arguments, const Context *c) {
    const Arguments *a = arguments;
    Plan p = {a, a->x.stride[1], a->x.stride[2], a->x.size[1], a->x.size[2], a->x.size[3], a->down.before,
              a->across.before, a->w.size[0], a->down.result, a->across.result};
    const int64_t batch = a->x.size[0], down = parts(p.result_height, 2), across = parts(p.result_width, 2);
    const int64_t threads = threads_for(c, 16. * batch * down * across * p.channels * p.filters);
    const int64_t tiles = MIN(MAX(STAGED_SIZE / (16 * p.channels), MIN_BLOCK_TILES), MAX_BLOCK_TILES);
    p.block_across = evened(across, 2 * tiles, 1);
    const int64_t columns = batch * parts(across, p.block_across), lines = parts(tiles, p.block_across);
    p.block_down = shared_out(down, lines, 1, columns % threads && down > lines ? threads : 1);
    const int64_t tasks = columns * parts(down, p.block_down);
    p.block_filters = evened(p.filters, parts(p.filters, tasks % threads && tasks < 4 * threads ? threads : 1), ROWS);
    const int64_t pitch = pitch_of(p.block_down * p.block_across);
    p.plane = pitch_of((p.block_down + 1) * p.block_across + LANES);
    p.filter_pitch = pitch_of(p.channels), p.sums_pitch = pitch_of(pitch + 4 * LANES);
    p.input_matrix = pitch_of((p.channels + LANES) * (pitch + PANEL + LANES));
    p.filter_matrix = pitch_of(ROWS * p.filter_pitch), p.sums_matrix = pitch_of(ROWS * p.sums_pitch);
    p.inputs_at = pitch_of(MAX(8 * p.plane, 9 * LANES) + SLACK);
    p.filters_at = p.inputs_at + 16 * p.input_matrix, p.sums_at = p.filters_at + 16 * p.filter_matrix;
    return run_tasks(winograd_task, &p, c, tasks * parts(p.filters, p.block_filters), p.sums_at + 16 * p.sums_matrix + SLACK, threads);
}
