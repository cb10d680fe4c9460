// Convolutions, and with POOLS max pooling. The filters are read where they lie. A staged patch is
// taken as one long row, and what falls between two rows is dropped. With ONE_FILTER, each group has one.
#include "windows.h"

#if POOLS
#define PADDING -INFINITY
#define FILTER(channel) NULL
#else
#define PADDING 0
#define FILTER(channel) (a->w.data + (channel) * p->depth)
#endif

// Taps of one filter that lie below each other in a plane, and so share their loads.
typedef struct {
    int32_t count, offset, first, step;
} Taps;

// Channels and filters are those of one group.
typedef struct {
    const Arguments *a;
    Axis down, across;
    int64_t groups, channels, filters, depth;
    int64_t block_groups, block_filters, block_height, block_width, staged_rows;
    int64_t phases, pitch, plane, sums_pitch, staged_at, staged_groups, tile_rows;
    int32_t *offsets;  // of each tap, in bytes
    int32_t *starts;   // the row and the column at which each phase starts
    Taps *taps;
} Plan;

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

// A patch has one plane for each channel and phase of the stride, in which each tap is a shift.
// Only the pixels are written, so with `has_padding` the padding of the last patch stays.
static void stage_patch(const Plan *p, float *staged, const float *x, int64_t channels,
                        int64_t top, int64_t left, float padding, int has_padding) {
    const int32_t *phases = p->starts;
    const int64_t *size = p->a->x.size, channel_stride = p->a->x.stride[1], row_stride = p->a->x.stride[2];
    const int64_t down = p->down.stride * row_stride, across = p->across.stride;
    const int64_t channel_pitch = p->phases * p->plane, pitch = p->pitch;
    // So many channels go through all phases while they are in the first-level cache.
    const int64_t block = MAX(1, 4096 / channel_pitch);
    for (int64_t c = 0; c < channels; c += block) for (int64_t phase = 0; phase < p->phases; phase++) {
        const int64_t y0 = top * p->down.stride + phases[2 * phase] - p->down.before;
        const int64_t x0 = left * across + phases[2 * phase + 1] - p->across.before;
        int64_t ys[2], xs[2];
        inside(y0, p->down.stride, p->staged_rows, size[2], ys);
        inside(x0, across, pitch, size[3], xs);
        const int64_t count = xs[1] - xs[0], rows = ys[1] - ys[0], some = MIN(block, channels - c);
        const int is_whole = count == pitch && rows == p->staged_rows;
        float *plane = staged + c * channel_pitch + phase * p->plane, *to = plane + ys[0] * pitch + xs[0];
        const float *from = x + c * channel_stride + (y0 * row_stride + ys[0] * down);
        from += x0 + xs[0] * across;
        for (int64_t i = 0; i < some && !is_whole && !has_padding; i++)
            fill(plane + i * channel_pitch, p->plane, padding);
        for (int64_t k = 0; k < some; k++, to += channel_pitch, from += channel_stride) {
            for (int64_t i = 0; i < rows && across <= 4 && !phases[2 * phase + 1]; i++)
                for (int64_t j = 0; j < count * across; j += 16)
                    __builtin_prefetch(from + block * channel_stride + i * down + j, 0, 2);
            copy_window(to, pitch, from, (Window){rows, count, down, across}, padding);
        }
    }
}

#if ONE_FILTER
enum { MAX_TAPS = 5 };

INLINE void add_taps(Floats *sums, int rows, const float *x, int64_t pitch, const float *filter,
                     const Taps *taps, int count) {
    Floats weights[MAX_TAPS];
    UNROLLED(t, count) weights[t] = all(filter[taps->first + t * taps->step]);
    UNROLLED(i, rows + count - 1) {
        Floats row = load(x + i * pitch);
        IN_REGISTER(row);  // or GCC loads it again for each tap
        UNROLLED(t, count) if (i >= t && i - t < rows) sums[i - t] += row * weights[t];
    }
}

