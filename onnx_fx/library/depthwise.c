// A convolution with one filter for each channel. It has too few products to repay staging, so it
// reads the image where it lies, and masks what falls outside.

enum { TALL = 7, SHORT = 4, MAX_TAPS = 7 };

// Add the products with one column of the filter, whose taps share the rows of `x`.
#define ADD_COLUMN(x, column) \
    UNROLLED(t, taps) if (i >= t && (i - t) % down == 0 && (i - t) / down < rows) \
        sums[(i - t) / down] = fused(x, weights[column][t], sums[(i - t) / down])

// Add `columns` adjacent columns of taps, of which the first starts at pixel `start` of the rows.
INLINE void add_columns(const Plan *p, Floats *sums, const float *const *image, const float *filter, int64_t start,
                        int columns, int rows, int taps, int down, int across) {
    const Lanes low = lanes_inside(start, p->width), high = lanes_inside(start + LANES, p->width);
    Floats weights[2][MAX_TAPS];
    UNROLLED(j, columns) UNROLLED(t, taps) weights[j][t] = all(filter[t * p->kernel_width + j]);
    UNROLLED(i, (rows - 1) * down + taps) {
        const Floats a = load_lanes(image[i] + start, low);
        if (across == 1) {
            ADD_COLUMN(a, 0);
            continue;
        }
        const Floats b = load_lanes(image[i] + start + LANES, high);
        ADD_COLUMN(INTRINSIC(shuffle_ps)(a, b, 0x88), 0);
        if (columns == 2) ADD_COLUMN(INTRINSIC(shuffle_ps)(a, b, 0xdd), 1);
    }
}

// The vectors go from right to left, so that what spills over the end of a row is overwritten.
INLINE void strip(const Plan *p, float *dense, const float *x, const float *zeros, const float *filter, int64_t top, const float *result,
                  int rows, int taps, int down, int across) {
    const float *image[(TALL - 1) * 2 + MAX_TAPS];
    UNROLLED(i, (rows - 1) * down + taps) {
        const uint64_t y = top * down - p->pad_y + i;
        image[i] = y < p->height ? x + y * p->row_stride : zeros;
    }
    const float *ahead = x + (top * down - p->pad_y + (rows - 1) * down + taps) * p->row_stride;
    for (int64_t j = (p->result_width - 1) / LANES * LANES; j >= 0; j -= LANES) {
        if (p->width > 16) {  // the hardware fetches smaller images well enough
            UNROLLED(i, rows * down * across * LANES / 16) __builtin_prefetch(ahead + 16 * i, 0, 2);
            UNROLLED(i, (rows * LANES + 15) / 16) __builtin_prefetch(result + 16 * i, 1, 2);
            ahead += rows * down * across * LANES, result += rows * LANES;
        }
        const int64_t start = j * across - p->pad_x;
        Floats sums[TALL] = {0};
        int64_t k = 0;
        for (; k + across <= p->kernel_width; k += across)
            add_columns(p, sums, image, filter + k, start + k, across, rows, taps, down, across);
        if (across == 2 && k < p->kernel_width) add_columns(p, sums, image, filter + k, start + k, 1, rows, taps, down, 2);
        UNROLLED(i, rows)
            store(dense + i * p->result_width + j, across == 1 ? sums[i] : IN_ORDER(sums[i]));
    }
}

// The sums of some rows of one channel, as dense rows. Up to a strip more may be written.
INLINE void strips(const Plan *plan, float *dense, const float *x, const float *zeros, const float *filter,
                   int64_t top, int64_t end, const float *result, int taps, int down, int across) {
    const Plan own = *plan, *p = &own;  // which no store can change, so it stays in registers
    for (int64_t rows; top < end; top += rows, dense += rows * p->result_width, result += rows * p->result_width) {
        rows = end - top > SHORT && end - top != 2 * SHORT ? TALL : SHORT;
        if (rows == TALL) strip(p, dense, x, zeros, filter, top, result, TALL, taps, down, across);
        else strip(p, dense, x, zeros, filter, top, result, SHORT, taps, down, across);
    }
}

static int depthwise_task(const Plan *p, const Call *call, float *scratch, int64_t task) {
    const int64_t first = take(&task, p->channels, p->task_channels), batch = task;
    const int64_t last = MIN(first + p->task_channels, p->channels), pixels = p->result_height * p->result_width;
    float *zeros = scratch, *dense = scratch + p->dense_at;
    fill(zeros, p->width, 0);
    for (int64_t channel = first; channel < last; channel += p->block_channels)
        for (int64_t top = 0; top < p->result_height; top += p->block_height) {
            const int64_t count = MIN(p->block_channels, last - channel), pixel = top * p->result_width;
            const int64_t end = MIN(top + p->block_height, p->result_height);
            for (int64_t i = 0; i < count; i++) {
                const float *x = call->x + batch * p->batch_stride + (channel + i) * p->channel_stride;
                const float *filter = call->weight + (channel + i) * p->kernel_height * p->kernel_width;
#define FORM(taps, down, across) \
    case 100 * taps + 10 * down + across: \
        strips(p, dense + i * p->pitch, x, zeros, filter, top, end, call->y + (batch * p->channels + channel + i) * pixels + pixel, taps, down, across); \
        break
                switch (100 * p->kernel_height + 10 * p->stride_y + p->stride_x) {
                    FORM(3, 1, 1); FORM(3, 2, 2); FORM(5, 1, 1); FORM(5, 2, 2); FORM(7, 1, 1);
                }
            }
            finish((Rows){call->y + (batch * p->channels + channel) * pixels + pixel, pixels}, (Rows){dense, p->pitch},
                   count, (end - top) * p->result_width, call, batch, channel, pixel);
        }
    return DONE;
}

KERNEL(depthwise, depthwise_task(p, call, scratch, task))
