// Run a table of instructions. A row has the instruction's kind, and then its arguments.

enum { ADD, MULTIPLY, SIGMOID, SWISH, NORMALISE, COPY, PRODUCT, ATTEND };

typedef int64_t word;
typedef word Product(word, word, word, word, word, word, word, word, word, word, word);
typedef word Attend(const word *);

INLINE floats combined(word kind, floats a, floats b) {
  if (kind == ADD) return a + b;
  if (kind == MULTIPLY) return a * b;
  floats small = exponential((floats)((ints)a | INT32_MIN));
  floats sigmoid = choose(a >= 0, all_floats(1), small) / (1 + small);
  return kind == SWISH ? a * sigmoid : sigmoid;
}

static void combine(word kind, float *y, const float *a, const float *b, word count) {
  word i = 0;
  for (; i + LANES <= count; i += LANES)
    *(floats *)(y + i) = combined(kind, *(const floats *)(a + i), *(const floats *)(b + i));
  for (; i < count; i++) y[i] = combined(kind, all_floats(a[i]), all_floats(b[i]))[0];
}

static void normalise(float *y, const float *x, const float *scale, word rows, word width,
                      float epsilon) {
  for (; rows--; x += width, y += width) {
    floats squares = {0};
    for (word i = 0; i < width; i += LANES) {
      floats part = (floats)load_first(x + i, MIN(LANES, width - i));
      squares = multiply_add(part, part, squares);
    }
    float inverse = 1 / sqrtf(sum_of(squares) / width + epsilon);
    word i = 0;
    for (; i + LANES <= width; i += LANES)
      *(floats *)(y + i) = *(const floats *)(x + i) * inverse * *(const floats *)(scale + i);
    for (; i < width; i++) y[i] = x[i] * inverse * scale[i];
  }
}

// An argument is its number in `table` plus the entry of `bases` that `slots` names for it.
// Returns 1 if memory ran out.
word run(const word *table, const int32_t *slots, const word *bases, word rows, word width) {
  for (; rows--; table += width, slots += width) {
    word row[width], *a = row + 1;
    for (word i = 0; i < width; i++) row[i] = table[i] + bases[slots[i]];
    if (row[0] <= SWISH) {
      combine(row[0], (float *)a[0], (float *)a[1], (float *)a[2], a[3]);
    } else if (row[0] == NORMALISE) {
      normalise((float *)a[0], (float *)a[1], (float *)a[2], a[3], a[4], *(double *)(a + 5));
    } else if (row[0] == COPY) {  // runs of bytes, which lie further apart in the target
      for (word i = 0; i < a[2]; i++) memcpy((char *)a[0] + i * a[4], (char *)a[1] + i * a[3], a[3]);
    } else if (row[0] == PRODUCT) {
      if (((Product *)a[0])(a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11]))
        return 1;
    } else if (((Attend *)a[0])(a + 1)) {
      return 1;
    }
  }
  return 0;
}
