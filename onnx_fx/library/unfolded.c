// A convolution as a product. Its columns are the pixels of the result, and its depth is the taps of
// all channels. A block of that matrix is staged straight from the image, so no column is wasted.
// It takes no groups, and a stride of 1 or 2 along the rows.
#include "windows.h"

typedef struct {
    Blocks blocks;
    const Arguments *a;
    int64_t moves_at;
} Plan;

// Copy one vector of a channel's pixels, with zeros for those outside. With a stride of 2 it reads two.
typedef struct {
    Lanes low, high;
    int64_t from, to;
} Move;

// The moves that stage one channel. Each may spill into what a later one writes.
static Move *list_moves(const Arguments *a, Move *move, const Block b) {
    const int64_t top = b.column / a->across.result, left = b.column % a->across.result;
    for (int64_t i = 0, tap = 0; i < a->down.kernel; i++) for (int64_t j = 0; j < a->across.kernel; j++, tap++)
        for (int64_t column = 0, down = top, across = left; column < b.columns;) {
            const int64_t y = down * a->down.stride + i * a->down.dilation - a->down.before;
            const int64_t x = across * a->across.stride + j * a->across.dilation - a->across.before;
            const int64_t width = y >= 0 && y < a->x.size[2] ? a->x.size[3] : 0;
            *move++ = (Move){lanes_inside(x, width), lanes_inside(x + LANES, width), (width ? y : 0) * a->x.stride[2] + x,
                             panel_start(column / PANEL * PANEL, b.depth) + tap * PANEL + column % PANEL};
            const int64_t count = MIN(LANES - column % LANES, a->across.result - across);
            column += count, across += count;
            if (across == a->across.result) down++, across = 0;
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
static Upcoming upcoming(const Blocks *p, const Arguments *a, const float *x, int64_t k, int64_t column) {
    if (k >= p->depth) k = 0, column += p->block_columns;
    if (column >= p->columns) return (Upcoming){0};
    const int64_t taps = a->down.kernel * a->across.kernel, last = MIN(column + p->block_columns, p->columns) - 1;
    const int64_t first_line = column / a->across.result * a->down.stride - a->down.before;
    const int64_t last_line = last / a->across.result * a->down.stride - a->down.before + (a->down.kernel - 1) * a->down.dilation;
    const int64_t start = first_line * a->x.stride[2] + column % a->across.result * a->across.stride - a->across.before;
    const int64_t end = last_line * a->x.stride[2] + last % a->across.result * a->across.stride + a->across.kernel * a->across.dilation;
    // Of an image that is much wider than a block, that would be mostly other blocks' pixels.
    if (end - start > 4 * taps * p->block_columns) return (Upcoming){0};
    return (Upcoming){(const char *)(x + k / taps * a->x.stride[1] + start), MIN(p->block_depth, p->depth - k) / taps,
                      4 * a->x.stride[1], 4 * (end - start)};
}

static void unfolded_task(const void *plan, const Context *c, float *scratch, int64_t task) {
    const Blocks *p = plan;
    const Arguments *a = ((const Plan *)plan)->a;
    Block b = block_of(p, task);
    const int64_t taps = a->down.kernel * a->across.kernel;
    const float *x = a->x.data + b.batch * a->x.stride[0];
    float *staged = scratch + p->staged_at;
    Move *moves = (Move *)(scratch + ((const Plan *)plan)->moves_at), *end = NULL;
    for (; b.k < p->depth; b.k += p->block_depth) {
        const int64_t depth = MIN(p->block_depth, p->depth - b.k);
        if (depth != b.depth) b.depth = depth, end = list_moves(a, moves, b);
        const float *channel = x + b.k / taps * a->x.stride[1];
        for (int64_t k = 0; k < depth; k += taps, channel += a->x.stride[1]) {
            if (a->across.stride == 1) unfold(staged + k * PANEL, channel, moves, end, 1);
            else unfold(staged + k * PANEL, channel, moves, end, 2);
        }
        const float *loose = stage_loose(staged, b.columns, depth);
        multiply_block(p, c, scratch, a->w.data, b, loose, upcoming(p, a, x, b.k + depth, b.column));
    }
}

int64_t KERNEL(const void *arguments, const Context *c) {
    const Arguments *a = arguments;
    const int64_t batch = a->x.size[0], taps = a->down.kernel * a->across.kernel, depth = a->w.size[1] * taps;
    Plan p = {{a->y, a->w.size[0], a->down.result * a->across.result, depth, depth}, a};
    Blocks *s = &p.blocks;
    const int64_t threads = threads_for(c, (double)batch * s->rows * s->columns * depth);
    plan_blocks(s, batch % threads ? threads : 1, taps);
    const int64_t moves = taps * (parts(s->block_columns, LANES) + parts(s->block_columns, a->across.result) + 1);
    p.moves_at = pitch_of(s->scratch);
    return run_tasks(unfolded_task, &p, c, batch * block_count(s), p.moves_at + moves * sizeof(Move) / 4, threads);
}
