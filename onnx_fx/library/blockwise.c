// Products with MatMulNBits' weights, read as the file packs them. BITS, BLOCK and ZERO_POINTS
// are defined.
//
// A 32-bit word of levels is split into PLANES by shifting and masking all its bytes at once.
// The activations are put into the order that this gives, so the weights are never rearranged.
#include "calls.h"

#ifndef ZERO_POINTS
#define ZERO_POINTS 0
#endif
#ifndef ROUNDS
#define ROUNDS 0
#endif

#define PLANES (8 / BITS)
#define PER_WORD (4 * PLANES)
#define BLOCK_WORDS (BLOCK / PER_WORD)
#define LEVEL_MASK ((1 << BITS) - 1)
// The blocks that one vector of words touches.
#define SPAN MAX(1, LANES / BLOCK_WORDS)
// So many products of 4-bit levels and int8 activations fit two 16-bit sums.
#define RUN MIN(BLOCK, 32)
#define DOTS 4
// How many bytes ahead the weights are fetched.
#define AHEAD 2048
#define TILE_ROWS (LANES == 8 ? 4 : 8)
#define PANEL (2 * LANES)
// From so many rows on, it pays to lay the weights out in panels, or to dequantise them.
#define MANY_ROWS (ROUNDS ? 5 : 7)

enum { NO_ZERO_POINTS, PACKED_ZERO_POINTS, FLOAT_ZERO_POINTS };

// The weight's tensors are contiguous, and so are the rows of `x`. With ROUNDS, each block of `x` is
// rounded to int8. With DEQUANTISES, the result is the columns from `first` on, each as whole blocks.
typedef struct {
    float *y;
    TENSOR(const float, 2) x;
    TENSOR(const uint8_t, 1) levels;
    TENSOR(const float, 1) scales;
    TENSOR(const void, 1) zero_points;
    int64_t columns, first;
} Arguments;

typedef struct {
    const uint8_t *levels;
    const float *scales;
    const void *zero_points;
    int64_t blocks;
} Weight;

typedef struct {
    Weight w;
    const Arguments *a;
    int64_t rows, depth, block_columns;
    void *prepared;  // the rows of `x`, as the product reads them
} Plan;

INLINE Ints plane(Ints words, int index) {
    return (words >> (index * BITS)) & (int32_t)(LEVEL_MASK * 0x01010101u);
}

// `accumulate` adds to each lane the products of its four unsigned and four signed bytes.
// The sums are in a form of its choosing, which `total_of` makes 32-bit integers of.
#ifdef BYTES_SATURATE
INLINE Ints accumulate(Ints sums, Ints u, Ints s) {
    if (BITS < 8) {
        sums = (Ints)((Shorts)sums + (Shorts)multiply_bytes(u, s));
        IN_REGISTER(sums);  // or GCC reorders the additions, and runs out of registers
        return sums;
    }
    return sums + widened(multiply_bytes(u & 0x0f0f0f0f, s), 1) + widened(multiply_bytes(u >> 4 & 0x0f0f0f0f, s), 16);
}
INLINE Ints total_of(Ints sums) { return BITS < 8 ? widened(sums, 1) : sums; }
#else
#define accumulate(sums, u, s) (BITS < 8 ? dot_flipped_bytes(sums, u, s) : dot_bytes(sums, u, s))
#define total_of
#endif

INLINE float zero_point(const Weight *w, int64_t column, int64_t block) {
    if (ZERO_POINTS == NO_ZERO_POINTS) return 1 << (BITS - 1);
    if (ZERO_POINTS == FLOAT_ZERO_POINTS)
        return ((const float *)w->zero_points)[column * w->blocks + block];
    const uint8_t *row = w->zero_points;
    row += column * ((w->blocks + PLANES - 1) / PLANES);
    return row[(uint64_t)block / PLANES] >> ((uint64_t)block % PLANES * BITS) & LEVEL_MASK;
}

