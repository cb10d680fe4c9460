// Products with MatMulNBits' weights, read as the file packs them. BITS and BLOCK are defined.
//
// A 32-bit word of levels is split into PLANES by shifting and masking all its bytes at once.
// The activations are put into the order that this gives, so the weights are never rearranged.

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
#define TILE_ROWS (WIDTH == 64 ? 8 : 4)
#define PANEL (2 * LANES)
// From so many rows on, it pays to lay the weights out in panels.
#define PANEL_ROWS 5

enum { NO_ZERO_POINTS, PACKED_ZERO_POINTS, FLOAT_ZERO_POINTS };

typedef struct {
  const uint8_t *levels;
  const float *scales;
  const void *zero_points;
  int64_t zero_point_kind, blocks;
} Weight;

INLINE ints plane(ints words, int index) {
  return (words >> (index * BITS)) & (int32_t)(LEVEL_MASK * 0x01010101u);
}

// `accumulate` adds to each lane the products of its four unsigned and four signed bytes.
// The sums are in a form of its choosing, which `widened` makes 32-bit integers of.
#if defined(INTRINSIC) && (defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && WIDTH == 32))
INLINE ints accumulate(ints sums, ints u, ints s) {
#if WIDTH == 64
  return (ints)_mm512_dpbusd_epi32((native)sums, (native)u, (native)s);
#else
  return (ints)_mm256_dpbusd_avx_epi32((native)sums, (native)u, (native)s);
#endif
}
INLINE ints widened(ints sums) { return sums; }
#elif defined(INTRINSIC)
INLINE ints pairs(ints u, ints s) { return (ints)INTRINSIC(maddubs_epi16)((native)u, (native)s); }
INLINE ints joined(ints sums, short factor) {
  return (ints)INTRINSIC(madd_epi16)((native)sums, INTRINSIC(set1_epi16)(factor));
}
INLINE ints accumulate(ints sums, ints u, ints s) {
  if (BITS < 8) {
    sums = (ints)((shorts)sums + (shorts)pairs(u, s));
    __asm__("" : "+v"(sums));  // or GCC reorders the additions, and runs out of registers
    return sums;
  }
  // Whole bytes would saturate the instruction.
  return sums + joined(pairs(u & 0x0f0f0f0f, s), 1) + joined(pairs(u >> 4 & 0x0f0f0f0f, s), 16);
}
INLINE ints widened(ints sums) { return BITS < 8 ? joined(sums, 1) : sums; }
#else
INLINE ints accumulate(ints sums, ints u, ints s) {
  UNROLLED for (int i = 0; i < 32; i += 8) sums += (u >> i & 255) * (s << (24 - i) >> 24);
  return sums;
}
INLINE ints widened(ints sums) { return sums; }
#endif

INLINE float zero_point(const Weight *w, int64_t column, int64_t block) {
  if (w->zero_point_kind == NO_ZERO_POINTS) return 1 << (BITS - 1);
  if (w->zero_point_kind == FLOAT_ZERO_POINTS)
    return ((const float *)w->zero_points)[column * w->blocks + block];
  const uint8_t *row = w->zero_points;
  row += column * ((w->blocks + PLANES - 1) / PLANES);
  return row[(uint64_t)block / PLANES] >> ((uint64_t)block % PLANES * BITS) & LEVEL_MASK;
}

// For each lane of a row's vector, the value that belongs to its block.
INLINE floats by_lane(const float *values, uint64_t vector, int words) {
  values += vector * LANES / BLOCK_WORDS;
  if (SPAN == 1) return all_floats(*values);
#if defined(INTRINSIC) && WIDTH == 32
  if (SPAN == 2 && words == LANES)
    return _mm256_permutevar_ps((__m256)_mm256_broadcast_sd((const double *)values),
                                (native)(lane_numbers() / BLOCK_WORDS));
#endif
  return permuted((floats)load_first(values, words / BLOCK_WORDS), lane_numbers() / BLOCK_WORDS);
}

