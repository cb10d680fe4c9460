// Exact products of 8-bit rows with an 8-bit weight of shape [depth, columns], four levels a lane.
//
// Rows are made unsigned and the weight signed, and the zero points are accounted for at the end.
// Where BYTES_SATURATE, the instruction adds two products in 16 bits, which holds them only if the
// two weights sum to at most 128 in size. A panel with larger ones is widened to 16 bits.
#include "tiles.h"

// The rows of `a` and `b` are contiguous, and no size is 0. `a` holds a level in each 32 bits.
typedef struct {
    float *y;
    TENSOR(const int32_t, 2) a;
    TENSOR(const uint8_t, 2) b;
    TENSOR(const int32_t, 1) a_zero, b_zeros;
    int64_t a_is_signed, b_is_signed;
} Arguments;

typedef struct {
    const Arguments *a;
    int64_t rows, depth, columns, quads, zero;
    int64_t block_rows, task_columns, block_columns, pitch, left_pitch, panel_size, left_at, terms_at, wide_at, staged_at;
} Plan;

typedef struct {
    Ints levels[PANEL_VECTORS];
} PanelRow;

// The weight's columns of one panel. Its rows follow, and then as many extra ones if it is wide.
typedef struct {
    Ints offsets[PANEL_VECTORS], zeros[PANEL_VECTORS];
    union {
        struct { int32_t is_wide, has_zeros; };
        PanelRow room;
    };
    PanelRow rows[];
} Panel;

enum { GROUP = 4 * LANES };

#ifdef BYTES_SATURATE
#define MAY_WIDEN 1
// It has bits in an upper byte unless each sum of two levels is between -128 and 127.
#define excess_of(levels) (Ints)((Shorts)multiply_bytes(all_ints(0x01010101), levels) + 128)
#else
#define MAY_WIDEN 0
#define excess_of(levels) 0
#endif

// `terms` holds what each row's sums gain for each unit of the weight's zero point.
INLINE void byte_tile(const Plan *p, float *to, const int32_t *left, const int32_t *terms, const Panel *panel, int rows,
                      int is_wide) {
    const int64_t depth = p->quads << is_wide, left_pitch = p->left_pitch << is_wide, pitch = p->pitch;
    Ints sums[ROWS][PANEL_VECTORS];
    UNROLLED(i, rows) UNROLLED(j, PANEL_VECTORS) sums[i][j] = panel->offsets[j];
    _Pragma("GCC unroll 2") for (int64_t k = 0; k < depth; k++) UNROLLED(i, rows) {
        const Ints *levels = panel->rows[k].levels;
        const int32_t *x = left + i * left_pitch + k;
        if (is_wide) UNROLLED(j, PANEL_VECTORS) sums[i][j] = dot_shorts(sums[i][j], all_ints(*x), levels[j]);
        else UNROLLED(j, PANEL_VECTORS / 2) dot_bytes_twice(sums[i] + 2 * j, x, levels + 2 * j);
    }
    UNROLLED(i, rows) UNROLLED(j, PANEL_VECTORS) {
        const Ints sum = panel->has_zeros ? sums[i][j] + panel->zeros[j] * terms[i] : sums[i][j];
        store(to + i * pitch + j * LANES, (Floats)sum);
    }
}

static __attribute__((noinline)) void multiply_rows(const Plan *p, float *to, const int32_t *left, const int32_t *terms,
                                                     const Panel *panel, int64_t rows) {
#define BYTE_CASE(n) case n: return MAY_WIDEN && panel->is_wide ? byte_tile(p, to, left, terms, panel, n, 1) \
                                                                : byte_tile(p, to, left, terms, panel, n, 0)
    switch (rows) { BYTE_CASE(1); BYTE_CASE(2); BYTE_CASE(3); BYTE_CASE(4); BYTE_CASE(5); BYTE_CASE(6); }
}

INLINE Panel *panel_at(const Plan *p, float *staged, int64_t column) {
    return (Panel *)(staged + column / PANEL * p->panel_size);
}