// The columns go from right to left, so that what spills over the end of a row is overwritten.
INLINE void single_tiles(const Plan *p, const Taps *all_taps, float *dense, const float *staged,
                            const float *filter, int64_t height, int64_t width, int rows) {
    const int64_t pitch = p->pitch, last = p->block_height - rows;
    for (int64_t j = (width - 1) / LANES * LANES; j >= 0; j -= LANES)
        for (int64_t top = 0; top < height; top += rows) {
            const int64_t y = MIN(top, last);
            Floats sums[8];
            UNROLLED(i, rows) sums[i] = all(0);
            for (const Taps *taps = all_taps; taps->count; taps++) {
                const float *x = staged + taps->offset + y * pitch + j;
#define TAPS(n) case n: add_taps(sums, rows, x, pitch, filter, taps, n); break
                switch (taps->count) { TAPS(1); TAPS(2); TAPS(3); TAPS(4); TAPS(5); }
            }
            UNROLLED(i, rows) store(dense + (y + i) * width + j, sums[i]);
        }
}

// The sums of `count` groups with one filter each, as dense rows that are a plane apart.
static void single_filters(const Plan *p, float *dense, const float *staged,
                      const float *filters, int64_t count, int64_t height, int64_t width) {
#define TILES(n) \
    case n: \
        for (int64_t i = 0; i < count; i++, staged += p->channels * p->phases * p->plane) \
            single_tiles(p, p->taps, dense + i * p->plane, staged, filters + i * p->depth, height, width, n); \
        return
    switch (p->tile_rows) { TILES(4); TILES(7); }
}

// Lists the `Taps`, given the offsets by channel, row and column.
static void list_taps(const Plan *p) {
    const int64_t rows = p->down.kernel, columns = p->across.kernel;
    int64_t step = 1;
    while (step < rows && p->offsets[step * columns] - p->offsets[0] != 4 * p->pitch) step++;
    Taps *taps = p->taps;
    for (int64_t channel = 0; channel < p->channels; channel++) for (int64_t column = 0; column < columns; column++)
        for (int64_t start = 0; start < step; start++)
            for (int64_t row = start, left = parts(rows - start, step), count; left; left -= count, row += count * step) {
                const int64_t first = (channel * rows + row) * columns + column;
                count = parts(left, parts(left, MAX_TAPS));
                *taps++ = (Taps){count, p->offsets[first] / 4, first, step * columns};
            }
    taps->count = 0;
}
#endif

// Up to ROWS rows of sums, and up to SLACK columns more than are asked for.
static void compute_strip(Strip *s, int64_t rows, int64_t columns) {
#if POOLS
    for (int64_t column = 0; column < columns; column += 4 * LANES) {
        Floats peaks[4];
        UNROLLED(j, 4) peaks[j] = all(-INFINITY);
        for (int64_t k = 0; k < s->depth; k++)
            UNROLLED(j, 4) peaks[j] = max_Floats(load(s->right + s->offsets[k] / 4 + column + j * LANES), peaks[j]);
        UNROLLED(j, 4) store(s->sums + column + j * LANES, peaks[j]);
    }
#elif ONE_FILTER
    tiles(s, columns, 1, 8, 0);
#else
    switch (rows) {
    case 1: return tiles(s, columns, 1, 8, 0);
    case 2: return tiles(s, columns, 2, LANES == 8 ? 4 : 8, 0);
    case 3: return tiles(s, columns, 3, LANES == 8 ? 3 : 4, 0);
    case 4: return tiles(s, columns, 4, PANEL_VECTORS, 0);
    case 5: return tiles(s, columns, 5, PANEL_VECTORS, 0);
    case 6: return tiles(s, columns, 6, PANEL_VECTORS, 0);
    }
#endif
}