// Round a block to int8, and return the scale. It is NaN if a value is not finite.
INLINE float round_block(const float *x, int64_t count, int8_t *levels) {
  float padded[BLOCK];
  if (count < BLOCK) x = memcpy(memset(padded, 0, sizeof padded), x, count * 4);
  floats largest = {0}, poison = {0};
  for (int i = 0; i < BLOCK; i += LANES) {
    floats size = (floats)(*(const ints *)(x + i) & 0x7fffffff);
    largest = choose(size > largest, size, largest);
    poison += size * 0;
  }
  float scale = largest_of(largest) / 127 + sum_of(poison);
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
  struct { ints planes[PLANES]; floats scales, sums; };
  floats exact[PER_WORD];
} Operand;

static void prepare_row(const float *x, int64_t depth, int rounds, Operand *operands) {
  for (int64_t start = 0; start < depth; start += BLOCK) {
    int8_t levels[BLOCK];
    float scale = rounds ? round_block(x + start, depth - start, levels) : 0;
    for (uint64_t i = 0; i < BLOCK_WORDS; i++) {
      uint64_t word = start / PER_WORD + i, lane = word % LANES;
      Operand *operand = operands + word / LANES;
      if (!rounds) {
        for (int64_t j = 0; j < MIN(PER_WORD, depth - (int64_t)word * PER_WORD); j++)
          operand->exact[j][lane] = x[word * PER_WORD + j];
        continue;
      }
      int sum = 0;
      UNROLLED for (int j = 0; j < PER_WORD; j++) {
        ((int8_t *)&operand->planes[j % PLANES])[4 * lane + j / PLANES] = levels[i * PER_WORD + j];
        sum += levels[i * PER_WORD + j];
      }
      operand->scales[lane] = scale, operand->sums[lane] = -sum;
    }
  }
}

INLINE floats add_vector(floats total, const uint8_t *levels, const float *scales,
                         const float *zeros, const Operand *x, int64_t v, int count, int rounds) {
  ints words = count == LANES ? ((const ints *)levels)[v] : load_first(levels + v * WIDTH, count);
  floats scale = by_lane(scales, v, count);
  floats zero = zeros ? by_lane(zeros, v, count) : all_floats(1 << (BITS - 1));
  if (rounds) {
    ints sums = {0};
    UNROLLED for (int i = 0; i < PLANES; i++)
      sums = accumulate(sums, plane(words, i), x[v].planes[i]);
    floats centred = to_floats(widened(sums)) + zero * x[v].sums;
    return multiply_add(centred, scale * x[v].scales, total);
  }
  floats sum = {0};
  UNROLLED for (int i = 0; i < PER_WORD; i++)
    sum = multiply_add(to_floats(words >> (i * BITS) & LEVEL_MASK) - zero, x[v].exact[i], sum);
  return multiply_add(sum, scale, total);
}

// One row's products with `n` neighbouring columns, which share the loads of its operands.
INLINE void dots(const Weight *w, int64_t column, int n, const float *zeros, const Operand *x,
                 int rounds, float *y) {
  int64_t blocks = w->blocks, bytes = blocks * BLOCK_WORDS * 4, whole = bytes / WIDTH;
  const uint8_t *levels = w->levels + column * bytes;
  const float *scales = w->scales + column * blocks;
  floats totals[DOTS] = {{0}};
#define ADD_VECTORS(v, count)                                                     \
  UNROLLED for (int i = 0; i < n; i++) totals[i] =                                \
      add_vector(totals[i], levels + i * bytes, scales + i * blocks,              \
                 zeros ? zeros + i * blocks : NULL, x, v, count, rounds)
  for (int64_t v = 0; v < whole; v++) {
    // Weights are read once, and the hint keeps them from pushing all else out of the caches.
    UNROLLED for (int line = 0; line < DOTS * WIDTH; line += 64)
      __builtin_prefetch(levels + n * bytes + AHEAD + v * DOTS * WIDTH + line, 0, 0);
    __builtin_prefetch(scales + n * blocks + AHEAD / 16 + v * DOTS * LANES / BLOCK_WORDS, 0, 0);
    ADD_VECTORS(v, LANES);
  }
  if (SPAN > 1 && bytes % WIDTH) ADD_VECTORS(whole, bytes % WIDTH / 4);
  if (n == 1) *y = sum_of(totals[0]);
  else sums_of_four(totals, y);
}

INLINE void any_dots(const Weight *w, int64_t column, int n, const float *zeros, const Operand *x,
                     int rounds, float *y) {
  if (w->zero_point_kind == NO_ZERO_POINTS)
    rounds ? dots(w, column, n, NULL, x, 1, y) : dots(w, column, n, NULL, x, 0, y);
  else
    rounds ? dots(w, column, n, zeros, x, 1, y) : dots(w, column, n, zeros, x, 0, y);
}

