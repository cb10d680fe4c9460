// Convolutions and max pooling of images whose channels are planes. The filters are read where they
// lie. A staged patch is taken as one long row, and what falls between two rows is dropped.

// A patch has one plane for each channel and phase of the stride, in which each tap is a shift.
// Only the pixels are written, so with `has_padding` the padding of the last patch stays.
static void stage_patch(const Plan *p, const Call *call, float *staged, const float *x, int64_t channels,
                        int64_t top, int64_t left, float padding, int has_padding) {
    const int32_t *phases = call->offsets + p->depth;
    const int64_t down = p->stride_y * p->row_stride, across = p->stride_x * p->column_stride;
    const int64_t channel_pitch = p->phases * p->plane, channel_stride = p->channel_stride, pitch = p->pitch;
    // So many channels go through all phases while they are in the first-level cache.
    const int64_t block = channel_stride == 1 ? channels : MAX(1, 4096 / channel_pitch);
    for (int64_t c = 0; c < channels; c += block) for (int64_t phase = 0; phase < p->phases; phase++) {
        const int64_t y0 = top * p->stride_y + phases[2 * phase] - p->pad_y;
        const int64_t x0 = left * p->stride_x + phases[2 * phase + 1] - p->pad_x;
        int64_t ys[2], xs[2];
        inside(y0, p->stride_y, p->staged_rows, p->height, ys);
        inside(x0, p->stride_x, pitch, p->width, xs);
        const int64_t count = xs[1] - xs[0], rows = ys[1] - ys[0], some = MIN(block, channels - c);
        const int is_whole = count == pitch && rows == p->staged_rows;
        float *plane = staged + c * channel_pitch + phase * p->plane, *to = plane + ys[0] * pitch + xs[0];
        const float *from = x + c * channel_stride + (y0 * p->row_stride + ys[0] * down);
        from += x0 * p->column_stride + xs[0] * across;
        for (int64_t i = 0; i < some && !is_whole && !has_padding; i++)
            fill(plane + i * channel_pitch, p->plane, padding);
        if (channel_stride == 1 && some >= 4) {
            for (int64_t i = 0; i < rows; i++)
                stage(to + i * pitch, channel_pitch, from + i * down, some, 1, count, across);
            continue;
        }
        for (int64_t k = 0; k < some; k++, to += channel_pitch, from += channel_stride) {
            for (int64_t i = 0; i < rows && across <= 4 && !phases[2 * phase + 1]; i++)
                for (int64_t j = 0; j < count * across; j += 16)
                    __builtin_prefetch(from + block * channel_stride + i * down + j, 0, 2);
            copy_window(to, pitch, from, (Window){rows, count, down, across}, padding);
        }
    }
}

// Taps of one filter that lie below each other in a plane, and so share their loads.
typedef struct {
    int32_t count, offset, first, step;
} Taps;

enum { MAX_TAPS = 5 };

INLINE void add_taps(Floats *sums, int rows, const float *x, int64_t pitch, const float *filter,
                     const Taps *taps, int count) {
    Floats weights[MAX_TAPS];
    UNROLLED(t, count) weights[t] = all(filter[taps->first + t * taps->step]);
    UNROLLED(i, rows + count - 1) {
        Floats row = load(x + i * pitch);
        __asm__("" : "+v"(row));  // or GCC loads it again for each tap
        UNROLLED(t, count) if (i >= t && i - t < rows) sums[i - t] = fused(row, weights[t], sums[i - t]);
    }
}

// The columns go from right to left, so that what spills over the end of a row is overwritten.
INLINE void depthwise_tiles(const Plan *p, const Taps *all_taps, float *dense, const float *staged,
                            const float *filter, int64_t height, int64_t width, int rows) {
    const int64_t pitch = p->pitch, last = p->block_height - rows;
    for (int64_t j = (width - 1) / LANES * LANES; j >= 0; j -= LANES)
        for (int64_t top = 0; top < height; top += rows) {
            const int64_t y = MIN(top, last);
            Floats sums[8];
            UNROLLED(i, rows) sums[i] = all(0);
            for (const Taps *taps = all_taps; taps->count; taps++) {
                const float *x = staged + taps->offset + y * pitch + j;
#define TAPS(n) case n: add_taps(sums, rows, x, pitch, filter, taps, n); break
                switch (taps->count) { TAPS(1); TAPS(2); TAPS(3); TAPS(4); TAPS(5); }
            }
            UNROLLED(i, rows) store(dense + (y + i) * width + j, sums[i]);
        }
}

