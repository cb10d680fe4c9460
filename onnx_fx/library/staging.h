// Copy operands into the layouts that tiles read, and fetch them ahead of time.

// Which of `count` positions, `step` apart from `start`, fall within an axis.
INLINE void inside(int64_t start, int64_t step, int64_t count, int64_t size, int64_t *range) {
    range[0] = MIN(count, start < 0 ? parts(-start, step) : 0);
    range[1] = MAX(range[0], MIN(count, start < size ? parts(size - start, step) : 0));
}

// Rows of pixels, in an image whose strides are `down` and `across`.
typedef struct {
    int64_t rows, count, down, across;
} Window;

INLINE void copy_by_vectors(float *to, int64_t pitch, const float *from, Window w, int across, float padding) {
    const int64_t last = (w.count - 1) / LANES * LANES, reach = (w.count - 1 - last) * across + 1;
    const Lanes kept = first_lanes(w.count - last), low = first_lanes(reach), high = first_lanes(MAX(reach - LANES, 0));
    for (int64_t i = 0; i < w.rows; i++, to += pitch, from += w.down) {
        for (int64_t j = 0; j < last; j += LANES) {
            const Floats x = load(from + across * j);
            store(to + j, across == 1 ? x : SHUFFLED(x, load(from + 2 * j + LANES), EVEN));
        }
        Floats x = load_lanes(from + across * last, low);
        if (across == 2) x = SHUFFLED(x, load_lanes(from + 2 * last + LANES, high), EVEN);
        store(to + last, in_lanes(kept, x, all(padding)));
    }
}

// Copy the window's rows in order. Each may be followed by `padding` up to the end of a vector.
INLINE void copy_window(float *to, int64_t pitch, const float *from, Window w, float padding) {
    if (w.count <= 0) return;
    if (w.across == 1) return copy_by_vectors(to, pitch, from, w, 1, padding);
    if (w.across == 2) return copy_by_vectors(to, pitch, from, w, 2, padding);
    for (int64_t i = 0; i < w.rows; i++)
        for (int64_t j = 0; j < w.count; j++) to[i * pitch + j] = from[i * w.down + j * w.across];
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

// Copy the loose columns from the last panel to its end, and return where they are.
static const float *stage_loose(float *panels, int64_t columns, int64_t depth) {
    const int64_t whole = in_vectors(columns, depth);
    float *loose = panels + loose_start(columns, depth);
    stage(loose, parts(depth, LANES) * LANES, panels + panel_start(whole / PANEL * PANEL, depth) + whole % PANEL,
          columns - whole, 1, depth, PANEL);
    return loose;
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
