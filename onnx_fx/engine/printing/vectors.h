/* Vectors of 4, 8 and 16 lanes, at any alignment. A kernel expands the macros that it needs. */
#define VECTOR(type, n) typedef type type##x##n __attribute__((vector_size(n * sizeof(type)), aligned(1)));

#ifdef __clang__
#define SHUFFLE(mask, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(mask, a, b, ...) __builtin_shuffle(a, b, (mask){__VA_ARGS__})
#endif

#define ORDERED(v, mask) \
  INLINE v select_##v(mask m, v a, v b) { return (v)(((mask)a & m) | ((mask)b & ~m)); }

#define INTEGERS(v) ORDERED(v, v) \
  INLINE v max_##v(v a, v b) { return select_##v((v)(a > b), a, b); } \
  INLINE v min_##v(v a, v b) { return select_##v((v)(a < b), a, b); } \
  INLINE v abs_##v(v a) { return select_##v((v)(a < 0), -a, a); } \
  INLINE int any_##v(v a) { i64 any = 0; UNROLLED for (int i = 0; i < LANES(a); i++) any |= a[i]; return any != 0; }

#define LANES(x) (int)(sizeof x / sizeof x[0])
#define UNROLLED _Pragma("GCC unroll 16")
#define EACH_LANE(x, value) \
  __typeof__(x) r; UNROLLED for (int i = 0; i < LANES(x); i++) r[i] = value; return r;

#if defined __FMA__ && defined __AVX2__
/* Without these the compiler could neither fuse only products, nor use x86's own extremes. */
#define BINARY(name, instruction, v) \
  INLINE v name##_##v(v a, v b) { __asm__(instruction " %2, %1, %0" : "=v"(a) : "v"(a), "v"(b)); return a; }
#define NATIVE(v, mask, suffix, root) \
  BINARY(larger, "vmax" suffix, v) BINARY(smaller, "vmin" suffix, v) \
  INLINE v sqrt_##v(v a) { __asm__("vsqrt" suffix " %1, %0" : "=v"(a) : "v"(a)); return a; } \
  INLINE v fma_##v(v a, v b, v c) { \
    __asm__("vfmadd231" suffix " %2, %1, %0" : "+v"(c) : "v"(a), "v"(b)); \
    return c; \
  }
#else
#define NATIVE(v, mask, suffix, root) \
  INLINE v larger_##v(v a, v b) { return select_##v((mask)(a > b), a, b); } \
  INLINE v smaller_##v(v a, v b) { return select_##v((mask)(a < b), a, b); } \
  INLINE v sqrt_##v(v a) { EACH_LANE(a, root(a[i])) } \
  INLINE v fma_##v(v a, v b, v c) { return a * b + c; }
#endif

/* A lane of all ones is NaN. */
#define FLOATS(v, mask, suffix, root) ORDERED(v, mask) NATIVE(v, mask, suffix, root) \
  INLINE v max_##v(v a, v b) { return (v)((mask)larger_##v(a, b) | (mask)(a != a)); } \
  INLINE v min_##v(v a, v b) { return (v)((mask)smaller_##v(a, b) | (mask)(a != a)); } \
  INLINE v abs_##v(v a) { return (v)((mask)a & ~(mask)(-(v){0})); } \
  INLINE v copysign_##v(v a, v b) { return (v)((mask)abs_##v(a) | ((mask)b & (mask)(-(v){0}))); }

#define NARROW(n) VECTOR(i8, n) VECTOR(u8, n) VECTOR(i16, n) VECTOR(i32, n) VECTOR(f32, n) \
  INTEGERS(i32x##n) FLOATS(f32x##n, i32x##n, "ps", sqrtf)
#define WIDE(n) VECTOR(i64, n) VECTOR(f64, n) INTEGERS(i64x##n) FLOATS(f64x##n, i64x##n, "pd", sqrt)
