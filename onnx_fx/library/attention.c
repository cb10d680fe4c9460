// Softmax attention, a block of keys at a time, so that the scores never leave the cache.
// Each query keeps its largest score so far, and its sums relative to that.
// The result is [batch, queries, heads, width], which is how the next layer wants it.
#include "tiles.h"

// Each tensor is [batch, heads, rows, columns]. The rows of `q` and of the mask are contiguous, no
// size is 0, and `k` and `v` may have fewer heads.
typedef struct {
    float *y;
    TENSOR(const float, 4) q, k, v, mask;
    double scale;
    int64_t has_mask, hidden;
} Arguments;

// Which queries get zeros: none, those that see no key, or all whose weights are NaN.
enum { ALL_NAN, UNSEEING_ZERO, NAN_ZERO };

typedef struct {
    const Arguments *a;
    int64_t width, value_width, k_row, v_row, is_in_place;
    int64_t block_queries, block_keys, key_pitch, value_pitch, sums_at, keys_at, values_at, running_at;
} Plan;

// A long chain of operations on one vector stalls the CPU, so functions take a group of four.
enum { GROUP = 4 * LANES };

// The polynomial is within 1e-7 of 2^x on [-0.5, 0.5]. Below 2^-126.5 the result is 0.
INLINE void to_powers_of_two(Floats *x) {
    static const float series[] = {0.009671518f, 0.0555073376f, 0.24022242f, 0.6931469776f, 1};
    const Floats rounder = all(0x1.8p23f + 127);  // leaves the biased exponent in the low bits
    Floats biased[4], y[4];
    UNROLLED(j, 4) x[j] = at_least(x[j], all(-127));
    UNROLLED(j, 4) biased[j] = x[j] + rounder;
    UNROLLED(j, 4) x[j] -= biased[j] - rounder, y[j] = all(0.0013264742f);
    UNROLLED(i, 5) UNROLLED(j, 4) y[j] = y[j] * x[j] + series[i];
    UNROLLED(j, 4) x[j] = y[j] * (Floats)((Ints)biased[j] << 23);
}

typedef struct {
    float peak, total;
} Running;

// Turn a row of products into weights, and bring the query's earlier sums to their scale.
static void weigh(const Plan *p, float *scores, int64_t keys, const float *mask,
                  Running *running, float *sums) {
    const float scale = p->a->scale;
    Floats x[4], peaks[4], totals = all(0);
    UNROLLED(j, 4) peaks[j] = all(running->peak);
    int64_t i = 0;
    for (; i + GROUP <= keys; i += GROUP) UNROLLED(j, 4) {
        x[j] = load(scores + i + j * LANES) * scale;
        if (mask) x[j] += load(mask + i + j * LANES);
        store(scores + i + j * LANES, x[j]);
        peaks[j] = at_least(peaks[j], x[j]);
    }
    if (i < keys) UNROLLED(j, 4) {
        const int32_t count = keys - i - j * LANES;
        x[j] = load(scores + i + j * LANES) * scale;
        if (mask && count > 0) x[j] += load_some(mask + i + j * LANES, count);
        store(scores + i + j * LANES, x[j] = select_Floats(LANE_NUMBERS < count, x[j], all(-INFINITY)));
        peaks[j] = at_least(peaks[j], x[j]);
    }
    const float peak = max_of(at_least(at_least(peaks[0], peaks[1]), at_least(peaks[2], peaks[3])));
    const float origin = peak == -INFINITY ? 0 : peak;
    for (i = 0; i < keys; i += GROUP) {
        UNROLLED(j, 4) x[j] = (load(scores + i + j * LANES) - origin) * 1.44269504f;
        to_powers_of_two(x);
        UNROLLED(j, 4) store(scores + i + j * LANES, x[j]);
        totals += (x[0] + x[1]) + (x[2] + x[3]);
    }
    float total = sum_of(totals);
    if (sums && running->peak != origin) {
        const float decay = expf(running->peak - origin);
        for (i = 0; i < p->value_width; i += LANES) store(sums + i, load(sums + i) * decay);
        running->total *= decay;
    }
    *running = (Running){peak, sums ? total + running->total : total};
}

// The few queries of a decoder do not repay staging, and read keys and values where they lie.
static void score_in_place(const Plan *p, float *scores, const float *q, const float *k, int64_t keys) {
    for (int64_t key = 0; key < keys; key += 4) {
        Floats partial[4] = {0};
        for (int64_t i = 0; i < p->width; i += LANES)
            UNROLLED(j, 4) partial[j] += load(q + i) * load(k + MIN(key + j, keys - 1) * p->k_row + i);
        sums_of_four(partial, scores + key);
    }
}

static void mix_in_place(const Plan *p, float *sums, const float *weights, const float *v, int64_t keys,
                         int continues) {
    for (int64_t i = 0; i < p->value_width; i += GROUP) {
        Floats partial[4] = {0};
        for (int64_t key = 0; key < keys; key++) UNROLLED(j, 4) {
            const float *row = v + key * p->v_row + MIN(i + j * LANES, p->value_width - LANES);
            partial[j] += weights[key] * load(row);
        }
        UNROLLED(j, 4) store(sums + i + j * LANES, continues ? partial[j] + load(sums + i + j * LANES) : partial[j]);
    }
}