static int few_rows(const Weight *w, const float *x, float *y, int64_t rows, int64_t depth,
                    int64_t columns, int rounds, int threads) {
  int64_t vectors = (w->blocks * BLOCK_WORDS + LANES - 1) / LANES;
  Operand *operands = aligned_alloc(WIDTH, rows * vectors * sizeof(Operand));
  if (!operands) return 1;
  memset(operands, 0, rows * vectors * sizeof(Operand));
  for (int64_t row = 0; row < rows; row++)
    prepare_row(x + row * depth, depth, rounds, operands + row * vectors);
#pragma omp parallel num_threads(threads) if (threads > 1)
  {
    float zeros[DOTS][w->blocks];
#pragma omp for
    for (int64_t column = 0; column < columns; column += DOTS) {
      int n = MIN(DOTS, columns - column);
      for (int i = 0; w->zero_point_kind != NO_ZERO_POINTS && i < n; i++)
        for (int64_t b = 0; b < w->blocks; b++) zeros[i][b] = zero_point(w, column + i, b);
      for (int64_t row = 0; row < rows; row++) {
        const Operand *own = operands + row * vectors;
        float *target = y + row * columns + column;
        if (n == DOTS) any_dots(w, column, DOTS, zeros[0], own, rounds, target);
        else
          for (int i = 0; i < n; i++) any_dots(w, column + i, 1, zeros[i], own, rounds, target + i);
      }
    }
  }
  free(operands);
  return 0;
}

// One block of PANEL columns, and one block of TILE_ROWS rows. A lane is a column.
typedef struct { ints levels[BLOCK / 4][2]; floats scales[2], offsets[2]; } PanelBlock;
typedef struct { int32_t levels[TILE_ROWS][BLOCK / 4]; float scales[TILE_ROWS], sums[TILE_ROWS]; } TileBlock;

static void pack_panel(const Weight *w, int64_t first, int64_t columns, PanelBlock *panel) {
  for (int i = 0; i < PANEL; i++) {
    int64_t column = MIN(first + i, columns - 1);
    const uint8_t *words = w->levels + column * w->blocks * BLOCK_WORDS * 4;
    for (int64_t b = 0; b < w->blocks; b++) {
      UNROLLED for (int j = 0; j < BLOCK_WORDS; j++, words += 4)
        memcpy((int32_t *)panel[b].levels[j * PLANES] + i, words, 4);
      float scale = w->scales[column * w->blocks + b];
      ((float *)panel[b].scales)[i] = scale;
      ((float *)panel[b].offsets)[i] = -scale * zero_point(w, column, b);
    }
  }
  for (int64_t b = 0; b < w->blocks; b++)
    for (int j = 0; j < BLOCK / 4; j += PLANES)
      UNROLLED for (int half = 0; half < 2; half++) {
        ints words = panel[b].levels[j][half];
        UNROLLED for (int i = 0; i < PLANES; i++) panel[b].levels[j + i][half] = plane(words, i);
      }
}

static void pack_row(const float *x, int64_t depth, int row, TileBlock *tile) {
  for (int64_t start = 0; start < depth; start += BLOCK, tile++) {
    int8_t levels[BLOCK], *target = (int8_t *)tile->levels[row];
    int sum = 0;
    tile->scales[row] = round_block(x + start, depth - start, levels);
    for (int i = 0; i < BLOCK; i += PER_WORD)
      UNROLLED for (int j = 0; j < PER_WORD; j++)
        sum += target[i + j % PLANES * 4 + j / PLANES] = levels[i + j];
    tile->sums[row] = sum * tile->scales[row];
  }
}

#define EACH_OF_TILE UNROLLED for (int r = 0; r < TILE_ROWS; r++) UNROLLED for (int h = 0; h < 2; h++)