// For each lane of a row's vector, the value that belongs to its block.
INLINE Floats by_lane(const float *values, uint64_t vector, int words) {
    values += vector * LANES / BLOCK_WORDS;
    if (SPAN == 1) return all(*values);
#define BLOCK_OF(i) (i) / BLOCK_WORDS
    if (SPAN == 2 && words == LANES) {  // one load serves both
        typedef int64_t Longs __attribute__((vector_size(4 * LANES)));
        int64_t both;
        memcpy(&both, values, 8);
        const Floats pairs = (Floats)((Longs){0} + both);
#define PAIR_OF(i) (i) / 2 * 2 + (i) / BLOCK_WORDS % 2
        return SHUFFLED(pairs, pairs, PAIR_OF);
    }
    const Floats first = load_some(values, words / BLOCK_WORDS);
    return SHUFFLED(first, first, BLOCK_OF);
}

// Round a block to int8, and return the scale. It is NaN if a value is not finite.
INLINE float round_block(const float *x, int64_t count, int8_t *levels) {
    float padded[BLOCK];
    if (count < BLOCK) x = memcpy(memset(padded, 0, sizeof padded), x, count * 4);
    Floats largest = {0}, poison = {0};
    for (int i = 0; i < BLOCK; i += LANES) {
        Floats size = (Floats)(*(const Ints *)(x + i) & 0x7fffffff);
        largest = select_Floats(size > largest, size, largest);
        poison += size * 0;
    }
    float scale = max_of(largest) / 127 + sum_of(poison);
    float inverse = scale > 0x1p-126f ? 1 / scale : 0;
    // The sum has the nearest integer in its lowest bits.
    for (int i = 0; i < BLOCK; i++) {
        union { float value; int32_t bits; } sum = {x[i] * inverse + 0x1.8p23f};
        levels[i] = (int8_t)sum.bits;
    }
    return scale;
}

// What one vector of words is multiplied by.
typedef union {
    struct { Ints planes[PLANES]; Floats scales, sums; };
    Floats exact[PER_WORD];
} Operand;

static void prepare_row(const float *x, int64_t depth, Operand *operands) {
    for (int64_t start = 0; start < depth; start += BLOCK) {
        int8_t levels[BLOCK];
        float scale = ROUNDS ? round_block(x + start, depth - start, levels) : 0;
        for (uint64_t i = 0; i < BLOCK_WORDS; i++) {
            uint64_t word = start / PER_WORD + i, lane = word % LANES;
            Operand *operand = operands + word / LANES;
            if (!ROUNDS) {
                for (int64_t j = 0; j < MIN(PER_WORD, depth - (int64_t)word * PER_WORD); j++)
                    operand->exact[j][lane] = x[word * PER_WORD + j];
                continue;
            }
            int sum = 0;
            UNROLLED(j, PER_WORD) {
                ((int8_t *)&operand->planes[j % PLANES])[4 * lane + j / PLANES] = levels[i * PER_WORD + j];
                sum += levels[i * PER_WORD + j];
            }
            operand->scales[lane] = scale, operand->sums[lane] = -sum;
        }
    }
}

INLINE Floats add_vector(Floats total, const uint8_t *levels, const float *scales,
                             const float *zeros, const Operand *x, int64_t v, int count) {
    Ints words = count == LANES ? ((const Ints *)levels)[v] : (Ints)load_some((const float *)levels + v * LANES, count);
    Floats scale = by_lane(scales, v, count);
    Floats zero = ZERO_POINTS ? by_lane(zeros, v, count) : all(1 << (BITS - 1));
    if (ROUNDS) {
        Ints sums = {0};
        UNROLLED(i, PLANES)
            sums = accumulate(sums, plane(words, i), x[v].planes[i]);
        Floats centred = as_floats(total_of(sums)) + zero * x[v].sums;
        return fma_Floats(centred, scale * x[v].scales, total);
    }
    Floats sum = {0};
    UNROLLED(i, PER_WORD)
        sum = fma_Floats(as_floats(words >> (i * BITS) & LEVEL_MASK) - zero, x[v].exact[i], sum);
    return fma_Floats(sum, scale, total);
}