static void over_patches(const void *plan, const Context *c, float *scratch, int64_t task) {
    const Plan *p = plan;
    const Arguments *a = p->a;
    const int64_t first = next_block(&task, p->filters, p->block_filters);
    const int64_t left = next_block(&task, p->across.result, p->block_width);
    const int64_t top = next_block(&task, p->down.result, p->block_height);
    const int64_t first_group = next_block(&task, p->groups, p->block_groups), batch = task;
    const int64_t width = MIN(p->block_width, p->across.result - left);
    const int64_t height = MIN(p->block_height, p->down.result - top);
    const int64_t end = MIN(first + p->block_filters, p->filters), pixel = top * p->across.result + left;
    const int64_t pixels = p->down.result * p->across.result, columns = (height - 1) * p->pitch + width;
    const int64_t last_group = MIN(first_group + p->block_groups, p->groups);
    float *staged = NULL, *dense = scratch + ROWS * p->sums_pitch;
    for (int64_t group = first_group, ready = 0; group < last_group; group++, ready--) {
        if (ready) {
            staged += p->channels * p->phases * p->plane;
        } else {
            const float *x = a->x.data + batch * a->x.stride[0] + group * p->channels * a->x.stride[1];
            ready = MIN(p->staged_groups, last_group - group), staged = scratch + p->staged_at;
            stage_patch(p, staged, x, ready * p->channels, top, left, PADDING, group > first_group);
        }
#if ONE_FILTER
        if (p->tile_rows) {
            single_filters(p, scratch, staged, a->w.data + group * p->depth, ready, height, width);
            finish(c, scratch, p->plane, batch, group, ready, pixel, height * width);
            group += ready - 1, ready = 1;
            continue;
        }
#endif
        for (int64_t filter = first, rows; filter < end; filter += rows) {
            rows = strip_rows(end - filter);
            const int64_t channel = group * p->filters + filter;
            const float *result = a->y + (batch * p->groups * p->filters + channel) * pixels + pixel;
            Strip strip = {p->depth, FILTER(channel), p->depth, staged, p->offsets, scratch, p->sums_pitch, 0, result, pixels};
            compute_strip(&strip, rows, columns);
            if (height == 1 || p->pitch == width) {
                finish(c, scratch, p->sums_pitch, batch, channel, rows, pixel, height * width);
                continue;
            }
            for (int64_t i = 0; i < rows; i++) {
                for (int64_t y = 0; y < height; y++)
                    for (int64_t j = 0; j < width; j += LANES)
                        store(dense + y * width + j, load(scratch + i * p->sums_pitch + y * p->pitch + j));
                finish(c, dense, 0, batch, channel + i, 1, pixel, height * width);
            }
        }
    }
}

// In floats: a patch takes half of a second-level cache of 512 KB, and its sums 12 KB of the first.
// With fewer than MIN_PIXELS, it would spend its time on reading the filters.
enum { PATCH_SIZE = 1 << 16, STRIP_SIZE = 3072, MIN_PIXELS = 64 };

// How many more positions than results a plane of one phase needs.
INLINE int64_t halo_of(Axis x) { return (x.kernel - 1) * x.dilation / x.stride; }

// How many phases of the stride the taps fall on. Tap `k` is on the same one as tap `k % phases`.
static int64_t phases_of(Axis x) {
    int64_t phases = 1;
    while (phases < x.kernel && phases * x.dilation % x.stride) phases++;
    return phases;
}

// Chooses the height and width of a task's results, and the pitch of its staged rows.
static void plan_patch(Plan *p, int64_t most) {
    const Axis down = p->down, across = p->across;
    const int64_t room = PATCH_SIZE / (p->channels * p->phases), halo = halo_of(down);
    p->pitch = across.result + halo_of(across);
    if (across.stride == 1)  // the padding after a row is that before the next
        p->pitch = MAX(across.result, p->a->x.size[3] + MAX(across.before, across.after));
    const int64_t height = MIN(MAX(room / p->pitch - halo, parts(MIN_PIXELS, p->pitch)), most / p->pitch);
    if (height > 1 || (height == 1 && room >= p->pitch * (1 + halo) / 2)) {
        p->block_height = evened(down.result, height, 1), p->block_width = across.result;
        return;
    }
    const int64_t width = MIN(MAX(room / (1 + halo) - halo_of(across), MIN_PIXELS), most);
    p->block_height = 1, p->block_width = MIN(evened(across.result, width, 2 * LANES), across.result);
    p->pitch = p->block_width + halo_of(across);
}