// The elements of the low or the high half of each 16 bytes of `a`, each followed by that of `b`.
#define PAIR(at, count) at, at + count
#define LOW_OF_SHORTS(i) PAIR((i) / 4 * 8 + (i) % 4, 2 * LANES)
#define HIGH_OF_SHORTS(i) PAIR((i) / 4 * 8 + (i) % 4 + 4, 2 * LANES)
#define TWO_PAIRS(at) PAIR(at, 4 * LANES), PAIR(at + 1, 4 * LANES)
#define LOW_OF_BYTES(i) TWO_PAIRS((i) / 4 * 16 + (i) % 4 * 2)
#define HIGH_OF_BYTES(i) TWO_PAIRS((i) / 4 * 16 + (i) % 4 * 2 + 8)
#define PAIRED_SHORTS(a, b, half) SHUFFLE(Shorts, a, b, FOR_LANES(half##_OF_SHORTS))
#define PAIRED_BYTES(a, b, half) (Shorts) SHUFFLE(Bytes, a, b, FOR_LANES(half##_OF_BYTES))
// Moves each four columns to where two rounds of such pairing put them back in order.
#define DEALT(i) (i) % 4 * (LANES / 4) + (i) / 4

INLINE Bytes dealt(const uint8_t *from, int64_t count, Ints flip) {
    Ints x;
    if (__builtin_expect(count >= GROUP, 1)) x = *(const Ints *)from;
    else x = *(const Ints *)memcpy((Ints[]){flip}, from, MAX(count, 0));
    return (Bytes)(SHUFFLED(x, x, DEALT) ^ flip);
}

// Put each four rows of the weight side by side. Beyond its edges there are zeros.
static void interleave(const Plan *plan, float *staged, const uint8_t *from, int64_t columns) {
    const Plan own = *plan, *p = &own;  // which no store can change, so it stays in registers
    const int64_t pitch = p->a->b.stride[0];
    const Ints flip = all_ints(p->a->b_is_signed ? 0 : 0x80808080);
    for (int64_t k = 0; k < p->quads; k++, from += 4 * pitch) {
        Panel *panel = (Panel *)staged;
        for (int64_t i = 0; i < columns; i += GROUP, panel = panel_at(p, (float *)panel, GROUP)) {
            Bytes r[4];
            UNROLLED(j, 4) __builtin_prefetch(from + (j + 16) * pitch + i, 0, 2);
            UNROLLED(j, 4) r[j] = dealt(from + j * pitch + i, 4 * k + j < p->depth ? columns - i : 0, flip);
            const Shorts a = PAIRED_BYTES(r[0], r[1], LOW), b = PAIRED_BYTES(r[2], r[3], LOW);
            const Shorts c = PAIRED_BYTES(r[0], r[1], HIGH), d = PAIRED_BYTES(r[2], r[3], HIGH);
            const Shorts quads[] = {PAIRED_SHORTS(a, b, LOW), PAIRED_SHORTS(a, b, HIGH), PAIRED_SHORTS(c, d, LOW), PAIRED_SHORTS(c, d, HIGH)};
            UNROLLED(j, 4) panel_at(p, (float *)panel, j * LANES)->rows[k].levels[j % PANEL_VECTORS] = (Ints)quads[j];
        }
    }
}

INLINE int is_any(Ints x) { return sum_of((Floats)(x != 0)) != 0; }

// The even levels of each word stay in its row, and the odd ones go into one of the extra rows.
static void widen_panel(const Plan *p, Panel *panel) {
    for (int64_t k = 0; k < p->quads; k++) UNROLLED(j, PANEL_VECTORS) {
        const Shorts levels = (Shorts)panel->rows[k].levels[j];
        panel->rows[k].levels[j] = (Ints)(levels << 8 >> 8), panel->rows[p->quads + k].levels[j] = (Ints)(levels >> 8);
    }
}

// The same for the staged rows, whose levels are unsigned. Each vector may spill into a later one.
static void widen_rows(const Plan *p, int32_t *to, const int32_t *left, int64_t rows) {
    for (int64_t i = 0; i < rows; i++, to += 2 * p->left_pitch, left += p->left_pitch)
        for (int odd = 0; odd < 2; odd++) for (int64_t k = 0; k < p->quads; k += LANES)
            *(Ints *)(to + odd * p->quads + k) = *(const Ints *)(left + k) >> 8 * odd & 0x00ff00ff;
}