// One row's products with `n` neighbouring columns, which share the loads of its operands.
INLINE void dots(const Weight *w, int64_t column, int n, const float *zeros, const Operand *x,
                     float *y) {
    int64_t blocks = w->blocks, bytes = blocks * BLOCK_WORDS * 4, whole = bytes / (4 * LANES);
    const uint8_t *levels = w->levels + column * bytes;
    const float *scales = w->scales + column * blocks;
    Floats totals[DOTS] = {{0}};
#define ADD_VECTORS(v, count)                                                     \
    UNROLLED(i, n) totals[i] =                                \
            add_vector(totals[i], levels + i * bytes, scales + i * blocks,              \
                     zeros + i * blocks, x, v, count)
    for (int64_t v = 0; v < whole; v++) {
        // Weights are read once, and the hint keeps them from pushing all else out of the caches.
        UNROLLED(line, DOTS * LANES / 16)
            __builtin_prefetch(levels + n * bytes + AHEAD + v * DOTS * (4 * LANES) + 64 * line, 0, 0);
        __builtin_prefetch(scales + n * blocks + AHEAD / 16 + v * DOTS * LANES / BLOCK_WORDS, 0, 0);
        ADD_VECTORS(v, LANES);
    }
    if (SPAN > 1 && bytes % (4 * LANES)) ADD_VECTORS(whole, bytes % (4 * LANES) / 4);
    if (n == 1) *y = sum_of(totals[0]);
    else sums_of_four(totals, y);
}

INLINE int64_t vectors_of(const Weight *w) { return parts(w->blocks * BLOCK_WORDS, LANES); }

static void few_rows_task(const void *plan, const Context *c, float *sums, int64_t task) {
    const Plan *p = plan;
    const Weight *w = &p->w;
    const int64_t first = task * p->block_columns, count = MIN(p->block_columns, p->a->columns - first);
    float *zeros = sums + p->rows * p->block_columns;
    for (int64_t j = 0, n; j < count; j += n) {
        n = count - j < DOTS ? 1 : DOTS;
        for (int i = 0; ZERO_POINTS && i < n; i++)
            for (int64_t b = 0; b < w->blocks; b++) zeros[i * w->blocks + b] = zero_point(w, first + j + i, b);
        for (int64_t row = 0; row < p->rows; row++) {
            const Operand *x = (const Operand *)p->prepared + row * vectors_of(w);
            if (n == DOTS) dots(w, first + j, DOTS, zeros, x, sums + row * p->block_columns + j);
            else dots(w, first + j, 1, zeros, x, sums + row * p->block_columns + j);
        }
    }
    finish(c, sums, p->block_columns, 0, 0, p->rows, first, count);
}

static int64_t few_rows(Plan *p, const Context *c, int64_t threads) {
    const int64_t bytes = parts(p->rows * vectors_of(&p->w) * sizeof(Operand), 64) * 64;
    if (bytes > c->room) return bytes;
    p->prepared = memset(c->scratch, 0, bytes), p->block_columns = shared_out(p->a->columns, 1024, 16, threads);
    for (int64_t row = 0; row < p->rows; row++)
        prepare_row(p->a->x.data + row * p->a->x.stride[0], p->depth, (Operand *)p->prepared + row * vectors_of(&p->w));
    const Context rest = after(c, bytes);
    const int64_t wanted = run_tasks(few_rows_task, p, &rest, parts(p->a->columns, p->block_columns),
                                     p->rows * p->block_columns + DOTS * p->w.blocks + LANES, threads);
    return wanted ? bytes + wanted : DONE;
}

#if ROUNDS
// One block of PANEL columns, and one block of TILE_ROWS rows. A lane is a column.
typedef struct { Ints levels[BLOCK / 4][2]; Floats scales[2], offsets[2]; } PanelBlock;
typedef struct { int32_t levels[TILE_ROWS][BLOCK / 4]; float scales[TILE_ROWS], sums[TILE_ROWS]; } TileBlock;

static void pack_panel(const Weight *w, int64_t first, int64_t columns, PanelBlock *panel) {
    for (int i = 0; i < PANEL; i++) {
        int64_t column = MIN(first + i, columns - 1);
        const uint8_t *words = w->levels + column * w->blocks * BLOCK_WORDS * 4;
        for (int64_t b = 0; b < w->blocks; b++) {
            UNROLLED(j, BLOCK_WORDS)
                memcpy((int32_t *)panel[b].levels[j * PLANES] + i, words + 4 * (b * BLOCK_WORDS + j), 4);
            float scale = w->scales[column * w->blocks + b];
            ((float *)panel[b].scales)[i] = scale;
            ((float *)panel[b].offsets)[i] = -scale * zero_point(w, column, b);
        }
    }
    for (int64_t b = 0; b < w->blocks; b++)
        for (int j = 0; j < BLOCK / 4; j += PLANES)
            UNROLLED(half, 2) {
                Ints words = panel[b].levels[j][half];
                UNROLLED(i, PLANES) panel[b].levels[j + i][half] = plane(words, i);
            }
}

