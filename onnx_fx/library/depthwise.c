// A convolution with one filter for each channel. It has too few products to repay staging, so it
// reads the image where it lies, and masks what falls outside. TAPS is the height of the filter,
// and DOWN and ACROSS are the strides, which are 1 or 2. There is no dilation.
#include "windows.h"

typedef struct {
    const Arguments *a;
    int64_t height, width, row_stride, kernel_width, pad_y, pad_x, result_height, result_width;
    int64_t task_channels, block_channels, block_height, pitch, dense_at;
} Plan;

enum { TALL = 7, SHORT = 4 };

// Add the products with one column of the filter, whose taps share the rows of `x`.
#define ADD_COLUMN(x, column) \
    UNROLLED(t, TAPS) if (i >= t && (i - t) % DOWN == 0 && (i - t) / DOWN < rows) \
        sums[(i - t) / DOWN] += x * weights[column][t]

// Add `columns` adjacent columns of taps, of which the first starts at pixel `start` of the rows.
INLINE void add_columns(const Plan *p, Floats *sums, const float *const *image, const float *filter, int64_t start,
                        int columns, int rows) {
    const Lanes low = lanes_inside(start, p->width), high = lanes_inside(start + LANES, p->width);
    Floats weights[2][TAPS];
    UNROLLED(j, columns) UNROLLED(t, TAPS) weights[j][t] = all(filter[t * p->kernel_width + j]);
    UNROLLED(i, (rows - 1) * DOWN + TAPS) {
        const Floats a = load_lanes(image[i] + start, low);
        if (ACROSS == 1) {
            ADD_COLUMN(a, 0);
            continue;
        }
        const Floats b = load_lanes(image[i] + start + LANES, high);
        ADD_COLUMN(SHUFFLED(a, b, QUAD_EVEN), 0);
        if (columns == 2) ADD_COLUMN(SHUFFLED(a, b, QUAD_ODD), 1);
    }
}

// The vectors go from right to left, so that what spills over the end of a row is overwritten.
INLINE void strip(const Plan *p, float *dense, const float *x, const float *zeros, const float *filter, int64_t top,
                  const float *result, int rows) {
    const float *image[(TALL - 1) * DOWN + TAPS];
    UNROLLED(i, (rows - 1) * DOWN + TAPS) {
        const uint64_t y = top * DOWN - p->pad_y + i;
        image[i] = y < p->height ? x + y * p->row_stride : zeros;
    }
    const float *ahead = x + (top * DOWN - p->pad_y + (rows - 1) * DOWN + TAPS) * p->row_stride;
    for (int64_t j = (p->result_width - 1) / LANES * LANES; j >= 0; j -= LANES) {
        if (p->width > 16) {  // the hardware fetches smaller images well enough
            UNROLLED(i, rows * DOWN * ACROSS * LANES / 16) __builtin_prefetch(ahead + 16 * i, 0, 2);
            UNROLLED(i, (rows * LANES + 15) / 16) __builtin_prefetch(result + 16 * i, 1, 2);
            ahead += rows * DOWN * ACROSS * LANES, result += rows * LANES;
        }
        const int64_t start = j * ACROSS - p->pad_x;
        Floats sums[TALL] = {0};
        int64_t k = 0;
        for (; k + ACROSS <= p->kernel_width; k += ACROSS)
            add_columns(p, sums, image, filter + k, start + k, ACROSS, rows);
        if (ACROSS == 2 && k < p->kernel_width) add_columns(p, sums, image, filter + k, start + k, 1, rows);
        UNROLLED(i, rows)
            store(dense + i * p->result_width + j, ACROSS == 1 ? sums[i] : in_order(sums[i]));
    }
}

// The sums of some rows of one channel, as dense rows. Up to a strip more may be written.
INLINE void strips(const Plan *plan, float *dense, const float *x, const float *zeros, const float *filter,
                   int64_t top, int64_t end, const float *result) {
    const Plan own = *plan, *p = &own;  // which no store can change, so it stays in registers
    for (int64_t rows; top < end; top += rows, dense += rows * p->result_width, result += rows * p->result_width) {
        rows = end - top > SHORT && end - top != 2 * SHORT ? TALL : SHORT;
        if (rows == TALL) strip(p, dense, x, zeros, filter, top, result, TALL);
        else strip(p, dense, x, zeros, filter, top, result, SHORT);
    }
}

static void depthwise_task(const void *plan, const Context *c, float *scratch, int64_t task) {
    const Plan *p = plan;
    const Arguments *a = p->a;
    const int64_t channels = a->x.size[1], first = next_block(&task, channels, p->task_channels), batch = task;
    const int64_t last = MIN(first + p->task_channels, channels), pixels = p->result_height * p->result_width;
    float *zeros = scratch, *dense = scratch + p->dense_at;
    fill(zeros, p->width, 0);
    for (int64_t channel = first; channel < last; channel += p->block_channels)
        for (int64_t top = 0; top < p->result_height; top += p->block_height) {
            const int64_t count = MIN(p->block_channels, last - channel), pixel = top * p->result_width;
            const int64_t end = MIN(top + p->block_height, p->result_height);
            for (int64_t i = channel; i < channel + count; i++)
                strips(p, dense + (i - channel) * p->pitch, a->x.data + batch * a->x.stride[0] + i * a->x.stride[1], zeros,
                       a->w.data + i * TAPS * p->kernel_width, top, end, a->y + (batch * channels + i) * pixels + pixel);
            finish(c, dense, p->pitch, batch, channel, count, pixel, (end - top) * p->result_width);
        }
}

// So many sums stay in the first-level cache, beside their pixels.
enum { BLOCK_SIZE = 1024 };

int64_t KERNEL(const void *arguments, const Context *c) {
    const Arguments *a = arguments;
    const int64_t batch = a->x.size[0], channels = a->x.size[1], height = a->down.result, width = a->across.result;
    const int64_t threads = threads_for(c, 4. * batch * channels * height * width * TAPS * a->across.kernel);
    Plan p = {a, a->x.size[2], a->x.size[3], a->x.stride[2], a->across.kernel, a->down.before, a->across.before, height, width};
    p.task_channels = parts(channels, batch % threads ? threads : 1);
    p.block_channels = MAX(BLOCK_SIZE / (height * width), 1);
    p.block_height = MIN(height, MAX(BLOCK_SIZE / (TALL * width), 1) * TALL);
    p.pitch = pitch_of(p.block_height * width), p.dense_at = pitch_of(p.width);
    const int64_t scratch = p.dense_at + p.block_channels * p.pitch + pitch_of(TALL * width) + SLACK;
    return run_tasks(depthwise_task, &p, c, batch * parts(channels, p.task_channels), scratch, threads);
}
