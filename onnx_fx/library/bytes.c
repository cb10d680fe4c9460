// Exact products of 8-bit rows with an 8-bit weight of shape [depth, columns], four levels a lane.
//
// Rows are made unsigned and the weight signed, and the zero points are accounted for at the end.
// Without VNNI, the instruction adds two products in 16 bits, which holds them only if the two
// weights sum to at most 128 in size. A row of a panel with larger ones is halved, and its other half
// is listed as an extra row.

#if defined(__AVX512VNNI__) && LANES == 16
#define DOT(sums, u, s) (Ints)_mm512_dpbusd_epi32((Words)(sums), (Words)(u), (Words)(s))
#elif defined(__AVXVNNI__) && LANES == 8
#define DOT(sums, u, s) (Ints)_mm256_dpbusd_avx_epi32((Words)(sums), (Words)(u), (Words)(s))
#endif

typedef int8_t Bytes __attribute__((vector_size(4 * LANES)));
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));

typedef struct {
    Ints levels[PANEL_VECTORS];
} PanelRow;

// The weight's columns of one panel. Its rows follow, and then as many extra ones.
typedef struct {
    Ints offsets[PANEL_VECTORS], zeros[PANEL_VECTORS];
    Floats scales[PANEL_VECTORS];
    union {
        struct { int32_t extras, has_zeros; };
        PanelRow room;
    };
    PanelRow rows[];
} Panel;

// How the rows' levels stand for their values.
typedef struct {
    float scale;
    int32_t zero;
} Grid;

INLINE Shorts pair_sums(Ints u, Ints s) { return (Shorts)INTRINSIC(maddubs_epi16)((Words)u, (Words)s); }
INLINE Ints widened(Shorts x) { return (Ints)INTRINSIC(madd_epi16)((Words)x, INTRINSIC(set1_epi16)(1)); }
INLINE int is_any(Ints x) { return sum_of(choose(x != 0, all(1), all(0))) > 0; }
INLINE Ints all_ints(int32_t x) { return (Ints){0} + x; }

INLINE Ints quad_sums(Ints u, Ints s) { return widened(pair_sums(u, s)); }

INLINE void add_row(Ints sums[][PANEL_VECTORS], const int32_t *left, int64_t pitch, const PanelRow *row, int rows) {
#if defined(DOT)
    UNROLLED(i, rows) UNROLLED(j, PANEL_VECTORS) sums[i][j] = DOT(sums[i][j], all_ints(left[i * pitch]), row->levels[j]);
#elif LANES == 16
    UNROLLED(i, rows) UNROLLED(j, PANEL_VECTORS) sums[i][j] += quad_sums(all_ints(left[i * pitch]), row->levels[j]);
#else
    // This needs all 16 registers, which GCC does not manage by itself.
    const Ints ones = all_ints(0x10001), second = row->levels[1];
    UNROLLED(i, rows) {
        Ints a, product;
        __asm__("vpbroadcastd %4, %2; vpmaddubsw %5, %2, %3; vpmaddubsw %6, %2, %2;"
                "vpmaddwd %7, %3, %3; vpmaddwd %7, %2, %2; vpaddd %3, %0, %0; vpaddd %2, %1, %1"
                : "+x"(sums[i][0]), "+x"(sums[i][1]), "=&x"(a), "=&x"(product)
                : "m"(left[i * pitch]), "m"(row->levels[0]), "x"(second), "x"(ones));
    }
#endif
}

// `terms` holds what each row's sums gain for each unit of the weight's zero point.
INLINE void byte_tile(const Plan *p, float *to, const int32_t *left, const int32_t *terms,
                      const Panel *panel, const int32_t *places, int rows) {
    const int64_t quads = p->quads, left_pitch = p->left_pitch, pitch = p->pitch;
    Ints sums[ROWS][PANEL_VECTORS];
    UNROLLED(i, rows) UNROLLED(j, PANEL_VECTORS) sums[i][j] = panel->offsets[j];
    _Pragma("GCC unroll 2") for (int64_t k = 0; k < quads; k++) add_row(sums, left + k, left_pitch, panel->rows + k, rows);
    for (int64_t k = 0; k < panel->extras; k++) add_row(sums, left + places[k], left_pitch, panel->rows + quads + k, rows);
    UNROLLED(i, rows) UNROLLED(j, PANEL_VECTORS) {
        const Ints sum = panel->has_zeros ? sums[i][j] + panel->zeros[j] * terms[i] : sums[i][j];
        store(to + i * pitch + j * LANES, p->is_dynamic ? as_floats(sum) * panel->scales[j] : (Floats)sum);
    }
}

static __attribute__((noinline)) void multiply_bytes(const Plan *p, float *to, const int32_t *left, const int32_t *terms,
                                                     const Panel *panel, const int32_t *places, int64_t rows) {
#define BYTE_CASE(n) case n: return byte_tile(p, to, left, terms, panel, places, n)
    switch (rows) { BYTE_CASE(1); BYTE_CASE(2); BYTE_CASE(3); BYTE_CASE(4); BYTE_CASE(5); BYTE_CASE(6); }
}