static void pack_row(const float *x, int64_t depth, int row, TileBlock *tile) {
    for (int64_t start = 0; start < depth; start += BLOCK, tile++) {
        int8_t levels[BLOCK], *target = (int8_t *)tile->levels[row];
        int sum = 0;
        tile->scales[row] = round_block(x + start, depth - start, levels);
        for (int i = 0; i < BLOCK; i += PER_WORD)
            UNROLLED(j, PER_WORD)
                sum += target[i + j % PLANES * 4 + j / PLANES] = levels[i + j];
        tile->sums[row] = sum * tile->scales[row];
    }
}

#define EACH_OF_TILE UNROLLED(r, TILE_ROWS) UNROLLED(h, 2)

static __attribute__((noinline)) void multiply_tile(const PanelBlock *w, const TileBlock *x,
                                                    int64_t blocks, Floats totals[][2]) {
    for (; blocks--; w++, x++)
        for (int start = 0; start < BLOCK / 4; start += RUN / 4) {
            Ints sums[TILE_ROWS][2];
            EACH_OF_TILE sums[r][h] = (Ints){0};
            UNROLLED(i, RUN / 4) EACH_OF_TILE sums[r][h] =
                    accumulate(sums[r][h], w->levels[start + i][h], (Ints){0} + x->levels[r][start + i]);
            EACH_OF_TILE {
                Floats total = totals[r][h];
                if (!start) total = fma_Floats(w->offsets[h], all(x->sums[r]), total);
                totals[r][h] = fma_Floats(as_floats(total_of(sums[r][h])), w->scales[h] * x->scales[r], total);
            }
        }
}

static void pack_task(const void *plan, const Context *c, float *scratch, int64_t task) {
    const Plan *p = plan;
    TileBlock *tile = memset((TileBlock *)p->prepared + task * p->w.blocks, 0, p->w.blocks * sizeof(TileBlock));
    for (int64_t row = task * TILE_ROWS; row < MIN(p->rows, (task + 1) * TILE_ROWS); row++)
        pack_row(p->a->x.data + row * p->a->x.stride[0], p->depth, row % TILE_ROWS, tile);
}

static void panel_task(const void *plan, const Context *c, float *scratch, int64_t task) {
    const Plan *p = plan;
    const int64_t column = task * PANEL, blocks = p->w.blocks;
    pack_panel(&p->w, column, p->a->columns, (PanelBlock *)scratch);
    for (int64_t row = 0; row < p->rows; row += TILE_ROWS) {
        Floats totals[TILE_ROWS][2] __attribute__((aligned(64)));
        EACH_OF_TILE totals[r][h] = (Floats){0};
        multiply_tile((PanelBlock *)scratch, (TileBlock *)p->prepared + row / TILE_ROWS * blocks, blocks, totals);
        finish(c, (float *)totals, PANEL, 0, row, MIN(TILE_ROWS, p->rows - row), column, MIN(PANEL, p->a->columns - column));
    }
}

