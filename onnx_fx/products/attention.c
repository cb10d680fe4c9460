// Softmax attention, a block of keys at a time, so that the scores never leave the cache.
// Each query keeps its largest score so far, and its sums relative to that.

typedef struct {
    float peak, total;
} Running;

// Turn a row of products into weights, and bring the query's earlier sums to their scale.
static void weigh(const Plan *p, float *scores, int64_t keys, const float *mask,
                  Running *running, float *sums) {
    const Floats scale = all(*(const float *)&p->scale_bits);
    int64_t j = 0;
    for (; j + LANES <= keys; j += LANES) {
        Floats x = load(scores + j) * scale;
        store(scores + j, mask ? x + load(mask + j) : x);
    }
    for (; j < keys; j++) scores[j] = scores[j] * scale[0] + (mask ? mask[j] : 0);
    store(scores + keys, all(-INFINITY));
    Floats peaks = all(running->peak), totals = all(0);
    for (j = 0; j < keys; j += LANES) peaks = at_least(peaks, load(scores + j));
    const float peak = max_of(peaks), origin = peak == -INFINITY ? 0 : peak;
    for (j = 0; j < keys; j += LANES) {
        Floats weights = exponential(load(scores + j) - origin);
        store(scores + j, weights);
        totals += weights;
    }
    float total = sum_of(totals);
    if (sums) {
        const Floats decay = exponential(all(running->peak - origin));
        for (j = 0; j < p->value_width; j += LANES) store(sums + j, load(sums + j) * decay);
        total += running->total * decay[0];
    }
    *running = (Running){peak, total};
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