// Fill in the rest of a panel that has its rows.
static void complete(const Plan *p, Panel *panel, int64_t column) {
    const Arguments *a = p->a;
    Ints excess = {0}, any_zero = {0};
    UNROLLED(j, PANEL_VECTORS) {
        Ints total = {0}, zero;
        for (int64_t k = 0; k < p->quads; k++) {
            const Ints levels = panel->rows[k].levels[j];
            excess |= excess_of(levels), total = dot_flipped_bytes(total, all_ints(0x01010101), levels);
        }
        for (int i = 0; i < LANES; i++) zero[i] = a->b_zeros.data[MIN(column + j * LANES + i, p->columns - 1) * a->b_zeros.stride[0]];
        zero -= a->b_is_signed ? 0 : 128;
        panel->offsets[j] = total * (int32_t)(BYTES_OFFSET - p->zero), panel->zeros[j] = zero, any_zero |= zero;
    }
    panel->has_zeros = is_any(any_zero), panel->is_wide = MAY_WIDEN && is_any(excess & ~0x00ff00ff);
    if (panel->is_wide) widen_panel(p, panel);
}

// Write a row's levels as flipped unsigned bytes, and return their sum. What is past its end meets only zeros.
static int32_t stage_row(const Plan *p, uint8_t *to, const int32_t *row) {
    const int32_t shift = p->a->a_is_signed ? 128 : 0;
    Ints totals = {0};
    int64_t k = 0;
    for (; k + GROUP <= p->depth; k += GROUP) {
        Ints x[4];
        UNROLLED(j, 4) totals += x[j] = *(const Ints *)(row + k + j * LANES) + shift;
        const Ints low = SHUFFLED(x[0], x[1], EVEN) | SHUFFLED(x[0], x[1], ODD) << 8;
        const Ints high = SHUFFLED(x[2], x[3], EVEN) | SHUFFLED(x[2], x[3], ODD) << 8;
        *(Ints *)(to + k) = (SHUFFLED(low, high, EVEN) | SHUFFLED(low, high, ODD) << 16) ^ all_ints(BYTES_FLIP);
    }
    int32_t total = 0;
    for (; k < p->depth; k++) total += row[k] + shift, to[k] = (row[k] + shift) ^ BYTES_OFFSET;
    UNROLLED(i, LANES) total += totals[i];
    return total;
}

static void bytes_task(const void *plan, const Context *c, float *sums, int64_t task) {
    const Plan *p = plan;
    const Arguments *a = p->a;
    const int64_t start = next_block(&task, p->columns, p->task_columns), first = task * p->block_rows;
    const int64_t end = MIN(start + p->task_columns, p->columns), rows = MIN(p->block_rows, p->rows - first);
    int32_t *left = (int32_t *)(sums + p->left_at), *terms = (int32_t *)(sums + p->terms_at);
    float *staged = sums + p->staged_at;
    int32_t *wide = NULL;
    for (int64_t i = 0; i < rows; i++)
        terms[i] = p->depth * p->zero - stage_row(p, (uint8_t *)(left + i * p->left_pitch), a->a.data + (first + i) * a->a.stride[0]);
    for (int64_t column = start; column < end; column += p->block_columns) {
        const int64_t columns = MIN(p->block_columns, end - column);
        const uint8_t *weight = a->b.data + column;
        interleave(p, staged, weight, columns);
        for (int64_t j = 0; j < columns; j += PANEL) {
            complete(p, panel_at(p, staged, j), column + j);
            if (!wide && panel_at(p, staged, j)->is_wide) widen_rows(p, wide = (int32_t *)(sums + p->wide_at), left, rows);
        }
        const int64_t later = MIN(p->block_columns, end - column - columns);
        Upcoming next = {(const char *)weight + columns, later ? p->depth : 0, a->b.stride[0], later};
        const int64_t share = parts(p->depth * parts(later, 64), parts(rows, ROWS) * parts(columns, PANEL));
        for (int64_t row = 0, count; row < rows; row += count) {
            count = strip_rows(rows - row);
            const float *result = a->y + (first + row) * p->columns + column;
            for (int64_t j = 0; j < columns; j += PANEL) {
                const Panel *panel = panel_at(p, staged, j);
                fetch(&next, share);
                for (int64_t i = 0; i < count; i++) UNROLLED(line, PANEL / 16)
                    __builtin_prefetch(result + i * p->columns + j + 16 * line, 1, 2);
                multiply_rows(p, sums + j, panel->is_wide ? wide + 2 * row * p->left_pitch : left + row * p->left_pitch,
                              terms + row, panel, count);
            }
            finish(c, sums, p->pitch, 0, first + row, count, column, columns);
        }
    }
}

