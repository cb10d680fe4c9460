// Turn a tensor into pairs of 16-bit levels, which is what the integer kernels multiply.
// Position `k` along the summed axis is paired with `k + half`, so both halves are read in order.

// The scale and zero point that round a value, and the zero point that is then subtracted.
typedef struct {
    Floats scale, zero, centre;
} Grid;

INLINE Ints centred(const Plan *p, const float *x, int64_t index, int64_t count, Grid grid) {
    if (count <= 0) return (Ints){0};
    const Ints is_there = LANE_NUMBERS < (int32_t)MIN(count, LANES);
    Floats levels;
    if (p->is_float) {
        const Floats low = all(-128 * p->is_signed), rounder = all(0x1.8p23f);
        levels = load_some(x + index, count) / grid.scale + rounder - rounder + grid.zero;
        levels = at_most(at_least(levels, low), low + 255);
    } else {
        levels = as_floats(load_bytes((const uint8_t *)x + index, count, p->is_signed));
    }
    return __builtin_convertvector(levels - grid.centre, Ints) & is_there;
}

INLINE void pair_at(const Plan *p, const Call *call, int64_t row, int64_t j, Grid grid) {
    const int64_t index = row * p->row_stride + j, count = p->columns - j;
    const int64_t others = row < p->paired_rows ? p->paired_columns - j : 0;
    const Floats pairs = paired(centred(p, call->x, index, count, grid),
                                centred(p, call->x, index + p->half, others, grid));
    store_some(call->y + row * p->columns + j, pairs, count);
}

INLINE Grid grid_at(const Plan *p, const Call *call, int64_t index, int64_t count) {
    const uint8_t *zero = (const uint8_t *)call->operands[0], *centre = (const uint8_t *)call->operands[1];
    return (Grid){load_some(call->weight + index, count),
                  as_floats(load_bytes(zero + index, count, p->is_signed)),
                  as_floats(load_bytes(centre + index, count, p->is_signed))};
}

static int pair_task(const Plan *plan, const Call *call, int64_t task) {
    const Plan own = *plan, *p = &own;  // which no store can change, so it stays in registers
    const int64_t start = take(&task, p->columns, p->block_columns), row = task;
    const int64_t end = MIN(start + p->block_columns, p->columns);
    const Grid first = grid_at(p, call, p->by_row * row, 1);
    const Grid grid = {all(first.scale[0]), all(first.zero[0]), all(first.centre[0])};
    for (int64_t j = start; j < end; j += LANES) {
        if (p->by_column) pair_at(p, call, row, j, grid_at(p, call, j, end - j));
        else pair_at(p, call, row, j, grid);
    }
    return DONE;
}

KERNEL(pair, pair_task(p, call, task))
