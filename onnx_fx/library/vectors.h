// Vectors of floats, as wide as the CPU's.
#include <immintrin.h>
#include <math.h>
#include <omp.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED(i, count) _Pragma("GCC unroll 20") for (int i = 0; i < (count); i++)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

#if LANES == 16
#define INTRINSIC(name) _mm512_##name
#define FOR_LANES(f) EIGHT(f, 0), EIGHT(f, 8)
typedef __m512i Words;
#else
#define INTRINSIC(name) _mm256_##name
#define FOR_LANES(f) EIGHT(f, 0)
typedef __m256i Words;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef float Unaligned __attribute__((vector_size(4 * LANES), aligned(4)));

INLINE int64_t parts(int64_t count, int64_t size) { return (count + size - 1) / size; }
INLINE Floats load(const float *from) { return *(const Unaligned *)from; }
INLINE void store(float *to, Floats x) { *(Unaligned *)to = x; }
INLINE Floats all(float x) { return INTRINSIC(set1_ps)(x); }
INLINE Floats as_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats fused(Floats a, Floats b, Floats c) { return INTRINSIC(fmadd_ps)(a, b, c); }

// For a tile that needs nearly all registers. Left to itself, GCC moves the sums from one to another,
// and then has to load an operand for each product.
INLINE Floats fused_in_place(Floats a, Floats b, Floats c) {
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
}

// Both keep a NaN in `x`.
INLINE Floats at_least(Floats x, Floats low) { return INTRINSIC(max_ps)(low, x); }
INLINE Floats at_most(Floats x, Floats high) { return INTRINSIC(min_ps)(high, x); }

INLINE Floats choose(Ints condition, Floats a, Floats b) {
    return (Floats)((condition & (Ints)a) | (~condition & (Ints)b));
}

#define SAME(i) (i)
#define EVEN(i) 2 * (i)
#define LOW_PAIRS(i) (i) / 2 + (i) % 2 * LANES
#define HIGH_PAIRS(i) LANES / 2 + LOW_PAIRS(i)
#define EIGHT(f, i) f(i), f(i + 1), f(i + 2), f(i + 3), f(i + 4), f(i + 5), f(i + 6), f(i + 7)

#define LANE_NUMBERS (Ints){FOR_LANES(SAME)}

// Lane `i` of the result is lane `f(i)` of `a` followed by `b`.
#ifdef __clang__
#define SHUFFLED(a, b, f) __builtin_shufflevector(a, b, FOR_LANES(f))
#else
#define SHUFFLED(a, b, f) __builtin_shuffle(a, b, (Ints){FOR_LANES(f)})
#endif

// Sort the lanes after `shuffle_ps` has taken the even or odd ones of each 16 bytes by themselves.
#if LANES == 16
#define IN_ORDER(x) (Floats) _mm512_permutexvar_pd(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), (__m512d)(x))
#else
#define IN_ORDER(x) (Floats) _mm256_permute4x64_pd((__m256d)(x), 0xd8)
#endif

// Each lane of `a` and `b` holds two 16-bit integers, and each of `c` one of 32 bits.
INLINE Floats fused_pairs(Floats a, Floats b, Floats c) {
#if LANES == 16 && defined(__AVX512VNNI__)
    return (Floats)_mm512_dpwssd_epi32((Words)c, (Words)a, (Words)b);
#elif LANES == 16
    return (Floats)((Ints)c + (Ints)_mm512_madd_epi16((Words)a, (Words)b));
#else
    // Left to itself, GCC holds several products at once, and has too few registers for the sums.
    Floats product;
    __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(c), "=&x"(product) : "x"(a), "x"(b));
    return c;
#endif
}

INLINE __m256 half(Floats x, int which) { return ((__m256 *)&x)[which % (LANES / 8)]; }

INLINE float sum_of(Floats x) {
    __m256 eight = LANES == 16 ? _mm256_add_ps(half(x, 0), half(x, 1)) : half(x, 0);
    __m128 four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
    four = _mm_add_ps(four, _mm_movehl_ps(four, four));
    return four[0] + four[1];
}

INLINE float max_of(Floats x) {
    __m256 eight = _mm256_max_ps(half(x, 0), half(x, 1));
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
    four = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return MAX(four[0], four[1]);
}

// Writes up to the end of a vector.
INLINE void fill(float *to, int64_t count, float value) {
    for (int64_t i = 0; i < count; i += LANES) store(to + i, all(value));
}

