// Elementwise steps, applied to sums on their way to the result. `epilogue.py` describes them.

// So many sums take all the steps before the next ones do.
enum { CHUNK = 512 };

// `x[j] / (1 + 2^exponents[j])`
INLINE void gate(Floats *x, Floats *exponents) {
    to_powers_of_two(exponents);
    EACH x[j] /= exponents[j] + 1;
}

// The polynomial is the logarithm of the normal distribution's tail, fitted for an error of 1e-7.
INLINE void gelu(Floats *x) {
    static const float series[] = {-7.1101290828e-4f, 7.8856768027e-3f, -5.3105217636e-2f,
                                   -4.5900182666e-1f, -1.1511276808f, -1};
    Floats distance[4], y[4];
    EACH distance[j] = at_most((Floats)((Ints)x[j] & INT32_MAX), all(14)), y[j] = all(2.6573506123e-5f);
    UNROLLED(i, 6) EACH y[j] = fused(y[j], distance[j], all(series[i]));
    to_powers_of_two(y);
    EACH x[j] = fused(-distance[j], y[j], at_least(x[j], all(0)));
}

// Where a pass reads or writes. The last group starts no later than `last`, and so may overlap.
typedef struct {
    float *start;
    int64_t last;
} Run;

#define AT(run) ((run).start + MIN(i, (run).last) + j * LANES)
#define RAW_PASS(...) \
    for (int64_t i = 0; i < length; i += GROUP) { \
        Floats x[4], y[4] __attribute__((unused)); \
        EACH x[j] = load(AT(from)); \
        __VA_ARGS__; \
        EACH store(AT(to), x[j]); \
    } \
    break
#define PASS(...) RAW_PASS(EACH x[j] = x[j] * factor + term; __VA_ARGS__)
#define WITH_OPERAND(operator) \
    if (!step->column_stride) { \
        const float value = *operand.start; \
        PASS(EACH x[j] = x[j] operator value); \
    } \
    PASS(EACH x[j] = x[j] operator load(AT(operand)))

// Write `count` results, which start at this place of the whole. `sums` is readable to a GROUP.
//
// Each step is one pass, but a pass first applies a factor and a term that are equal for all.
static void finish(float *result, const float *sums, int64_t count, const Call *call,
                   int64_t batch, int64_t row, int64_t column) {
    float held[CHUNK + GROUP] __attribute__((aligned(64))), spare[GROUP];
    for (int64_t length; count > 0; count -= length, result += length, sums += length, column += length) {
        length = count < CHUNK + GROUP ? count : CHUNK;
        const int64_t last = MAX(length - GROUP, 0);
        const float *const *operands = call->operands + OWN_OPERANDS;
#define NEXT_OPERAND (*operands++ + batch * step->batch_stride + row * step->row_stride)
        Run from = {(float *)sums, last};
        for (const Step *step = call->steps;; step++) {
            float factor = 1, term = -0.f;
            if (step->kind == SCALE) factor = step++->a;
            else if (step->kind == MUL && !step->column_stride) factor = *NEXT_OPERAND, step++;
            if (step->kind == SHIFT) term = step++->a;
            else if (step->kind == ADD && !step->column_stride) term = *NEXT_OPERAND, step++;
            const int is_last = step->kind == END || step[1].kind == END;
            const Run to = is_last && length >= GROUP ? (Run){result, last} : (Run){held, CHUNK};
            Run operand = {NULL, last};
            if (step->kind <= DIV) {
                operand.start = (float *)NEXT_OPERAND + column * step->column_stride;
                if (step->column_stride && length < GROUP) {
                    fill(spare, GROUP, 1);
                    copy(spare, operand.start, length);
                    operand.start = spare;
                }
            }
            const Floats a = all(step->a), b = all(step->b);
            switch (step->kind) {
            case END: PASS();
            case ADD: WITH_OPERAND(+);
            case SUB: WITH_OPERAND(-);
            case MUL: WITH_OPERAND(*);
            case DIV: WITH_OPERAND(/);
            case SHIFT: PASS(EACH x[j] += a);
            case SCALE: PASS(EACH x[j] *= a);
            case CLAMP: PASS(EACH x[j] = at_most(at_least(x[j], a), b));
            case LEAKY_RELU: PASS(EACH x[j] = choose(x[j] > 0, x[j], x[j] * a));
            case HARD_SWISH: PASS(EACH x[j] = x[j] * at_most(at_least(x[j] + 3, all(0)), all(6)) * (1.f / 6));
            case SIGMOID: PASS(EACH y[j] = x[j] * -LOG2_E, x[j] = all(1); gate(x, y));
            case SWISH: PASS(EACH y[j] = x[j] * (a * -LOG2_E); gate(x, y));
            case GELU: PASS(gelu(x));
            case GELU_BY_TANH:
                PASS(EACH y[j] = x[j] * fused(x[j] * x[j], all(-0.1029432396f), all(-2.3022081981f)); gate(x, y));
            case FROM_INTEGERS: RAW_PASS(EACH x[j] = as_floats((Ints)x[j]));
            case REQUANTISE: {
                const Floats before = all(*operands[0]), after = all(*operands[2]), rounder = all(0x1.8p23f);
                const Floats zero = all(load_bytes((const uint8_t *)operands[1], 1, step->a < 0)[0]);
                const Floats centre = all(load_bytes((const uint8_t *)operands[3], 1, step->a < 0)[0]);
                operands += 4;
                PASS(EACH x[j] = x[j] / before + rounder - rounder + zero;
                     EACH x[j] = (at_most(at_least(x[j], a), a + 255) - centre) * after);
            }
            case BATCH_NORM: {
                const Floats mean = all(operands[0][row]), bias = all(operands[3][row]);
                const Floats scale = all(operands[2][row] / sqrtf(operands[1][row] + step->a));
                operands += 4;
                PASS(EACH x[j] = fused(x[j] - mean, scale, bias));
            }
            }
            if (is_last) break;
            from = to;
        }
        if (length < GROUP) copy(result, held, length);
    }
}
