// Bilinear resizing of planes. Each row that is read is stretched once, and two such rows are blended.

// Where one result lies on an axis of the image.
typedef struct {
    int32_t low, high;
    float of_low, of_high;
} Between;

static void stretch(const Plan *p, float *restrict to, const float *restrict row, const Between *at) {
    const int64_t stride = p->column_stride;
    for (int64_t j = 0; j < p->result_width; j++)
        to[j] = row[at[j].low * stride] * at[j].of_low + row[at[j].high * stride] * at[j].of_high;
}

static int bilinear_task(const Plan *p, const Call *call, float *scratch, int64_t task) {
    const Between *down = (const Between *)call->offsets, *across = down + p->result_height;
    const float *x = call->x + task / p->channels * p->batch_stride + task % p->channels * p->channel_stride;
    const int64_t width = p->result_width;
    float *y = call->y + task * p->result_height * width;
    int64_t held[2] = {-1, -1};  // the even and the odd row that the scratch memory has
    for (int64_t i = 0; i < p->result_height; i++, y += width) {
        const int64_t rows[] = {down[i].low, down[i].high};
        UNROLLED(k, 2) if (held[rows[k] % 2] != rows[k])
            stretch(p, scratch + rows[k] % 2 * p->pitch, x + (held[rows[k] % 2] = rows[k]) * p->row_stride, across);
        const float *low = scratch + rows[0] % 2 * p->pitch, *high = scratch + rows[1] % 2 * p->pitch;
        const Floats of_low = all(down[i].of_low), of_high = all(down[i].of_high);
        for (int64_t j = 0; j < width; j += LANES)
            store_some(y + j, fused(load(low + j), of_low, load(high + j) * of_high), width - j);
    }
    return DONE;
}

KERNEL(bilinear, bilinear_task(p, call, scratch, task))