// ---- Few rows do not repay staging, and read the weight where it lies.
//
// Two rows of the weight are interleaved as 16-bit integers, of which each holds two columns: 256
// times the odd one plus the even one. They are multiplied whole, and so are their upper bytes.

enum { FEW_ROWS = 4, STREAMS = 8, STREAMED_COLUMNS = 2048 };

// Add one row's products with STREAMS rows of the weight. The last group of columns overlaps the one before.
static void stream(const Arguments *a, Ints *sums, const int32_t *left, const uint8_t *weight, int64_t columns) {
    const int64_t pitch = a->b.stride[0];
    const Ints flip = all_ints(a->b_is_signed ? 0x00800080 : 0x80008000);  // to a signed and an unsigned byte
    Ints x[STREAMS / 2];
    UNROLLED(k, STREAMS / 2) x[k] = all_ints(left[k]);
    for (int64_t column = 0; column < columns; column += GROUP, sums += 4) {
        const uint8_t *from = weight + MIN(column, columns - GROUP);
        // The next rows, in the order in which they lie. The processor does not follow so many short streams.
        if (pitch == columns) UNROLLED(k, STREAMS * GROUP / 64) __builtin_prefetch(weight + STREAMS * (pitch + column) + 64 * k, 0, 3);
        Ints held[4];
        UNROLLED(j, 4) held[j] = sums[j];
        UNROLLED(k, STREAMS / 2) {
            Shorts upper = *(const Shorts *)(from + 2 * k * pitch), lower = *(const Shorts *)(from + (2 * k + 1) * pitch);
            IN_REGISTER(upper);
            IN_REGISTER(lower);
            const Shorts pairs[] = {PAIRED_SHORTS(upper, lower, LOW), PAIRED_SHORTS(upper, lower, HIGH)};
            UNROLLED(j, 2) {
                const Ints whole = (Ints)pairs[j] ^ flip, odd = (Ints)((Shorts)whole >> 8);
                held[2 * j] = dot_shorts(held[2 * j], x[k], whole), held[2 * j + 1] = dot_shorts(held[2 * j + 1], x[k], odd);
            }
        }
        UNROLLED(j, 4) sums[j] = held[j];
    }
}

// Put one row's sums in the order of the columns. `total` is the sum of its centred levels.
static void unstream(const Plan *p, int32_t *row, int32_t total, int64_t first, int64_t columns) {
    const Arguments *a = p->a;
    const int32_t *zeros = a->b_zeros.data + first * a->b_zeros.stride[0];
    const int32_t even_gain = a->b_is_signed ? -128 * total : 0, odd_gain = a->b_is_signed ? 0 : 128 * total;
    for (int64_t column = 0; column < columns; column += GROUP) {
        Ints pairs[2][2];
        UNROLLED(half, 2) {
            const Ints *held = (const Ints *)(row + column) + 2 * half;
            const Ints even = held[0] - held[1] * 256 + even_gain, odd = held[1] + odd_gain;
            pairs[half][0] = SHUFFLED(even, odd, LOW_PAIRS), pairs[half][1] = SHUFFLED(even, odd, HIGH_PAIRS);
        }
        const int64_t start = MIN(column, columns - GROUP);
        UNROLLED(i, GROUP / 8) memcpy(row + start + 8 * i, (const int32_t *)pairs[i % 2] + i / 2 * 8, 32);
        UNROLLED(j, 4) *(Ints *)(row + start + j * LANES) -=
            total * (a->b_zeros.stride[0] ? *(const Ints *)(zeros + start + j * LANES) : all_ints(*zeros));
    }
}

typedef int16_t Halves __attribute__((vector_size(2 * LANES), aligned(1)));

// Write a row's centred levels, and return their sum. The last few move up, to meet the weight's last STREAMS rows.
static int32_t centre_row(const Plan *p, int16_t *to, const int32_t *row) {
    const int32_t zero = *p->a->a_zero.data;
    Ints totals = {0};
    int32_t total = 0;
    int64_t k = 0;
    for (; k + LANES <= p->depth; k += LANES) {
        const Ints x = *(const Ints *)(row + k) - zero;
        totals += x, *(Halves *)(to + k) = __builtin_convertvector(x, Halves);
    }
    for (; k < p->depth; k++) total += to[k] = row[k] - zero;
    UNROLLED(i, LANES) total += totals[i];
    const int64_t rest = k % STREAMS;
    if (rest) memmove(to + k + STREAMS - 2 * rest, to + k - rest, 2 * rest), memset(to + k - rest, 0, 2 * (STREAMS - rest));
    return total;
}