static void list_offsets(const Plan *p) {
    const Axis down = p->down, across = p->across;
    const int64_t ys = phases_of(down), xs = phases_of(across), taps = down.kernel * across.kernel;
    for (int64_t y = 0, tap = 0; y < down.kernel; y++) for (int64_t x = 0; x < across.kernel; x++, tap++) {
        const int64_t phase = y % ys * xs + x % xs;
        p->starts[2 * phase] = y * down.dilation % down.stride;
        p->starts[2 * phase + 1] = x * across.dilation % across.stride;
        p->offsets[tap] = 4 * (phase * p->plane + y * down.dilation / down.stride * p->pitch + x * across.dilation / across.stride);
    }
    for (int64_t k = taps; k < p->depth; k++) p->offsets[k] = p->offsets[k - taps] + 4 * p->phases * p->plane;
}

int64_t KERNEL(const void *arguments, const Context *c) {
    const Arguments *a = arguments;
    Plan p = {a, a->down, a->across, a->x.size[1], 1, 1};
#if !POOLS
    p.channels = a->w.size[1], p.groups = a->x.size[1] / p.channels, p.filters = a->w.size[0] / p.groups;
#endif
    const int64_t batch = a->x.size[0], pixels = p.down.result * p.across.result;
    p.depth = p.channels * p.down.kernel * p.across.kernel, p.phases = phases_of(p.down) * phases_of(p.across);
    const int64_t threads = threads_for(c, (double)batch * p.groups * MAX(p.filters, 4) * pixels * p.depth);
    const int64_t share = parts(pixels, parts(threads, batch * p.groups));
    plan_patch(&p, MIN(STRIP_SIZE / MIN(p.filters, ROWS), threads > 1 ? MAX(share, MIN_PIXELS) : STRIP_SIZE));
    const int64_t height = p.block_height, patches = parts(p.down.result, height) * parts(p.across.result, p.block_width);
    p.block_groups = evened(p.groups, parts(p.groups, batch * patches % threads ? threads : 1), 1);
    const int64_t tasks = batch * parts(p.groups, p.block_groups) * patches;
    p.block_filters = evened(p.filters, parts(p.filters, tasks % threads && tasks < 4 * threads ? threads : 1), ROWS);
    p.staged_rows = height + halo_of(p.down);
    p.plane = pitch_of((p.staged_rows - 1) * p.pitch + MAX(p.pitch, p.block_width + halo_of(p.across)) + LANES);
    p.sums_pitch = pitch_of(height * p.pitch + SLACK);
    p.tile_rows = height < 4 ? 0 : height >= 7 && parts(height, 7) * 8 <= parts(height, 4) * 5 ? 7 : 4;
    const int64_t group_size = p.channels * p.phases * p.plane;
    p.staged_groups = MIN(p.block_groups, MAX(1, STRIP_SIZE / group_size));
    p.staged_at = MAX((ROWS + 1) * p.sums_pitch, p.staged_groups * p.plane);
    const int64_t scratch = p.staged_at + p.staged_groups * group_size + 2 * SLACK;
    if (scratch >= 1 << 29) return INVALID;  // which the offsets could not reach
    const int64_t tables = 4 * pitch_of(5 * p.depth + 2 * p.phases + 4);
    if (tables > c->room) return tables + 4 * threads * scratch;
    p.offsets = (int32_t *)c->scratch, p.starts = p.offsets + p.depth, p.taps = (Taps *)(p.starts + 2 * p.phases);
    list_offsets(&p);
#if ONE_FILTER
    list_taps(&p);
#endif
    const Context rest = after(c, tables);
    const int64_t wanted = run_tasks(over_patches, &p, &rest, tasks * parts(p.filters, p.block_filters), scratch, threads);
    return wanted ? tables + wanted : DONE;
}
