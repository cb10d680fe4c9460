// Convolutions and max pooling of images whose channels are planes. The filters are read where they
// lie. A staged patch is taken as one long row, and what falls between two rows is dropped.

// A patch has one plane for each channel and phase of the stride, in which each tap is a shift.
// Only the pixels are written, so with `has_padding` the padding of the last patch stays.
static void stage_patch(const Plan *p, const Call *call, float *staged, const float *x,
                        int64_t top, int64_t left, float padding, int has_padding) {
    const int32_t *phases = call->offsets + p->depth;
    const int64_t down = p->stride_y * p->row_stride, across = p->stride_x * p->column_stride;
    const int64_t channel_pitch = p->phases * p->plane;
    for (int64_t phase = 0; phase < p->phases; phase++) {
        const int64_t y0 = top * p->stride_y + phases[2 * phase] - p->pad_y;
        const int64_t x0 = left * p->stride_x + phases[2 * phase + 1] - p->pad_x;
        int64_t ys[2], xs[2];
        inside(y0, p->stride_y, p->staged_rows, p->height, ys);
        inside(x0, p->stride_x, p->pitch, p->width, xs);
        const int64_t count = xs[1] - xs[0], rows = ys[1] - ys[0];
        const int is_whole = count == p->pitch && rows == p->staged_rows;
        float *plane = staged + phase * p->plane, *to = plane + ys[0] * p->pitch + xs[0];
        const float *from = x + (y0 * p->row_stride + ys[0] * down);
        from += x0 * p->column_stride + xs[0] * across;
        for (int64_t c = 0; c < p->channels && !is_whole && !has_padding; c++)
            fill(plane + c * channel_pitch, p->plane, padding);
        if (p->channel_stride == 1 && p->channels >= 4) {
            for (int64_t i = 0; i < rows; i++)
                stage(to + i * p->pitch, channel_pitch, from + i * down, p->channels, 1, count, across);
            continue;
        }
        for (int64_t c = 0; c < p->channels; c++, to += channel_pitch, from += p->channel_stride)
            for (int64_t i = 0; i < rows; i++)
                copy_strided(to + i * p->pitch, from + i * down, count, across);
    }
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

INLINE int over_patches(const Plan *p, const Call *call, float *scratch, int64_t task, int pools) {
    const int64_t first = take(&task, p->filters, p->block_filters);
    const int64_t left = take(&task, p->result_width, p->block_width);
    const int64_t top = take(&task, p->result_height, p->block_height);
    const int64_t first_group = take(&task, p->groups, p->block_groups), batch = task;
    const int64_t width = MIN(p->block_width, p->result_width - left);
    const int64_t height = MIN(p->block_height, p->result_height - top);
    const int64_t end = MIN(first + p->block_filters, p->filters), pixel = top * p->result_width + left;
    const int64_t pixels = p->result_height * p->result_width, columns = (height - 1) * p->pitch + width;
    float *staged = scratch + p->staged_at, *dense = scratch + ROWS * p->sums_pitch;
    for (int64_t group = first_group; group < MIN(first_group + p->block_groups, p->groups); group++) {
        const float *x = call->x + batch * p->batch_stride + group * p->channels * p->channel_stride;
        stage_patch(p, call, staged, x, top, left, pools ? -INFINITY : 0, group > first_group);
        for (int64_t filter = first, rows; filter < end; filter += rows) {
            rows = strip_rows(end - filter);
            const int64_t channel = group * p->filters + filter;
            float *result = call->y + (batch * p->groups * p->filters + channel) * pixels + pixel;
            Strip strip = {p->depth, pools ? NULL : call->weight + channel * p->depth, p->depth, staged,
                           call->offsets, scratch, p->sums_pitch, 0, result, pixels};
            if (pools) pool(&strip, columns);
            else multiply_shifted(&strip, rows, columns);
            for (int64_t i = 0; i < rows; i++) {
                const float *sums = scratch + i * p->sums_pitch;
                if (height > 1 && p->pitch > width) {
                    for (int64_t y = 0; y < height; y++)
                        for (int64_t j = 0; j < width; j += LANES)
                            store(dense + y * width + j, load(sums + y * p->pitch + j));
                    sums = dense;
                }
                finish(result + i * pixels, sums, height * width, call, batch, channel + i, pixel);
            }
        }
    }
    return DONE;
}

KERNEL(convolution, over_patches(p, call, scratch, task, 0))
KERNEL(max_pool, over_patches(p, call, scratch, task, 1))
