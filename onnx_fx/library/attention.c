// Softmax attention, a block of keys at a time, so that the scores never leave the cache.
// Each query keeps its largest score so far, and its sums relative to that.

typedef struct {
    float peak, total;
} Running;

// Turn a row of products into weights, and bring the query's earlier sums to their scale.
static void weigh(const Plan *p, float *scores, int64_t keys, const float *mask,
                  Running *running, float *sums) {
    const float scale = *(const float *)&p->scale_bits;
    Floats x[4], peaks[4], totals = all(0);
    EACH peaks[j] = all(running->peak);
    int64_t i = 0;
    for (; i + GROUP <= keys; i += GROUP) EACH {
        x[j] = load(scores + i + j * LANES) * scale;
        if (mask) x[j] += load(mask + i + j * LANES);
        store(scores + i + j * LANES, x[j]);
        peaks[j] = at_least(peaks[j], x[j]);
    }
    if (i < keys) EACH {
        const int32_t count = keys - i - j * LANES;
        x[j] = load(scores + i + j * LANES) * scale;
        if (mask && count > 0) x[j] += load_some(mask + i + j * LANES, count);
        store(scores + i + j * LANES, x[j] = choose(LANE_NUMBERS < count, x[j], all(-INFINITY)));
        peaks[j] = at_least(peaks[j], x[j]);
    }
    const float peak = max_of(at_least(at_least(peaks[0], peaks[1]), at_least(peaks[2], peaks[3])));
    const float origin = peak == -INFINITY ? 0 : peak;
    for (i = 0; i < keys; i += GROUP) {
        EACH x[j] = (load(scores + i + j * LANES) - origin) * LOG2_E;
        to_powers_of_two(x, 4);
        EACH store(scores + i + j * LANES, x[j]);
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
            EACH partial[j] = fused(load(q + i), load(k + MIN(key + j, keys - 1) * p->k_row + i), partial[j]);
        EACH scores[key + j] = sum_of(partial[j]);
    }
}

static void mix_in_place(const Plan *p, float *sums, const float *weights, const float *v, int64_t keys,
                         int continues) {
    for (int64_t i = 0; i < p->value_width; i += GROUP) {
        Floats partial[4] = {0};
        for (int64_t key = 0; key < keys; key++) EACH {
            const float *row = v + key * p->v_row + MIN(i + j * LANES, p->value_width - LANES);
            partial[j] = fused(all(weights[key]), load(row), partial[j]);
        }
        EACH store(sums + i + j * LANES, continues ? partial[j] + load(sums + i + j * LANES) : partial[j]);
    }
}

static int attention_task(const Plan *p, const Call *call, float *scratch, int64_t task) {
    const int64_t first = take(&task, p->queries, p->block_queries);
    const int64_t head = take(&task, p->heads, 1), batch = task;
    const int64_t count = MIN(p->block_queries, p->queries - first);
    const float *q = call->x + batch * p->q_batch + head * p->q_head + first * p->q_row;
    const float *k = call->weight + batch * p->k_batch + head / p->sharing * p->k_head;
    const float *v = call->operands[0] + batch * p->v_batch + head / p->sharing * p->v_head;
    const float *mask = p->has_mask ? call->operands[1] + batch * p->mask_batch + head * p->mask_head : NULL;
    float *scores = scratch, *sums = scratch + p->sums_at;
    float *staged_keys = scratch + p->keys_at, *staged_values = scratch + p->values_at;
    Running *running = (Running *)(scratch + p->running_at);
    for (int64_t i = 0; i < count; i++) running[i].peak = -INFINITY;
    for (int64_t key = 0; key < p->keys; key += p->block_keys) {
        const int64_t keys = MIN(p->block_keys, p->keys - key);
        if (p->is_in_place) {
            for (int64_t row = 0; row < count; row++) {
                const float *bias = mask ? mask + (first + row) * p->mask_row + key : NULL;
                float *own = sums + row * p->value_pitch;
                score_in_place(p, scores, q + row * p->q_row, k + key * p->k_row, keys);
                weigh(p, scores, keys, bias, running + row, key ? own : NULL);
                mix_in_place(p, own, scores, v + key * p->v_row, keys, key > 0);
            }
            continue;
        }
        stage_panels(staged_keys, k + key * p->k_row, p->width, p->k_column, keys, p->k_row);
        stage_panels(staged_values, v + key * p->v_row, keys, p->v_row, p->value_width, p->v_column);
        for (int64_t row = 0, rows; row < count; row += rows) {
            rows = strip_rows(count - row);
            float *own = sums + row * p->value_pitch;
            Strip products = {p->width, q + row * p->q_row, p->q_row, staged_keys,
                              NULL, scores, p->key_pitch, 0};
            multiply_panels(&products, rows, keys);
            for (int64_t i = 0; i < rows; i++) {
                const float *bias = mask ? mask + (first + row + i) * p->mask_row + key : NULL;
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
        const int is_zero = p->nan_to_zero && !(running[i].total > 0);
        const Floats factor = all(1 / running[i].total);
        for (int64_t j = 0; j < p->value_width; j += LANES)
            store(own + j, is_zero ? all(0) : load(own + j) * factor);
        int64_t place = (batch * p->queries + first + i) * p->heads + head;
        copy(call->y + place * p->value_width, own, p->value_width);
    }
    return DONE;
}

KERNEL(attention, attention_task(p, call, scratch, task))