static void streaming_task(const void *plan, const Context *c, float *sums, int64_t task) {
    const Plan *p = plan;
    const Arguments *a = p->a;
    const int64_t end = MIN((task + 1) * p->task_columns, p->columns);
    int32_t *left = (int32_t *)(sums + p->left_at), totals[FEW_ROWS];
    for (int64_t i = 0; i < p->rows; i++)
        totals[i] = centre_row(p, (int16_t *)(left + i * p->left_pitch), a->a.data + i * a->a.stride[0]);
    for (int64_t column = task * p->task_columns; column < end; column += p->block_columns) {
        // A last block of less than a group starts earlier, and finishes only its own columns.
        const int64_t own = MIN(p->block_columns, end - column), columns = MAX(own, GROUP), first = column + own - columns;
        fill(sums, p->rows * p->pitch, 0);
        for (int64_t k = 0; k < p->depth; k += STREAMS) for (int64_t i = 0; i < p->rows; i++)
            stream(a, (Ints *)(sums + i * p->pitch), left + i * p->left_pitch + k / 2,
                   a->b.data + MIN(k, p->depth - STREAMS) * a->b.stride[0] + first, columns);
        for (int64_t i = 0; i < p->rows; i++) unstream(p, (int32_t *)(sums + i * p->pitch), totals[i], first, columns);
        finish(c, sums + columns - own, p->pitch, 0, 0, p->rows, column, own);
    }
}

static int64_t run_streaming(Plan *p, const Context *c, int64_t threads) {
    p->task_columns = evened(p->columns, parts(p->columns, threads), 64);
    p->block_columns = evened(p->task_columns, STREAMED_COLUMNS, 64);
    p->pitch = pitch_of(p->block_columns), p->left_pitch = pitch_of((p->depth + STREAMS) / 2), p->left_at = p->rows * p->pitch;
    return run_tasks(streaming_task, p, c, parts(p->columns, p->task_columns), p->left_at + p->rows * p->left_pitch, threads);
}

// In lanes of four levels: a block of the weight and one of the rows fit a cache of 512 KB.
enum { WEIGHT_SIZE = 1 << 15, ROWS_SIZE = 1 << 16, MAX_COLUMNS = 512 };

int64_t KERNEL(const void *arguments, const Context *c) {
    const Arguments *a = arguments;
    Plan p = {a, a->a.size[0], a->a.size[1], a->b.size[1], parts(a->a.size[1], 4), *a->a_zero.data + 128 * a->a_is_signed};
    const int64_t threads = threads_for(c, (double)MAX(p.rows, 8) * p.depth * p.columns / 2);
    if (p.rows <= FEW_ROWS && p.columns >= GROUP && p.depth >= STREAMS && a->b_zeros.stride[0] <= 1) return run_streaming(&p, c, threads);
    p.block_rows = evened(p.rows, MAX(ROWS_SIZE / p.quads, 8 * ROWS), ROWS);
    p.task_columns = evened(p.columns, parts(p.columns, parts(p.rows, p.block_rows) % threads ? threads : 1), 64);
    p.block_columns = evened(p.task_columns, MIN(WEIGHT_SIZE / p.quads, MAX_COLUMNS), 64);
    p.pitch = pitch_of(p.block_columns), p.left_pitch = pitch_of(p.quads);
    p.panel_size = pitch_of((3 + (1 + MAY_WIDEN) * p.quads) * PANEL);
    p.left_at = ROWS * p.pitch + SLACK, p.terms_at = p.left_at + p.block_rows * p.left_pitch;
    p.wide_at = p.terms_at + pitch_of(p.block_rows), p.staged_at = p.wide_at + MAY_WIDEN * 2 * p.block_rows * p.left_pitch;
    const int64_t tasks = parts(p.rows, p.block_rows) * parts(p.columns, p.task_columns);
    return run_tasks(bytes_task, &p, c, tasks, p.staged_at + p.block_columns / PANEL * p.panel_size, threads);
}
