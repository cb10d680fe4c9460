// GroupQueryAttention's usual form: rotate, append to the cache in place, and attend causally.
// HEAD is the width of a head, a multiple of 16.

#define HEAD_VECTORS (HEAD / LANES)
// Queries that share a pass over the cache.
#define GROUP 4

typedef struct {
  const float *query, *key, *value;
  float *keys, *values, *y;
  const int32_t *seqlens;
  const float *cos, *sin, *sinks;
  int64_t query_stride, key_stride, batch, length, capacity, heads, kv_heads, angles, interleaved,
      window, threads;
  double scale, softcap;
} Call;

static void rotate(const Call *c, const float *x, int64_t position, float *y) {
  const float *cos = c->cos + position * c->angles, *sin = c->sin + position * c->angles;
  int64_t step = c->interleaved ? 2 : 1, apart = c->interleaved ? 1 : c->angles, i = 0;
  memcpy(y, x, HEAD * 4);
  for (; step == 1 && i + LANES <= c->angles; i += LANES) {
    floats a = *(const floats *)(x + i), b = *(const floats *)(x + i + apart);
    floats co = *(const floats *)(cos + i), si = *(const floats *)(sin + i);
    *(floats *)(y + i) = co * a - si * b, *(floats *)(y + i + apart) = si * a + co * b;
  }
  for (; i < c->angles; i++) {
    float a = x[i * step], b = x[i * step + apart];
    y[i * step] = cos[i] * a - sin[i] * b, y[i * step + apart] = sin[i] * a + cos[i] * b;
  }
}

// Scores become weights, not yet divided by their sum, which is returned.
static float weigh(const Call *c, float *scores, int64_t count, float sink) {
  if (c->softcap != 0)
    for (int64_t i = 0; i < count; i++) scores[i] = c->softcap * tanhf(scores[i] / c->softcap);
  *(floats *)(scores + count) = all_floats(-INFINITY);
  floats largest = all_floats(sink), sums = {0};
  for (int64_t i = 0; i < count; i += LANES) {
    floats x = *(floats *)(scores + i);
    largest = choose(x > largest, x, largest);
  }
  float top = largest_of(largest);
  for (int64_t i = 0; i < count; i += LANES)
    sums += *(floats *)(scores + i) = exponential(*(floats *)(scores + i) - top);
  return sum_of(sums) + expf(sink - top);
}

// `n` heads of one token, from `head` on, over `count` rows of the cache.
INLINE void attend_heads(const Call *c, int64_t token, int64_t position, int64_t head, int n,
                         const floats *keys, const floats *values, int64_t count, float *scores) {
  floats queries[GROUP][HEAD_VECTORS];
  float sums[GROUP];
  int64_t stride = count + LANES;
  for (int h = 0; h < n; h++) {
    rotate(c, c->query + token * c->query_stride + (head + h) * HEAD, position, (float *)queries[h]);
    for (int v = 0; v < HEAD_VECTORS; v++) queries[h][v] *= (float)c->scale;
  }
  for (int64_t row = 0; row < count; row++)
    UNROLLED for (int h = 0; h < n; h++) {
      floats sum = {0};
      UNROLLED for (int v = 0; v < HEAD_VECTORS; v++)
        sum = multiply_add(queries[h][v], keys[row * HEAD_VECTORS + v], sum);
      scores[h * stride + row] = sum_of(sum);
    }
  for (int h = 0; h < n; h++)
    sums[h] = weigh(c, scores + h * stride, count, c->sinks ? c->sinks[head + h] : -INFINITY);
  floats *y = (floats *)(c->y + (token * c->heads + head) * HEAD);
  memset(y, 0, n * HEAD * 4);
  // In runs of rows that stay in the nearest cache for all the heads.
  for (int64_t first = 0; first < count; first += 32)
    for (int h = 0; h < n; h++) {
      floats totals[HEAD_VECTORS];
      UNROLLED for (int v = 0; v < HEAD_VECTORS; v++) totals[v] = y[h * HEAD_VECTORS + v];
      for (int64_t row = first; row < MIN(count, first + 32); row++)
        UNROLLED for (int v = 0; v < HEAD_VECTORS; v++) totals[v] = multiply_add(
            all_floats(scores[h * stride + row]), values[row * HEAD_VECTORS + v], totals[v]);
      UNROLLED for (int v = 0; v < HEAD_VECTORS; v++) y[h * HEAD_VECTORS + v] = totals[v];
    }
  for (int i = 0; i < n * HEAD_VECTORS; i++) y[i] /= sums[i / HEAD_VECTORS];
}

// The caller has checked that every position lies inside the cache and the tables of angles.
// Returns 1 if memory ran out.
int64_t attend(const Call *c) {
  int failed = 0;
#pragma omp parallel for num_threads(c->threads) if (c->threads > 1) reduction(| : failed)
  for (int64_t cache = 0; cache < c->batch * c->kv_heads; cache++) {
    int64_t entry = cache / c->kv_heads, kv_head = cache % c->kv_heads;
    int64_t end = c->seqlens[entry] + 1, start = MAX(0, end - c->length);
    int64_t shared = c->heads / c->kv_heads;
    float *keys = c->keys + cache * c->capacity * HEAD;
    float *values = c->values + cache * c->capacity * HEAD;
    float *scores = malloc(GROUP * (end + LANES) * 4);
    failed |= !scores;
    for (int64_t step = 0; scores && step < c->length; step++) {
      int64_t token = entry * c->length + step, position = start + step;
      int64_t source = token * c->key_stride + kv_head * HEAD;
      rotate(c, c->key + source, position, keys + position * HEAD);
      memcpy(values + position * HEAD, c->value + source, HEAD * 4);
      int64_t stop = MIN(end, position + 1), first = c->window < 0 ? 0 : MAX(0, stop - c->window);
      for (int64_t i = 0; i < shared; i += GROUP)
        attend_heads(c, token, position, kv_head * shared + i, MIN(GROUP, shared - i),
                     (floats *)(keys + first * HEAD), (floats *)(values + first * HEAD),
                     stop - first, scores);
    }
    free(scores);
  }
  return failed;
}
