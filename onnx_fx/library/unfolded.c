// A convolution as a product. Its columns are the pixels of the result, and its depth is the taps of
// all channels. A block of that matrix is staged straight from the image, so no column is wasted.

// Copy one vector of a channel's pixels, with zeros for those outside. With a stride of 2 it reads two.
typedef struct {
    Lanes low, high;
    int64_t from, to;
} Move;

// The moves that stage one channel. Each may spill into what a later one writes.
static Move *list_moves(const Plan *p, Move *move, const Block b) {
    const int64_t top = b.column / p->result_width, left = b.column % p->result_width;
    for (int64_t i = 0, tap = 0; i < p->kernel_height; i++) for (int64_t j = 0; j < p->kernel_width; j++, tap++)
        for (int64_t column = 0, down = top, across = left; column < b.columns;) {
            const int64_t y = down * p->stride_y + i * p->dilation_y - p->pad_y;
            const int64_t x = across * p->stride_x + j * p->dilation_x - p->pad_x;
            const int64_t width = y >= 0 && y < p->height ? p->width : 0;
            *move++ = (Move){lanes_inside(x, width), lanes_inside(x + LANES, width), (width ? y : 0) * p->line_stride + x,
                             panel_start(column / PANEL * PANEL, b.depth) + tap * PANEL + column % PANEL};
            const int64_t count = MIN(LANES - column % LANES, p->result_width - across);
            column += count, across += count;
            if (across == p->result_width) down++, across = 0;
        }
    return move;
}

INLINE void unfold(float *to, const float *x, const Move *move, const Move *end, int stride) {
    for (; move < end; move++) {
        const Floats low = load_lanes(x + move->from, move->low);
        store(to + move->to, stride == 1 ? low : SHUFFLED(low, load_lanes(x + move->from + LANES, move->high), EVEN));
    }
}

// The lines of the image that the next block reads.
static Upcoming upcoming(const Plan *p, const float *x, int64_t k, int64_t column) {
    if (k >= p->depth) k = 0, column += p->block_columns;
    if (column >= p->columns) return (Upcoming){0};
    const int64_t taps = p->kernel_height * p->kernel_width, last = MIN(column + p->block_columns, p->columns) - 1;
    const int64_t first_line = column / p->result_width * p->stride_y - p->pad_y;
    const int64_t last_line = last / p->result_width * p->stride_y - p->pad_y + (p->kernel_height - 1) * p->dilation_y;
    const int64_t start = first_line * p->line_stride + column % p->result_width * p->stride_x - p->pad_x;
    const int64_t end = last_line * p->line_stride + last % p->result_width * p->stride_x + p->kernel_width * p->dilation_x;
    // Of an image that is much wider than a block, that would be mostly other blocks' pixels.
    if (end - start > 4 * taps * p->block_columns) return (Upcoming){0};
    return (Upcoming){(const char *)(x + k / taps * p->channel_stride + start), MIN(p->block_depth, p->depth - k) / taps,
                      4 * p->channel_stride, 4 * (end - start)};
}

static int unfolded_task(const Plan *p, const Call *call, float *scratch, int64_t task) {
    Block b = block_of(p, task);
    const int64_t taps = p->kernel_height * p->kernel_width;
    const float *x = call->x + b.batch * p->batch_stride;
    float *staged = scratch + p->staged_at;
    Move *moves = (Move *)(scratch + p->moves_at), *end = NULL;
    for (; b.k < p->depth; b.k += p->block_depth) {
        const int64_t depth = MIN(p->block_depth, p->depth - b.k);
        if (depth != b.depth) b.depth = depth, end = list_moves(p, moves, b);
        const float *channel = x + b.k / taps * p->channel_stride;
        for (int64_t k = 0; k < depth; k += taps, channel += p->channel_stride) {
            if (p->stride_x == 1) unfold(staged + k * PANEL, channel, moves, end, 1);
            else unfold(staged + k * PANEL, channel, moves, end, 2);
        }
        const float *loose = stage_loose(staged, b.columns, depth);
        multiply_block(p, call, scratch, call->weight, b, loose, upcoming(p, x, b.k + depth, b.column));
    }
    return DONE;
}

KERNEL(unfolded, unfolded_task(p, call, scratch, task))