// Some lanes of a vector: the first, or those that fall inside an axis. Memory at the other lanes is not read.
#if LANES == 16
typedef __mmask16 Lanes;
INLINE Lanes first_lanes(int64_t count) { return (1u << MIN(count, LANES)) - 1; }
INLINE Lanes lanes_inside(int32_t start, int32_t size) {
    return _mm512_cmplt_epu32_mask((Words)(LANE_NUMBERS + start), _mm512_set1_epi32(size));
}
INLINE Floats load_lanes(const float *from, Lanes lanes) { return _mm512_maskz_loadu_ps(lanes, from); }
INLINE Floats in_lanes(Lanes lanes, Floats x, Floats others) { return _mm512_mask_mov_ps(others, lanes, x); }
#else
typedef Ints Lanes;
INLINE Lanes first_lanes(int64_t count) { return LANE_NUMBERS < (int32_t)MIN(count, LANES); }
INLINE Lanes lanes_inside(int32_t start, int32_t size) { return (LANE_NUMBERS >= -start) & (LANE_NUMBERS < size - start); }
INLINE Floats load_lanes(const float *from, Lanes lanes) { return _mm256_maskload_ps(from, (Words)lanes); }
INLINE Floats in_lanes(Lanes lanes, Floats x, Floats others) { return _mm256_blendv_ps(others, x, (Floats)lanes); }
#endif

// These touch only `count` elements, if that is less than a vector.
INLINE Floats load_some(const float *from, int64_t count) {
    return __builtin_expect(count >= LANES, 1) ? load(from) : load_lanes(from, first_lanes(count));
}

INLINE void store_some(float *to, Floats x, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) return store(to, x);
#if LANES == 16
    _mm512_mask_storeu_ps(to, first_lanes(count), x);
#else  // where AMD's masked stores are slow
    __m128 four = _mm256_castps256_ps128(x);
    if (count & 4) _mm_storeu_ps(to, four), four = _mm256_extractf128_ps(x, 1), to += 4;
    if (count & 2) _mm_storel_pi((__m64 *)to, four), four = _mm_movehl_ps(four, four), to += 2;
    if (count & 1) *to = four[0];
#endif
}

INLINE void copy(float *to, const float *from, int64_t count) {
    if (count < LANES) return store_some(to, load_some(from, count), count);
    for (int64_t i = 0; i < count - LANES; i += LANES) store(to + i, load(from + i));
    store(to + count - LANES, load(from + count - LANES));
}

INLINE Ints load_bytes(const uint8_t *from, int64_t count, int is_signed) {
    uint8_t spare[LANES];
    if (__builtin_expect(count < LANES, 0)) from = memcpy(memset(spare, 0, LANES), from, count);
    const __m128i bytes = LANES == 16 ? _mm_loadu_si128((const __m128i *)from) : _mm_loadu_si64(from);
    return (Ints)(is_signed ? INTRINSIC(cvtepi8_epi32)(bytes) : INTRINSIC(cvtepu8_epi32)(bytes));
}

INLINE Floats paired(Ints low, Ints high) { return (Floats)((low & 0xffff) | high << 16); }

// A long chain of operations on one vector stalls the CPU, so functions take a group of four.
enum { GROUP = 4 * LANES };
#define EACH UNROLLED(j, 4)
#define EACH_OF(n) UNROLLED(j, n)  // of fewer, at the end of a row

// The polynomial is within 1e-7 of 2^x on [-0.5, 0.5]. Below 2^-126.5 the result is 0.
INLINE void to_powers_of_two(Floats *x, int n) {
    static const float series[] = {0.009671518f, 0.0555073376f, 0.24022242f, 0.6931469776f, 1};
    const Floats rounder = all(0x1.8p23f + 127);  // leaves the biased exponent in the low bits
    Floats biased[4], y[4];
    EACH_OF(n) x[j] = at_most(at_least(x[j], all(-127)), all(128));
    EACH_OF(n) biased[j] = x[j] + rounder;
    EACH_OF(n) x[j] -= biased[j] - rounder, y[j] = all(0.0013264742f);
    UNROLLED(i, 5) EACH_OF(n) y[j] = fused(y[j], x[j], all(series[i]));
    EACH_OF(n) x[j] = y[j] * (Floats)((Ints)biased[j] << 23);
}

#define LOG2_E 1.44269504f