INLINE Panel *panel_at(const Plan *p, float *staged, int64_t column) {
    return (Panel *)(staged + column / PANEL * p->panel_size);
}

// Which row each of a panel's extra rows belongs to.
INLINE int32_t *places_of(const Plan *p, const Panel *panel) { return (int32_t *)(panel->rows + 2 * p->quads); }

INLINE __m128i sixteen(const uint8_t *from, int64_t count, __m128i flip) {
    uint8_t spare[16];
    if (__builtin_expect(count < 16, 0)) from = memcpy(memset(spare, flip[0], 16), from, MAX(count, 0));
    return _mm_loadu_si128((const __m128i *)from) ^ flip;
}

// Put each four rows of the weight side by side. Beyond its edges there are zeros.
static void interleave(const Plan *plan, float *staged, const uint8_t *from, int64_t columns) {
    const Plan own = *plan, *p = &own;  // which no store can change, so it stays in registers
    const __m128i flip = _mm_set1_epi8(p->weight_is_signed ? 0 : -128);
    for (int64_t k = 0; k < p->quads; k++, from += 4 * p->columns)
        for (int64_t i = 0; i < parts(columns, PANEL) * PANEL; i += 16) {
            __m128i r[4], *to = (__m128i *)(panel_at(p, staged, i)->rows + k) + i % PANEL / 4;
            EACH r[j] = sixteen(from + j * p->columns + i, 4 * k + j < p->depth ? columns - i : 0, flip);
            const __m128i a = _mm_unpacklo_epi8(r[0], r[1]), b = _mm_unpacklo_epi8(r[2], r[3]);
            const __m128i c = _mm_unpackhi_epi8(r[0], r[1]), d = _mm_unpackhi_epi8(r[2], r[3]);
            to[0] = _mm_unpacklo_epi16(a, b), to[1] = _mm_unpackhi_epi16(a, b);
            to[2] = _mm_unpacklo_epi16(c, d), to[3] = _mm_unpackhi_epi16(c, d);
        }
}

INLINE Ints is_large(Shorts pairs) { return (Ints)((Shorts)INTRINSIC(abs_epi16)((Words)pairs) > 128); }

static void halve_large_rows(const Plan *p, Panel *panel) {
    for (int64_t k = 0; k < p->quads; k++) {
        Ints *levels = panel->rows[k].levels, large = {0};
        UNROLLED(j, PANEL_VECTORS) large |= is_large(pair_sums(all_ints(0x01010101), levels[j]));
        if (!is_any(large)) continue;
        UNROLLED(j, PANEL_VECTORS) {
            const Bytes half = (Bytes)levels[j] >> 1;
            panel->rows[p->quads + panel->extras].levels[j] = (Ints)((Bytes)levels[j] - half);
            levels[j] = (Ints)half;
        }
        places_of(p, panel)[panel->extras++] = k;
    }
}

// Fill in the rest of a panel that has its rows.
static void complete(const Plan *p, const Call *call, Panel *panel, int64_t column, Grid grid) {
    const uint8_t *zeros = (const uint8_t *)call->operands[0];
    Ints large = {0}, any_zero = {0};
    UNROLLED(j, PANEL_VECTORS) {
        Ints total = {0};
        for (int64_t k = 0; k < p->quads; k++) {
            const Shorts pairs = pair_sums(all_ints(0x01010101), panel->rows[k].levels[j]);
            large |= is_large(pairs), total += widened(pairs);
        }
        const int64_t at = MIN(column + j * LANES, p->columns - 1), count = p->columns - at;
        Ints zero = load_bytes(zeros + at * p->zero_stride, p->zero_stride ? count : 1, p->weight_is_signed);
        zero = (p->zero_stride ? zero : all_ints(zero[0])) - (p->weight_is_signed ? 0 : 128);
        panel->offsets[j] = total * -grid.zero, panel->zeros[j] = zero, any_zero |= zero;
        if (!p->is_dynamic) continue;
        const float *scales = call->operands[1];
        panel->scales[j] = (p->scale_stride ? load_some(scales + at, count) : all(*scales)) * grid.scale;
    }
    panel->extras = 0, panel->has_zeros = is_any(any_zero);
#ifndef DOT
    if (is_any(large)) halve_large_rows(p, panel);
#endif
}

