// The inner loop of every product: a tile of sums that stays in registers.
//
// The left operand is read where it lies, one element at a time. The right one is a staged copy. It
// is either cut into panels, or has row `k` at `offsets[k]` bytes, so that rows may overlap.

enum { PANEL_VECTORS = LANES / 4, PANEL = PANEL_VECTORS * LANES };

typedef struct {
    int64_t depth;
    const float *left;
    int64_t left_pitch;
    const float *right;
    const int32_t *offsets;
    float *sums;
    int64_t sums_pitch;
    int continues;  // whether to add to the sums that are there
    // Where the results will go, if that is to be fetched while the sums are computed.
    float *destination;
    int64_t destination_pitch;
    const float *ahead;  // rows to fetch, if not the next strip of the left operand
    // With a bias, a tile adds that of each row, clamps, and writes straight to the destination.
    const float *bias;
    float low, high;
    int turn;  // which half of the rows ahead the next tile fetches
} Strip;

// A panel has a row to spare, so that panels start in different sets of the cache.
INLINE int64_t panel_start(int64_t column, int64_t depth) { return column * (depth + 1); }

INLINE void tile(Strip *s, int64_t column, int rows, int vectors, int in_panels) {
    Floats sums[ROWS][8];
    const int64_t depth = s->depth;
    const float *left[ROWS], *right = s->right + (in_panels ? panel_start(column, depth) : column);
    const int32_t *offsets = s->offsets;
    __asm__("" : "+r"(right));  // or GCC adds the column again at every step
    UNROLLED(i, rows) {
        left[i] = s->left + i * s->left_pitch;
        UNROLLED(j, vectors) sums[i][j] = all(0);
    }
    if (s->destination) UNROLLED(i, rows) UNROLLED(j, (vectors * LANES + 15) / 16)
        __builtin_prefetch(s->destination + i * s->destination_pitch + column + 16 * j, 1, 2);
    const int64_t left_pitch = s->left_pitch;
    const float *ahead = (s->ahead ? s->ahead : s->left + rows * left_pitch) + (s->turn ^= 1) * ROWS / 2 * left_pitch;
    int64_t k = 0;
#define ADD_PRODUCTS(k) { \
        Floats b[8]; \
        const float *row = in_panels ? right + (k) * PANEL : (const float *)((const char *)right + offsets[k]); \
        UNROLLED(j, vectors) b[j] = load(row + j * LANES); \
        UNROLLED(i, rows) { \
            Floats a = all(left[i][k]); \
            UNROLLED(j, vectors) sums[i][j] = (IS_INTEGER ? fused_pairs : fused_in_place)(a, b[j], sums[i][j]); \
        } \
    }
    for (; k + 4 <= depth; k += 4) {
        // It lags, since with a pitch of 4 KB it would evict the very lines that are being read.
        UNROLLED(i, ROWS / 2) __builtin_prefetch(ahead + i * left_pitch + k - 32, 0, 2);
        UNROLLED(step, 4) ADD_PRODUCTS(k + step)
    }
    _Pragma("GCC unroll 1") for (; k < depth; k++) ADD_PRODUCTS(k)
    float *out = s->sums + column;
    int64_t pitch = s->sums_pitch;
    if (s->continues) UNROLLED(i, rows) UNROLLED(j, vectors) {
        Floats x = sums[i][j], y = load(out + i * pitch + j * LANES);
        sums[i][j] = IS_INTEGER ? (Floats)((Ints)x + (Ints)y) : x + y;
    }
    if (in_panels && !IS_INTEGER && s->bias) {
        const Floats low = all(s->low), high = all(s->high);
        const float *bias = s->bias;
        out = s->destination + column, pitch = s->destination_pitch;
        UNROLLED(i, rows) UNROLLED(j, vectors) sums[i][j] = at_most(at_least(sums[i][j] + bias[i], low), high);
    }
    UNROLLED(i, rows) UNROLLED(j, vectors) store(out + i * pitch + j * LANES, sums[i][j]);
}

INLINE void tiles(Strip *s, int64_t columns, int rows, int vectors, int in_panels) {
    int64_t column = 0;
    for (; columns - column > (vectors > 4 ? vectors / 2 : vectors - 1) * LANES; column += vectors * LANES)
        tile(s, column, rows, vectors, in_panels);
    const int64_t rest = parts(columns - column, LANES);
    if (column >= columns) return;
    if (vectors > 4) tile(s, column, rows, vectors / 2, in_panels);
    else if (vectors > 3 && rest == 3) tile(s, column, rows, 3, in_panels);
    else if (vectors > 2 && rest == 2) tile(s, column, rows, 2, in_panels);
    else tile(s, column, rows, 1, in_panels);
}

// Up to ROWS rows of sums, and columns up to the end of a panel.
static void multiply_panels(Strip *s, int64_t rows, int64_t columns) {
#define CASE(n) case n: return tiles(s, columns, n, PANEL_VECTORS, 1)
    switch (rows) { CASE(1); CASE(2); CASE(3); CASE(4); CASE(5); CASE(6); }
}

// Up to ROWS rows of sums, and up to SLACK columns more than are asked for.
static void multiply_shifted(Strip *s, int64_t rows, int64_t columns) {
    switch (rows) {
    case 1: return tiles(s, columns, 1, 8, 0);
    case 2: return tiles(s, columns, 2, LANES / 2, 0);
    case 3: return tiles(s, columns, 3, LANES == 16 ? 4 : 3, 0);
    case 4: return tiles(s, columns, 4, PANEL_VECTORS, 0);
    case 5: return tiles(s, columns, 5, PANEL_VECTORS, 0);
    case 6: return tiles(s, columns, 6, PANEL_VECTORS, 0);
    }
}

// How many of the remaining rows to take, so that the last strip is not a thin one.
INLINE int64_t strip_rows(int64_t remaining) {
    return remaining == 7 || remaining == 8 ? 4 : MIN(remaining, ROWS);
}

// How many of the columns go into panels. A few that would leave most of a vector empty, as the last
// of 7 by 7 pixels does, are loose: each is staged as one run, for dot products.
INLINE int64_t in_vectors(int64_t columns, int64_t depth) {
    const int64_t rest = columns % LANES;
    const int is_cheaper = rest * (3 * depth / (2 * LANES) + 6) < 3 * depth / 4;
    return !IS_INTEGER && is_cheaper && columns > LANES ? columns - rest : columns;
}

INLINE int64_t loose_start(int64_t whole, int64_t depth) { return panel_start(parts(whole, PANEL) * PANEL, depth); }

static void multiply_loose(const Strip *s, int64_t rows, int64_t columns) {
    const int64_t depth = s->depth;
    const float *left[ROWS];
    UNROLLED(i, ROWS) left[i] = s->left + MIN(i, rows - 1) * s->left_pitch;
    for (int64_t column = 0; column < columns; column++) {
        const float *right = s->right + column * parts(depth, LANES) * LANES;
        Floats partial[ROWS] = {0};
        int64_t k = 0;
        for (; k + LANES <= depth; k += LANES)
            UNROLLED(i, ROWS) partial[i] = fused(load(left[i] + k), load(right + k), partial[i]);
        if (k < depth) UNROLLED(i, ROWS)
            partial[i] = fused(load_some(left[i] + k, depth - k), load_some(right + k, depth - k), partial[i]);
        UNROLLED(i, ROWS) if (i < rows) {
            float *sum = s->sums + i * s->sums_pitch + column;
            *sum = s->continues ? *sum + sum_of(partial[i]) : sum_of(partial[i]);
        }
    }
}
