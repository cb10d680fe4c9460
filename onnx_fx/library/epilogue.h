// Elementwise steps, applied to sums on their way to the result. `epilogue.py` describes them.

// `x[j] / (1 + 2^exponents[j])`
INLINE void gate(Floats *x, Floats *exponents, int n) {
    to_powers_of_two(exponents, n);
    EACH_OF(n) x[j] /= exponents[j] + 1;
}

// The polynomial is the logarithm of the normal distribution's tail, fitted for an error of 1e-7.
INLINE void gelu(Floats *x, int n) {
    static const float series[] = {-7.1101290828e-4f, 7.8856768027e-3f, -5.3105217636e-2f,
                                   -4.5900182666e-1f, -1.1511276808f, -1};
    Floats distance[4], y[4];
    EACH_OF(n) distance[j] = at_most((Floats)((Ints)x[j] & INT32_MAX), all(14)), y[j] = all(2.6573506123e-5f);
    UNROLLED(i, 6) EACH_OF(n) y[j] = fused(y[j], distance[j], all(series[i]));
    to_powers_of_two(y, n);
    EACH_OF(n) x[j] = fused(-distance[j], y[j], at_least(x[j], all(0)));
}

// Rows that lie `pitch` apart.
typedef struct {
    float *start;
    int64_t pitch;
} Rows;

// A pass takes groups of vectors, and then single ones. Its code sees `n` of them, as `x`.
#define AT(rows) ((rows).start + r * (rows).pitch + i + j * LANES)
#define LOADED(rows) (n == 4 ? load(AT(rows)) : load_some(AT(rows), count - i))
#define VECTORS(width, condition, ...) \
    for (; condition; i += width * LANES) { \
        enum { n = width }; \
        Floats x[n], y[n] __attribute__((unused)); \
        EACH_OF(n) x[j] = LOADED(sums); \
        __VA_ARGS__; \
        EACH_OF(n) store_some(AT(to), x[j], n == 4 ? LANES : count - i); \
    }
#define RAW_PASS(for_row, ...) \
    for (int64_t r = 0; r < rows; r++) { \
        int64_t i = 0; \
        for_row; \
        VECTORS(4, i + GROUP <= count, __VA_ARGS__) \
        VECTORS(1, i < count, __VA_ARGS__) \
    } \
    break
#define OF_ROW(rows) all((rows).start[r * (rows).pitch])
#define PASS_BY_ROW(for_row, ...) \
    RAW_PASS(const Floats factor = OF_ROW(factors); const Floats term = OF_ROW(terms); for_row, \
             EACH_OF(n) x[j] = x[j] * factor + term; __VA_ARGS__)
#define PASS(...) PASS_BY_ROW(, __VA_ARGS__)
#define MAP(value) PASS(EACH_OF(n) x[j] = value)
#define WITH_OPERAND(operator) \
    if (!step->column_stride) { \
        PASS_BY_ROW(const Floats value = OF_ROW(operand), EACH_OF(n) x[j] = x[j] operator value); \
    } \
    MAP(x[j] operator LOADED(operand))

// Write rows of `count` results, which start at this place of the whole. The sums may be overwritten.
//
// Each step is one pass, but a pass first applies a factor and a term that are equal along a row.
static void finish(Rows result, Rows sums, int64_t rows, int64_t count, const Call *call,
                   int64_t batch, int64_t row, int64_t column) {
    const float *const *operands = call->operands + OWN_OPERANDS;
#define NEXT_OPERAND \
    (Rows){(float *)*operands++ + batch * step->batch_stride + row * step->row_stride + column * step->column_stride, \
           step->row_stride}
    for (const Step *step = call->steps;; step++) {
        float neutral[] = {1, -0.f};
        Rows factors = {neutral}, terms = {neutral + 1};
        if (step->kind == SCALE) neutral[0] = step++->a;
        else if (step->kind == MUL && !step->column_stride) factors = NEXT_OPERAND, step++;
        if (step->kind == SHIFT) neutral[1] = step++->a;
        else if (step->kind == ADD && !step->column_stride) terms = NEXT_OPERAND, step++;
        const int is_last = step->kind == END || step[1].kind == END;
        const Rows to = is_last ? result : sums, operand = step->kind <= DIV ? NEXT_OPERAND : sums;
        const Floats a = all(step->a), b = all(step->b);
        switch (step->kind) {
        case END: PASS();
        case ADD: WITH_OPERAND(+);
        case SUB: WITH_OPERAND(-);
        case MUL: WITH_OPERAND(*);
        case DIV: WITH_OPERAND(/);
        case SHIFT: MAP(x[j] + a);
        case SCALE: MAP(x[j] * a);
        case CLAMP: MAP(at_most(at_least(x[j], a), b));
        case LEAKY_RELU: MAP(choose(x[j] > 0, x[j], x[j] * a));
        case HARD_SWISH: MAP(x[j] * at_most(at_least(x[j] + 3, all(0)), all(6)) * (1.f / 6));
        case SIGMOID: PASS(EACH_OF(n) y[j] = x[j] * -LOG2_E, x[j] = all(1); gate(x, y, n));
        case SWISH: PASS(EACH_OF(n) y[j] = x[j] * (a * -LOG2_E); gate(x, y, n));
        case GELU: PASS(gelu(x, n));
        case GELU_BY_TANH:
            PASS(EACH_OF(n) y[j] = x[j] * fused(x[j] * x[j], all(-0.1029432396f), all(-2.3022081981f));
                 gate(x, y, n));
        case FROM_INTEGERS: RAW_PASS(, EACH_OF(n) x[j] = as_floats((Ints)x[j]));
        case REQUANTISE: {
            const Floats before = all(*operands[0]), after = all(*operands[2]), rounder = all(0x1.8p23f);
            const Floats zero = all(load_bytes((const uint8_t *)operands[1], 1, step->a < 0)[0]);
            const Floats centre = all(load_bytes((const uint8_t *)operands[3], 1, step->a < 0)[0]);
            operands += 4;
            MAP((at_most(at_least(x[j] / before + rounder - rounder + zero, a), a + 255) - centre) * after);
        }
        case BATCH_NORM: {
            const float *means = *operands++ + row, *variances = *operands++ + row;
            const float *weights = *operands++ + row, *biases = *operands++ + row;
            PASS_BY_ROW(const Floats scale = all(weights[r] / sqrtf(variances[r] + step->a)),
                        EACH_OF(n) x[j] = fused(x[j] - means[r], scale, all(biases[r])));
        }
        }
        if (is_last) return;
    }
}