static void attention_task(const void *plan, const Context *c, float *scratch, int64_t task) {
    const Plan *p = plan;
    const Arguments *a = p->a;
    const int64_t heads = a->q.size[1], queries = a->q.size[2], q_row = a->q.stride[2], mask_row = a->mask.stride[2];
    const int64_t first = next_block(&task, queries, p->block_queries), head = next_block(&task, heads, 1), batch = task;
    const int64_t count = MIN(p->block_queries, queries - first);
#define OF_HEAD(x) (x.data + batch * x.stride[0] + head / (heads / x.size[1]) * x.stride[1])
    const float *q = OF_HEAD(a->q) + first * q_row, *k = OF_HEAD(a->k), *v = OF_HEAD(a->v);
    const float *mask = a->has_mask ? OF_HEAD(a->mask) : NULL;
    float *scores = scratch, *sums = scratch + p->sums_at;
    float *staged_keys = scratch + p->keys_at, *staged_values = scratch + p->values_at;
    Running *running = (Running *)(scratch + p->running_at);
    for (int64_t i = 0; i < count; i++) running[i].peak = -INFINITY;
    for (int64_t key = 0; key < a->k.size[2]; key += p->block_keys) {
        const int64_t keys = MIN(p->block_keys, a->k.size[2] - key);
        if (p->is_in_place) {
            for (int64_t row = 0; row < count; row++) {
                const float *bias = mask ? mask + (first + row) * mask_row + key : NULL;
                float *own = sums + row * p->value_pitch;
                score_in_place(p, scores, q + row * q_row, k + key * p->k_row, keys);
                weigh(p, scores, keys, bias, running + row, key ? own : NULL);
                mix_in_place(p, own, scores, v + key * p->v_row, keys, key > 0);
            }
            continue;
        }
        stage_panels(staged_keys, k + key * p->k_row, p->width, a->k.stride[3], keys, p->k_row);
        stage_panels(staged_values, v + key * p->v_row, keys, p->v_row, p->value_width, a->v.stride[3]);
        for (int64_t row = 0, rows; row < count; row += rows) {
            rows = strip_rows(count - row);
            float *own = sums + row * p->value_pitch;
            Strip products = {p->width, q + row * q_row, q_row, staged_keys,
                              NULL, scores, p->key_pitch, 0};
            multiply_panels(&products, rows, keys);
            for (int64_t i = 0; i < rows; i++) {
                const float *bias = mask ? mask + (first + row + i) * mask_row + key : NULL;
                weigh(p, scores + i * p->key_pitch, keys, bias, running + row + i,
                      key ? own + i * p->value_pitch : NULL);
            }
            Strip mixed = {keys, scores, p->key_pitch, staged_values,
                           NULL, own, p->value_pitch, key > 0};
            multiply_panels(&mixed, rows, p->value_width);
        }
    }
    for (int64_t i = 0; i < count; i++) {
        float *own = sums + i * p->value_pitch;
        const int is_zero = running[i].total == 0 ? a->hidden != ALL_NAN : a->hidden == NAN_ZERO && isnan(running[i].total);
        const Floats factor = all(1 / running[i].total);
        for (int64_t j = 0; j < p->value_width; j += LANES)
            store(own + j, is_zero ? all(0) : load(own + j) * factor);
        int64_t place = (batch * queries + first + i) * heads + head;
        copy(a->y + place * p->value_width, own, p->value_width);
    }
}

// A block of keys and values, and the sums of a block of queries, fit a cache of 512 KB.
enum { BLOCK_KEYS = 256, BLOCK_QUERIES = 768, FEW_QUERIES = 2 };

int64_t KERNEL(const void *arguments, const Context *c) {
    const Arguments *a = arguments;
    const int64_t heads = a->q.size[0] * a->q.size[1], queries = a->q.size[2], keys = a->k.size[2];
    Plan p = {a, a->q.size[3], a->v.size[3], a->k.stride[2], a->v.stride[2]};
    const int64_t threads = threads_for(c, 2. * heads * MAX(queries, 4) * keys * p.width);
    p.is_in_place = queries <= FEW_QUERIES && a->k.stride[3] == 1 && a->v.stride[3] == 1 && !((p.width | p.value_width) % LANES);
    p.block_queries = shared_out(queries, BLOCK_QUERIES, ROWS, heads % threads ? threads : 1);
    p.block_keys = evened(keys, BLOCK_KEYS, GROUP);
    p.key_pitch = pitch_of(p.block_keys + GROUP), p.value_pitch = pitch_of(p.value_width + GROUP);
    p.sums_at = ROWS * p.key_pitch + SLACK, p.keys_at = p.sums_at + p.block_queries * p.value_pitch + SLACK;
    p.values_at = p.keys_at + (p.width + 1) * p.key_pitch, p.running_at = p.values_at + (p.block_keys + 1) * p.value_pitch;
    return run_tasks(attention_task, &p, c, heads * parts(queries, p.block_queries), p.running_at + 2 * p.block_queries, threads);
}