static __attribute__((noinline)) void multiply_tile(const PanelBlock *w, const TileBlock *x,
                                                    int64_t blocks, floats totals[][2]) {
  for (; blocks--; w++, x++)
    for (int start = 0; start < BLOCK / 4; start += RUN / 4) {
      ints sums[TILE_ROWS][2];
      EACH_OF_TILE sums[r][h] = (ints){0};
      UNROLLED for (int i = 0; i < RUN / 4; i++) EACH_OF_TILE sums[r][h] =
          accumulate(sums[r][h], w->levels[start + i][h], (ints){0} + x->levels[r][start + i]);
      EACH_OF_TILE {
        floats total = totals[r][h];
        if (!start) total = multiply_add(w->offsets[h], all_floats(x->sums[r]), total);
        totals[r][h] = multiply_add(to_floats(widened(sums[r][h])), w->scales[h] * x->scales[r], total);
      }
    }
}

static int many_rows(const Weight *w, const float *x, float *y, int64_t rows, int64_t depth,
                     int64_t columns, int threads) {
  TileBlock *tiles = calloc((rows + TILE_ROWS - 1) / TILE_ROWS * w->blocks, sizeof(TileBlock));
  int failed = 0;
  if (!tiles) return 1;
#pragma omp parallel num_threads(threads) if (threads > 1) reduction(| : failed)
  {
    PanelBlock *panel = aligned_alloc(WIDTH, w->blocks * sizeof(PanelBlock));
    failed = !panel;
#pragma omp for
    for (int64_t row = 0; row < rows; row++)
      pack_row(x + row * depth, depth, row % TILE_ROWS, tiles + row / TILE_ROWS * w->blocks);
#pragma omp for
    for (int64_t column = 0; column < columns; column += PANEL) {
      if (!panel) continue;
      pack_panel(w, column, columns, panel);
      for (int64_t row = 0; row < rows; row += TILE_ROWS) {
        floats totals[TILE_ROWS][2] __attribute__((aligned(WIDTH)));
        EACH_OF_TILE totals[r][h] = (floats){0};
        multiply_tile(panel, tiles + row / TILE_ROWS * w->blocks, w->blocks, totals);
        for (int r = 0; r < MIN(TILE_ROWS, rows - row); r++) {
          float *target = y + (row + r) * columns + column;
          if (column + PANEL <= columns) memcpy(target, totals[r], PANEL * 4);
          else memcpy(target, totals[r], (columns - column) * 4);
        }
      }
    }
    free(panel);
  }
  free(tiles);
  return failed;
}

// `y = x @ weight.T`, with `x` rounded to int8 in blocks if `rounds`. Returns 1 if memory ran out.
int64_t product(const uint8_t *levels, const float *scales, const void *zero_points, int64_t kind,
                const float *x, float *y, int64_t rows, int64_t depth, int64_t columns,
                int64_t rounds, int64_t threads) {
  Weight w = {levels, scales, zero_points, kind, (depth + BLOCK - 1) / BLOCK};
  if (rounds && rows >= PANEL_ROWS) return many_rows(&w, x, y, rows, depth, columns, threads);
  return few_rows(&w, x, y, rows, depth, columns, rounds, threads);
}

// The weights of `count` columns from `first` on, each as a row of whole blocks.
int64_t dequantise(const uint8_t *levels, const float *scales, const void *zero_points, int64_t kind,
                   float *target, int64_t blocks, int64_t first, int64_t count, int64_t threads) {
  typedef float floats8 __attribute__((vector_size(32), aligned(4)));
  typedef int32_t ints8 __attribute__((vector_size(32)));
  Weight w = {levels, scales, zero_points, kind, blocks};
#pragma omp parallel for num_threads(threads) if (threads > 1)
  for (int64_t column = first; column < first + count; column++)
    for (int64_t b = 0; b < blocks; b++) {
      const uint8_t *source = levels + (column * blocks + b) * BLOCK_WORDS * 4;
      floats8 *values = (floats8 *)(target + ((column - first) * blocks + b) * BLOCK);
      float scale = scales[column * blocks + b], zero = zero_point(&w, column, b);
      UNROLLED for (int i = 0; i < BLOCK / 8; i++) {
        int32_t words[2] = {0, 0};
        memcpy(words, source + i * BITS, BITS);
        int32_t a = words[0], c = words[BITS == 8];
        ints8 shifts = (ints8){0, 1, 2, 3, 4, 5, 6, 7} * BITS % 32;
        ints8 unpacked = (ints8){a, a, a, a, c, c, c, c} >> shifts & LEVEL_MASK;
        values[i] = (__builtin_convertvector(unpacked, floats8) - zero) * scale;
      }
    }
  return 0;
}