// Write a row's levels, and return their sum. What is past its end meets only zeros.
static int32_t stage_row(const Plan *p, const Call *call, uint8_t *to, int64_t row, Grid grid) {
    const int64_t depth = p->depth;
    if (p->is_dynamic) {
        const float *x = call->x + row * depth;
        for (int64_t k = 0; k < depth; k += GROUP) {
            Words words[4];
            EACH {
                const int64_t at = MIN(k + j * LANES, depth - 1);
                const Floats levels = load_some(x + at, depth - at) / grid.scale;
                words[j] = (Words)((Ints)INTRINSIC(cvtps_epi32)(levels) + grid.zero);
            }
            // Packing clamps, and works on each 16 bytes by themselves.
            const Floats bytes = (Floats)INTRINSIC(packus_epi16)(INTRINSIC(packs_epi32)(words[0], words[1]),
                                                                 INTRINSIC(packs_epi32)(words[2], words[3]));
#define UNPACKED(i) (i) % (LANES / 4) * 4 + (i) / (LANES / 4)
            store((float *)(to + k), SHUFFLED(bytes, bytes, UNPACKED));
        }
    } else {
        const uint8_t *x = (const uint8_t *)call->x + row * depth;
        const __m128i flip = _mm_set1_epi8(p->is_signed ? -128 : 0);
        for (int64_t k = 0; k < depth; k += 16) *(__m128i *)(to + k) = sixteen(x + k, depth - k, flip);
    }
    memset(to + depth, 0, GROUP);
    Ints totals = {0};
    for (int64_t k = 0; k < depth; k += GROUP) totals += quad_sums(*(const Ints *)(to + k), all_ints(0x01010101));
    int32_t total = 0;
    UNROLLED(i, LANES) total += totals[i];
    return total;
}

static int bytes_task(const Plan *p, const Call *call, float *sums, int64_t task, Grid grid) {
    const int64_t start = take(&task, p->columns, p->task_columns), first = task * p->block_rows;
    const int64_t end = MIN(start + p->task_columns, p->columns), rows = MIN(p->block_rows, p->rows - first);
    int32_t *left = (int32_t *)(sums + p->left_at), *terms = (int32_t *)(sums + p->terms_at);
    float *staged = sums + p->staged_at;
    for (int64_t i = 0; i < rows; i++)
        terms[i] = p->depth * grid.zero - stage_row(p, call, (uint8_t *)(left + i * p->left_pitch), first + i, grid);
    for (int64_t column = start; column < end; column += p->block_columns) {
        const int64_t columns = MIN(p->block_columns, end - column);
        const uint8_t *weight = (const uint8_t *)call->weight + column;
        interleave(p, staged, weight, columns);
        for (int64_t j = 0; j < columns; j += PANEL) complete(p, call, panel_at(p, staged, j), column + j, grid);
        const int64_t later = MIN(p->block_columns, end - column - columns);
        Upcoming next = {(const char *)weight + columns, later ? p->depth : 0, p->columns, later};
        const int64_t share = parts(p->depth * parts(later, 64), parts(rows, ROWS) * parts(columns, PANEL));
        for (int64_t row = 0, count; row < rows; row += count) {
            count = strip_rows(rows - row);
            float *result = call->y + (first + row) * p->columns + column;
            for (int64_t j = 0; j < columns; j += PANEL) {
                const Panel *panel = panel_at(p, staged, j);
                fetch(&next, share);
                for (int64_t i = 0; i < count; i++) UNROLLED(line, PANEL / 16)
                    __builtin_prefetch(result + i * p->columns + j + 16 * line, 1, 2);
                multiply_bytes(p, sums + j, left + row * p->left_pitch, terms + row, panel, places_of(p, panel), count);
            }
            if (!p->is_dynamic) stage(result, p->columns, sums, count, p->pitch, columns, 1);
            else finish((Rows){result, p->columns}, (Rows){sums, p->pitch}, count, columns, call, 0, first + row, column);
        }
    }
    return DONE;
}

// As DynamicQuantizeLinear. The scale is NaN if a value is not finite.
static Grid grid_for(const float *x, int64_t count) {
    Floats lows[4] = {0}, highs[4] = {0}, wild[4] = {0};
    for (int64_t i = 0; i < count; i += GROUP) EACH {
        const int64_t at = MIN(i + j * LANES, count - 1);
        const Floats values = load_some(x + at, count - at);
        lows[j] = at_most(values, lows[j]), highs[j] = at_least(values, highs[j]);
        wild[j] = fused(values, all(0), wild[j]);
    }
    EACH lows[0] = at_most(lows[j], lows[0]), highs[0] = at_least(highs[j], highs[0]), wild[0] += wild[j];
    const float low = -max_of(-lows[0]), high = max_of(highs[0]), scale = high == low ? 1 : (high - low) / 255;
    return (Grid){scale + sum_of(wild[0]), MIN(nearbyintf(-low / scale), 255)};
}

// The operands are the weight's zero points, and its scales or else the zero point of the rows.
int bytes(const Plan *p, const Call *call, int threads) {
    const uint8_t *zero = (const uint8_t *)call->operands[1];
    const Grid grid = p->is_dynamic ? grid_for(call->x, p->rows * p->depth) : (Grid){1, *zero ^ 128 * p->is_signed};
    RUN_TASKS(bytes_task(p, call, scratch, task, grid))
}
