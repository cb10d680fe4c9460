/* What scalar code calls. The target defines INLINE, INFINITE, NOT_A_NUMBER and fma_f32/f64. */
typedef float f32;
typedef double f64;
typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef int i32;
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;

#define BITCAST(to, from) \
  INLINE to bits_as_##to(from x) { union { from in; to out; } both; both.in = x; return both.out; }
BITCAST(f32, i32) BITCAST(i32, f32) BITCAST(f64, i64) BITCAST(i64, f64)

/* max and min give NaN if either operand is. larger and smaller then give the second. */
#define EXTREMES(type) \
  INLINE type larger_##type(type a, type b) { return a > b ? a : b; } \
  INLINE type smaller_##type(type a, type b) { return a < b ? a : b; } \
  INLINE type max_##type(type a, type b) { return a != a ? a : larger_##type(a, b); } \
  INLINE type min_##type(type a, type b) { return a != a ? a : smaller_##type(a, b); }
EXTREMES(f32) EXTREMES(f64) EXTREMES(i64)

/* A check has stopped the kernel where a division by zero matters. None of these can trap. */
INLINE i64 fmod_i64(i64 a, i64 b) { return b == 0 || b == -1 ? 0 : a % b; }
INLINE i64 mod_i64(i64 a, i64 b) {
  i64 rest = fmod_i64(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
INLINE i64 floordiv_i64(i64 a, i64 b) {
  if (b == 0 || b == -1) return b ? (i64)(0 - (u64)a) : 0;
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

/* What a kernel returns. A failed check returns FIRST_REASON plus its number. */
enum { FINISHED, FULL, TOO_LARGE, INTERRUPTED, FIRST_REASON };