static int64_t many_rows(Plan *p, const Context *c, int64_t threads) {
    const int64_t tiles = parts(p->rows, TILE_ROWS), bytes = parts(tiles * p->w.blocks * sizeof(TileBlock), 64) * 64;
    if (bytes > c->room) return bytes;
    p->prepared = c->scratch;
    const Context rest = after(c, bytes);
    int64_t wanted = run_tasks(pack_task, p, &rest, tiles, 0, threads);
    if (!wanted) wanted = run_tasks(panel_task, p, &rest, parts(p->a->columns, PANEL), p->w.blocks * sizeof(PanelBlock) / 4, threads);
    return wanted ? bytes + wanted : DONE;
}
#else
static void dequantise(const Weight *w, float *target, int64_t first, int64_t count) {
    typedef float Floats8 __attribute__((vector_size(32), aligned(4)));
    typedef int32_t Ints8 __attribute__((vector_size(32)));
    Floats8 *values = (Floats8 *)target;
    for (int64_t column = first; column < first + count; column++) for (int64_t b = 0; b < w->blocks; b++) {
        const uint8_t *source = w->levels + (column * w->blocks + b) * BLOCK_WORDS * 4;
        const float scale = w->scales[column * w->blocks + b], zero = zero_point(w, column, b);
        UNROLLED(i, BLOCK / 8) {
            int32_t words[2] = {0, 0};
            memcpy(words, source + i * BITS, BITS);
            const int32_t low = words[0], high = words[BITS == 8];
            const Ints8 shifts = (Ints8){0, 1, 2, 3, 4, 5, 6, 7} * BITS % 32;
            const Ints8 unpacked = (Ints8){low, low, low, low, high, high, high, high} >> shifts & LEVEL_MASK;
            *values++ = (__builtin_convertvector(unpacked, Floats8) - zero) * scale;
        }
    }
}

#if DEQUANTISES
static void dequantise_task(const void *plan, const Context *c, float *scratch, int64_t task) {
    const Plan *p = plan;
    dequantise(&p->w, p->a->y + task * p->w.blocks * BLOCK, p->a->first + task, 1);
}
#else
// Many rows repay dequantising, in slabs of this many weights. products.c multiplies each.
enum { SLAB = 1 << 19 };
Kernel kernel_products;

typedef struct {
    const Context *whole;
    int64_t first;
} Slab;

static void finish_slab(const int64_t *captured, const void *sums, int64_t pitch, int64_t batch, int64_t row,
                        int64_t rows, int64_t column, int64_t columns) {
    const Slab *slab = (const Slab *)captured;
    finish(slab->whole, sums, pitch, batch, row, rows, slab->first + column, columns);
}

static void slab_task(const void *plan, const Context *c, float *scratch, int64_t task) {
    const Plan *p = plan;
    const Slab slab = {c, task * p->block_columns};
    const int64_t width = p->w.blocks * BLOCK, count = MIN(p->block_columns, p->a->columns - slab.first);
    const int64_t size = pitch_of(p->block_columns * width), *own = p->prepared;
    const int64_t arguments[] = {(int64_t)p->a->y, (int64_t)p->a->x.data, 1, p->rows, p->depth, 0, p->a->x.stride[0], 1,
                                 (int64_t)scratch, 1, p->depth, count, 0, 1, width};
    dequantise(&p->w, scratch, slab.first, count);
    const int64_t wanted = kernel_products(arguments, &(Context){finish_slab, (const int64_t *)&slab, (char *)(scratch + size), 4 * (*own - size), 1});
    if (wanted) __atomic_store_n((int64_t *)own + 1, wanted, __ATOMIC_RELAXED);
}

static int64_t many_rows(Plan *p, const Context *c, int64_t threads) {
    p->block_columns = shared_out(p->a->columns, MAX(SLAB / p->depth, 96), 24, threads);
    // The floats of each thread's scratch memory, and what the product asks for if that is too few.
    const int64_t size = pitch_of(p->block_columns * p->w.blocks * BLOCK);
    int64_t own[] = {MAX(c->room / threads / 4 - 32, size), 0};
    p->prepared = own;
    const int64_t wanted = run_tasks(slab_task, p, c, parts(p->a->columns, p->block_columns), own[0], threads);
    return own[1] ? threads * (4 * size + own[1] + 256) : wanted;
}
#endif
#endif

int64_t KERNEL(const void *arguments, const Context *c) {
    const Arguments *a = arguments;
    Plan p = {{a->levels.data, a->scales.data, a->zero_points.data, parts(a->x.size[1], BLOCK)}, a, a->x.size[0], a->x.size[1]};
    const int64_t threads = threads_for(c, (double)MAX(p.rows, 1) * p.depth * a->columns);
#if DEQUANTISES
    return run_tasks(dequantise_task, &p, c, a->columns, 0, threads);
#else
    if (!p.rows) return DONE;
    return (p.rows >= MANY_ROWS ? many_rows : few_rows)(&p, c, threads);
#endif
}