// The sums of `count` groups with one filter each, as dense rows that are a plane apart.
static void depthwise(const Plan *p, const Call *call, float *dense, const float *staged,
                      const float *filters, int64_t count, int64_t height, int64_t width) {
    const Taps *taps = (const Taps *)(call->offsets + p->depth + 2 * p->phases);
#define TILES(n) \
    case n: \
        for (int64_t i = 0; i < count; i++, staged += p->channels * p->phases * p->plane) \
            depthwise_tiles(p, taps, dense + i * p->plane, staged, filters + i * p->depth, height, width, n); \
        return
    switch (p->tile_rows) { TILES(4); TILES(6); TILES(7); TILES(8); }
}

INLINE Floats larger(Floats a, Floats b) {
    return (Floats)((Ints)at_least(a, b) | (b != b));  // NaN if either is
}

static void pool(const Strip *s, int64_t columns) {
    for (int64_t column = 0; column < columns; column += 4 * LANES) {
        Floats peaks[4];
        UNROLLED(j, 4) peaks[j] = all(-INFINITY);
        for (int64_t k = 0; k < s->depth; k++) UNROLLED(j, 4)
            peaks[j] = larger(peaks[j], load(s->right + s->offsets[k] / 4 + column + j * LANES));
        UNROLLED(j, 4) store(s->sums + column + j * LANES, peaks[j]);
    }
}

static int over_patches(const Plan *p, const Call *call, float *scratch, int64_t task, int pools) {
    const int64_t first = take(&task, p->filters, p->block_filters);
    const int64_t left = take(&task, p->result_width, p->block_width);
    const int64_t top = take(&task, p->result_height, p->block_height);
    const int64_t first_group = take(&task, p->groups, p->block_groups), batch = task;
    const int64_t width = MIN(p->block_width, p->result_width - left);
    const int64_t height = MIN(p->block_height, p->result_height - top);
    const int64_t end = MIN(first + p->block_filters, p->filters), pixel = top * p->result_width + left;
    const int64_t pixels = p->result_height * p->result_width, columns = (height - 1) * p->pitch + width;
    const int64_t last_group = MIN(first_group + p->block_groups, p->groups);
    float *staged = NULL, *dense = scratch + ROWS * p->sums_pitch;
    for (int64_t group = first_group, ready = 0; group < last_group; group++, ready--) {
        if (ready) {
            staged += p->channels * p->phases * p->plane;
        } else {
            const float *x = call->x + batch * p->batch_stride + group * p->channels * p->channel_stride;
            ready = MIN(p->staged_groups, last_group - group), staged = scratch + p->staged_at;
            stage_patch(p, call, staged, x, ready * p->channels, top, left, pools ? -INFINITY : 0,
                        group > first_group);
        }
        if (!IS_INTEGER && !pools && p->tile_rows) {
            const Rows result = {call->y + (batch * p->groups + group) * pixels + pixel, pixels};
            depthwise(p, call, scratch, staged, call->weight + group * p->depth, ready, height, width);
            finish(result, (Rows){scratch, p->plane}, ready, height * width, call, batch, group, pixel);
            group += ready - 1, ready = 1;
            continue;
        }
        for (int64_t filter = first, rows; filter < end; filter += rows) {
            rows = strip_rows(end - filter);
            const int64_t channel = group * p->filters + filter;
            float *result = call->y + (batch * p->groups * p->filters + channel) * pixels + pixel;
            Strip strip = {p->depth, pools ? NULL : call->weight + channel * p->depth, p->depth, staged,
                           call->offsets, scratch, p->sums_pitch, 0, result, pixels};
            if (pools) pool(&strip, columns);
            else multiply_shifted(&strip, rows, columns);
            for (int64_t i = 0; i < rows; i++) {
                float *sums = scratch + i * p->sums_pitch;
                if (height > 1 && p->pitch > width) {
                    for (int64_t y = 0; y < height; y++)
                        for (int64_t j = 0; j < width; j += LANES)
                            store(dense + y * width + j, load(sums + y * p->pitch + j));
                    sums = dense;
                }
                finish((Rows){result + i * pixels}, (Rows){sums}, 1, height * width, call, batch, channel + i, pixel);
            }
        }
    }
    return DONE;
}

KERNEL(convolution, over_patches(p, call, scratch, task, 0))
KERNEL(max_pool, over_patches(p, call, scratch, task, 1))
