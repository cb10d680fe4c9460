// Vectors as wide as the CPU's, for the kernels of operators.
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX2__)
#include <immintrin.h>
#endif
#if defined(WIDTH)  // a test asks for the portable code at this many bytes
#elif defined(__AVX512BW__)
#define WIDTH 64
#define INTRINSIC(name) _mm512_##name
typedef __m512i native;
#elif defined(__AVX2__)
#define WIDTH 32
#define INTRINSIC(name) _mm256_##name
typedef __m256i native;
#else
#define WIDTH 16
#endif

#define LANES (WIDTH / 4)
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef float floats __attribute__((vector_size(WIDTH), aligned(4)));
typedef int32_t ints __attribute__((vector_size(WIDTH), aligned(1)));
typedef int16_t shorts __attribute__((vector_size(WIDTH), aligned(1)));

INLINE floats to_floats(ints x) { return __builtin_convertvector(x, floats); }

INLINE floats all_floats(float x) { return x - (floats){0}; }

INLINE ints lane_numbers(void) {
  static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return *(const ints *)numbers;
}

INLINE floats choose(ints condition, floats a, floats b) {
  return (floats)((condition & (ints)a) | (~condition & (ints)b));
}

INLINE floats permuted(floats x, ints positions) {
#if defined(__clang__)
  floats y;
  for (int i = 0; i < LANES; i++) y[i] = x[positions[i]];
  return y;
#else
  return __builtin_shuffle(x, positions);
#endif
}

INLINE floats multiply_add(floats a, floats b, floats c) {
#if defined(INTRINSIC) && defined(__FMA__)
  return INTRINSIC(fmadd_ps)(a, b, c);
#else
  return a * b + c;
#endif
}

INLINE float sum_of(floats x) {
  UNROLLED for (int step = LANES / 2; step; step /= 2) x += permuted(x, lane_numbers() ^ step);
  return x[0];
}

// The sums of four vectors, in fewer steps than one by one.
INLINE void sums_of_four(const floats *x, float *sums) {
  ints lane = lane_numbers(), is_odd = (lane & 1) != 0, is_upper = (lane & 2) != 0;
  floats low = choose(is_odd, x[1], x[0]) + permuted(choose(is_odd, x[0], x[1]), lane ^ 1);
  floats high = choose(is_odd, x[3], x[2]) + permuted(choose(is_odd, x[2], x[3]), lane ^ 1);
  floats all = choose(is_upper, high, low) + permuted(choose(is_upper, low, high), lane ^ 2);
  UNROLLED for (int step = 4; step < LANES; step *= 2) all += permuted(all, lane ^ step);
  memcpy(sums, &all, 16);
}

INLINE float largest_of(floats x) {
  UNROLLED for (int step = LANES / 2; step; step /= 2) {
    floats other = permuted(x, lane_numbers() ^ step);
    x = choose(other > x, other, x);
  }
  return x[0];
}

// The first `count` words at `source`, then zeros. No other memory is touched.
INLINE ints load_first(const void *source, int count) {
#if defined(INTRINSIC) && WIDTH == 64
  return (ints)_mm512_maskz_loadu_epi32((1u << count) - 1, source);
#elif defined(INTRINSIC)
  return (ints)_mm256_maskload_epi32(source, (native)(lane_numbers() < count));
#else
  ints x = {0};
  memcpy(&x, source, 4 * count);
  return x;
#endif
}

// e to the x for x <= 0, to within two units in the last place. NaN stays.
INLINE floats exponential(floats x) {
  floats shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;
  floats r = multiply_add(n, all_floats(2.12194440e-4f), multiply_add(n, all_floats(-0.693359375f), x));
  floats series = all_floats(1.0f / 5040);
  static const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  UNROLLED for (int i = 0; i < 7; i++) series = multiply_add(series, r, all_floats(terms[i]));
  return choose(x < -87.0f, (floats){0}, series * (floats)(((ints)shifted + 127) << 23));
}
