// Elementwise steps, applied to sums on their way to the result. `epilogue.py` describes them.

enum { CHUNK = 8 * LANES };

INLINE Floats sigmoid_times(Floats x, Floats factor) { return factor / (exponential(-x) + 1); }

// The polynomial is the logarithm of the normal distribution's tail, fitted for an error of 1e-7.
INLINE Floats gelu(Floats x) {
    static const float series[] = {-7.1101290828e-4f, 7.8856768027e-3f, -5.3105217636e-2f,
                                   -4.5900182666e-1f, -1.1511276808f, -1};
    Floats distance = at_most((Floats)((Ints)x & INT32_MAX), all(14)), y = all(2.6573506123e-5f);
    UNROLLED(i, 6) y = fused(y, distance, all(series[i]));
    return fused(-distance, power_of_two(y), at_least(x, all(0)));
}

INLINE Floats gelu_by_tanh(Floats x) {
    return sigmoid_times(x * fused(x * x, all(0.0713548163f), all(1.5957691216f)), x);
}

#define EACH(expression) UNROLLED(j, 8) { Floats x = v[j]; v[j] = (expression); } break
#define WITH_OPERAND(operator) \
    if (!step->column_stride) { Floats y = all(*operand); EACH(x operator y); } \
    EACH(x operator load(operand + j * LANES))

// Write `count` results, which start at this place of the whole. `sums` is readable to a CHUNK.
static void finish(float *result, const float *sums, int64_t count, const Call *call,
                   int64_t batch, int64_t row, int64_t column) {
    const int64_t length = MIN(CHUNK, count);
    float spare[CHUNK];
    for (int64_t start = 0; start < count; start += CHUNK) {
        start = MIN(start, count - length);  // the last chunk overlaps the one before
        Floats v[8];
        UNROLLED(j, 8) v[j] = load(sums + start + j * LANES);
        const float *const *operands = call->operands + HAS_BYTES;
        for (const Step *step = call->steps; step->kind != END; step++) {
            const float *operand = NULL;
            if (step->kind <= DIV) {
                operand = *operands++ + batch * step->batch_stride + row * step->row_stride;
                operand += (column + start) * step->column_stride;
                if (step->column_stride && length < CHUNK) {
                    fill(spare, CHUNK, 1);
                    copy(spare, operand, length);
                    operand = spare;
                }
            }
            const Floats a = all(step->a), b = all(step->b);
            switch (step->kind) {
            case ADD: WITH_OPERAND(+);
            case SUB: WITH_OPERAND(-);
            case MUL: WITH_OPERAND(*);
            case DIV: WITH_OPERAND(/);
            case SHIFT: EACH(x + a);
            case SCALE: EACH(x * a);
            case CLAMP: EACH(at_most(at_least(x, a), b));
            case LEAKY_RELU: EACH(choose(x > 0, x, x * a));
            case HARD_SWISH: EACH(x * at_most(at_least(x + 3, all(0)), all(6)) * (1.f / 6));
            case SIGMOID: EACH(sigmoid_times(x, all(1)));
            case SWISH: EACH(sigmoid_times(x * a, x));
            case GELU: EACH(gelu(x));
            case GELU_BY_TANH: EACH(gelu_by_tanh(x));
            case FROM_INTEGERS: EACH(__builtin_convertvector((Ints)x, Floats));
            case REQUANTISE: {
                const Floats before = all(*operands[0]), after = all(*operands[2]), rounder = all(0x1.8p23f);
                const Floats zero = all(load_bytes((const uint8_t *)operands[1], 1, step->a < 0)[0]);
                const Floats centre = all(load_bytes((const uint8_t *)operands[3], 1, step->a < 0)[0]);
                operands += 4;
                EACH((at_most(at_least(x / before + rounder - rounder + zero, a), a + 255) - centre) * after);
            }
            case BATCH_NORM: {
                const Floats mean = all(operands[0][row]), bias = all(operands[3][row]);
                const Floats scale = all(operands[2][row] / sqrtf(operands[1][row] + step->a));
                operands += 4;
                EACH(fused(x - mean, scale, bias));
            }
            }
        }
        float *to = length == CHUNK ? result + start : spare;
        UNROLLED(j, 8) store(to + j * LANES, v[j]);
        if (length < CHUNK) copy(result + start, spare, length);
    }
}
