// Copy operands into the layouts that tiles read, and fetch them ahead of time.

// Which of `count` positions, `step` apart from `start`, fall within an axis.
INLINE void inside(int64_t start, int64_t step, int64_t count, int64_t size, int64_t *range) {
    range[0] = MIN(count, start < 0 ? parts(-start, step) : 0);
    range[1] = MAX(range[0], MIN(count, start < size ? parts(size - start, step) : 0));
}

INLINE void copy_strided(float *to, const float *from, int64_t count, int64_t stride) {
    if (stride == 1) return copy(to, from, count);
    if (stride == 2 && count > LANES) {
        for (int64_t i = 0; i < count - 1; i += LANES) {
            int64_t j = MIN(i, count - 1 - LANES);
            store(to + j, SHUFFLED(load(from + 2 * j), load(from + 2 * j + LANES), EVEN));
        }
        to[count - 1] = from[2 * count - 2];
        return;
    }
    for (int64_t i = 0; i < count; i++) to[i] = from[i * stride];
}

INLINE void transpose_8_by_4(float *to, int64_t to_pitch, const float *from, int64_t from_pitch) {
    __m256 r[4];
    UNROLLED(i, 4) r[i] = _mm256_loadu2_m128(from + (i + 4) * from_pitch, from + i * from_pitch);
    __m256 a = _mm256_unpacklo_ps(r[0], r[1]), b = _mm256_unpackhi_ps(r[0], r[1]);
    __m256 c = _mm256_unpacklo_ps(r[2], r[3]), d = _mm256_unpackhi_ps(r[2], r[3]);
    _mm256_storeu_ps(to, _mm256_shuffle_ps(a, c, 0x44));
    _mm256_storeu_ps(to + to_pitch, _mm256_shuffle_ps(a, c, 0xee));
    _mm256_storeu_ps(to + 2 * to_pitch, _mm256_shuffle_ps(b, d, 0x44));
    _mm256_storeu_ps(to + 3 * to_pitch, _mm256_shuffle_ps(b, d, 0xee));
}

// Copy a matrix with any strides into rows that are `pitch` apart.
static void stage(float *to, int64_t pitch, const float *from, int64_t rows, int64_t row_stride,
                  int64_t columns, int64_t column_stride) {
    if (column_stride == 1) {
        for (int64_t i = 0; i < rows; i++) copy(to + i * pitch, from + i * row_stride, columns);
        return;
    }
    int64_t whole_rows = row_stride == 1 ? rows / 4 * 4 : 0, whole_columns = columns / 8 * 8;
    for (int64_t j = 0; j < whole_columns; j += 8)
        for (int64_t i = 0; i < whole_rows; i += 4)
            transpose_8_by_4(to + i * pitch + j, pitch, from + j * column_stride + i, column_stride);
    for (int64_t i = whole_columns == columns ? whole_rows : 0; i < rows; i++)
        for (int64_t j = i < whole_rows ? whole_columns : 0; j < columns; j++)
            to[i * pitch + j] = from[i * row_stride + j * column_stride];
}

static void stage_panels(float *to, const float *from, int64_t rows, int64_t row_stride,
                         int64_t columns, int64_t column_stride) {
    const int64_t whole = column_stride == 1 ? columns / PANEL * PANEL : 0;
    for (int64_t i = 0; i < rows; i++)
        for (int64_t j = 0; j < whole; j += PANEL) UNROLLED(v, PANEL_VECTORS) {
            Floats x = load(from + i * row_stride + j + v * LANES);
            store(to + panel_start(j, rows) + i * PANEL + v * LANES, x);
        }
    for (int64_t j = whole; j < columns; j += PANEL)
        stage(to + panel_start(j, rows), PANEL, from + j * column_stride, rows, row_stride,
              MIN(PANEL, columns - j), column_stride);
}

// Runs of bytes that are needed next, and are fetched bit by bit between the tiles.
typedef struct {
    const char *run;
    int64_t runs, stride, length, position;
} Upcoming;

INLINE void fetch(Upcoming *next, int64_t lines) {
    for (; lines > 0 && next->runs > 0; lines--) {
        __builtin_prefetch(next->run + next->position, 0, 2);
        if ((next->position += 64) >= next->length)
            next->position = 0, next->run += next->stride, next->runs--;
    }
}
