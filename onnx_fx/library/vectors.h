// All that depends on the processor. Generated code and the kernels of this folder both use it.
//
// It spells out its few instructions, since <immintrin.h> and <arm_neon.h> take longer to parse than
// most programs take to compile. A processor without AVX2 or NEON gets plain C, and so does a test
// that defines PORTABLE as a number of lanes.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined PORTABLE
#define LANES PORTABLE
#elif defined __AVX512VL__ && defined __AVX512BW__ && defined __AVX512DQ__
#define X86 1
#define LANES 16
#elif defined __AVX2__ && defined __FMA__
#define X86 1
#define LANES 8
#elif defined __aarch64__ && defined __ARM_NEON
#define NEON 1
#define LANES 4
#else
#define LANES 4
#endif

#if LANES == 16 || defined NEON
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

typedef float f32;
typedef double f64;
typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef int i32;
typedef long long i64;

#define INLINE static inline __attribute__((always_inline, unused))
#ifdef __clang__
// Given a number, Clang unrolls before inlining has made the count known, and sums stay in memory.
#pragma clang diagnostic ignored "-Wpass-failed"
#define UNROLLED(i, count) _Pragma("clang loop unroll(full)") for (int i = 0; i < (count); i++)
#else
#define UNROLLED(i, count) _Pragma("GCC unroll 20") for (int i = 0; i < (count); i++)
#endif
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

#if defined X86 || defined NEON
#define fma_f32 __builtin_fmaf
#define fma_f64 __builtin_fma
#else
#define fma_f32(a, b, c) ((a) * (b) + (c))
#define fma_f64(a, b, c) ((a) * (b) + (c))
#endif

// ---- Vectors of 4, 8 and 16 lanes, at any alignment. A program expands the macros that it needs.

#define VECTOR(type, n) typedef type type##x##n __attribute__((vector_size(n * sizeof(type)), aligned(1)));

#ifdef __clang__
#define SHUFFLE(mask, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(mask, a, b, ...) __builtin_shuffle(a, b, (mask){__VA_ARGS__})
#endif

#define COUNT(x) (int)(sizeof x / sizeof x[0])
#define ORDERED(v, mask) \
    INLINE v select_##v(mask m, v a, v b) { return (v)(((mask)a & m) | ((mask)b & ~m)); }

#define INTEGERS(v) ORDERED(v, v) \
    INLINE v max_##v(v a, v b) { return select_##v((v)(a > b), a, b); } \
    INLINE v min_##v(v a, v b) { return select_##v((v)(a < b), a, b); } \
    INLINE v abs_##v(v a) { return select_##v((v)(a < 0), -a, a); } \
    INLINE int any_##v(v a) { i64 any = 0; UNROLLED(i, COUNT(a)) any |= a[i]; return any != 0; }

// `larger` and `smaller` give their second operand if either is NaN.
#define COMPARING(v, mask) \
    INLINE v larger_##v(v a, v b) { return select_##v((mask)(a > b), a, b); } \
    INLINE v smaller_##v(v a, v b) { return select_##v((mask)(a < b), a, b); }
// `max` and `min` give NaN if either operand is. A lane of all ones is NaN.
#define KEEPING_NAN(v, mask) \
    INLINE v max_##v(v a, v b) { return (v)((mask)larger_##v(a, b) | (mask)(a != a)); } \
    INLINE v min_##v(v a, v b) { return (v)((mask)smaller_##v(a, b) | (mask)(a != a)); }

// Keeps the steps of a tile in order, or Clang would load all factors first and spill the sums.
#if defined NEON && defined __clang__
#define IN_TURN(x) ({ __auto_type y = x; __asm__ volatile("" : "+w"(y)); y; })
#else
#define IN_TURN(x) (x)
#endif

#ifdef X86
#if LANES == 16
#define ROUND "vrndscale"
#else
#define ROUND "vround"
#endif
// Without these the compiler could neither fuse only products, nor use x86's own extremes.
#define BINARY(name, instruction, v) \
    INLINE v name(v a, v b) { __asm__(instruction " %2, %1, %0" : "=v"(a) : "v"(a), "v"(b)); return a; }
#define NATIVE(v, mask, suffix, root) \
    BINARY(larger_##v, "vmax" suffix, v) BINARY(smaller_##v, "vmin" suffix, v) KEEPING_NAN(v, mask) \
    INLINE v sqrt_##v(v a) { __asm__("vsqrt" suffix " %1, %0" : "=v"(a) : "v"(a)); return a; } \
    INLINE v rint_##v(v a) { __asm__(ROUND suffix " $8, %1, %0" : "=v"(a) : "v"(a)); return a; } \
    INLINE v fma_##v(v a, v b, v c) { \
        __asm__("vfmadd231" suffix " %2, %1, %0" : "+v"(c) : "v"(a), "v"(b)); \
        return c; \
    }
#define IN_REGISTER(x) __asm__("" : "+v"(x))
#elif defined NEON
// Its vectors of doubles have too few lanes to be used.
#define BINARY(name, instruction, v) \
    INLINE v name(v a, v b) { __asm__(instruction " %0.4s, %1.4s, %2.4s" : "=w"(a) : "w"(a), "w"(b)); return a; }
#ifdef KERNEL  // where the compiler fuses by itself, and can then take a factor from one lane
#define FUSE(a, b, c) c = IN_TURN(a * b + c)
#else
#define FUSE(a, b, c) __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b))
#endif
#define NATIVE(v, mask, suffix, root) _Static_assert(sizeof(v) == 16, "four floats"); COMPARING(v, mask) \
    BINARY(max_##v, "fmax", v) BINARY(min_##v, "fmin", v) \
    INLINE v sqrt_##v(v a) { __asm__("fsqrt %0.4s, %1.4s" : "=w"(a) : "w"(a)); return a; } \
    INLINE v rint_##v(v a) { __asm__("frintn %0.4s, %1.4s" : "=w"(a) : "w"(a)); return a; } \
    INLINE v fma_##v(v a, v b, v c) { FUSE(a, b, c); return c; }
#define IN_REGISTER(x) __asm__("" : "+w"(x))
#else
#define NATIVE(v, mask, suffix, root) COMPARING(v, mask) KEEPING_NAN(v, mask) \
    INLINE v sqrt_##v(v a) { UNROLLED(i, COUNT(a)) a[i] = root(a[i]); return a; } \
    INLINE v rint_##v(v a) { UNROLLED(i, COUNT(a)) a[i] = sizeof a[0] == 4 ? rintf(a[i]) : rint(a[i]); return a; } \
    INLINE v fma_##v(v a, v b, v c) { return a * b + c; }
#define IN_REGISTER(x)
#endif

#define FLOATS(v, mask, suffix, root) ORDERED(v, mask) NATIVE(v, mask, suffix, root) \
    INLINE v abs_##v(v a) { return (v)((mask)a & ~(mask)(-(v){0})); } \
    INLINE v copysign_##v(v a, v b) { return (v)((mask)abs_##v(a) | ((mask)b & (mask)(-(v){0}))); }

#define NARROW(n) VECTOR(i8, n) VECTOR(u8, n) VECTOR(i16, n) VECTOR(i32, n) VECTOR(f32, n) \
    INTEGERS(i32x##n) FLOATS(f32x##n, i32x##n, "ps", sqrtf)
#define WIDE(n) VECTOR(i64, n) VECTOR(f64, n) INTEGERS(i64x##n) FLOATS(f64x##n, i64x##n, "pd", sqrt)

// ---- The widest vectors, for hand-written kernels. There `a * b + c` may round once.

#ifdef KERNEL
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(1)));
typedef int16_t Shorts __attribute__((vector_size(4 * LANES), aligned(1)));
typedef int8_t Bytes __attribute__((vector_size(4 * LANES), aligned(1)));
typedef float Quad __attribute__((vector_size(16), aligned(4)));
INTEGERS(Ints)
FLOATS(Floats, Ints, "ps", sqrtf)

#define FOUR(f, i) f(i), f(i + 1), f(i + 2), f(i + 3)
#if LANES == 16
#define FOR_LANES(f) FOUR(f, 0), FOUR(f, 4), FOUR(f, 8), FOUR(f, 12)
#elif LANES == 8
#define FOR_LANES(f) FOUR(f, 0), FOUR(f, 4)
#else
#define FOR_LANES(f) FOUR(f, 0)
#endif

// Lane `i` of the result is lane `f(i)` of `a` followed by `b`.
#define SHUFFLED(a, b, f) SHUFFLE(Ints, a, b, FOR_LANES(f))
#define SAME(i) (i)
#define EVEN(i) 2 * (i)
#define ODD(i) 2 * (i) + 1
#define LOW_PAIRS(i) (i) / 2 + (i) % 2 * LANES
#define HIGH_PAIRS(i) LANES / 2 + LOW_PAIRS(i)
// These stay inside each four lanes, which is cheaper.
#define QUAD_EVEN(i) (i) / 4 * 4 + (i) % 2 * 2 + (i) % 4 / 2 * LANES
#define QUAD_ODD(i) QUAD_EVEN(i) + 1
#define QUAD_LOW_PAIRS(i) (i) / 4 * 4 + (i) % 4 / 2 + (i) % 2 * LANES
#define QUAD_HIGH_PAIRS(i) QUAD_LOW_PAIRS(i) + 2
#define QUAD_LOW_HALVES(i) (i) / 4 * 4 + (i) % 2 + (i) % 4 / 2 * LANES
#define QUAD_HIGH_HALVES(i) QUAD_LOW_HALVES(i) + 2
// After QUAD_EVEN or QUAD_ODD, this gives the order of EVEN or ODD.
#define SORTED(i) (i) % (LANES / 2) / 2 * 4 + (i) / (LANES / 2) * 2 + (i) % 2
#define LANE_NUMBERS (Ints){FOR_LANES(SAME)}

INLINE Floats load(const float *from) { return *(const Floats *)from; }
INLINE void store(float *to, Floats x) { *(Floats *)to = x; }
INLINE Floats all(float x) { return x - (Floats){0}; }
INLINE Ints all_ints(int32_t x) { return x + (Ints){0}; }
INLINE Floats as_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats in_order(Floats x) { return SHUFFLED(x, x, SORTED); }

// Both keep a NaN in `x`.
INLINE Floats at_least(Floats x, Floats low) { return larger_Floats(low, x); }
INLINE Floats at_most(Floats x, Floats high) { return smaller_Floats(high, x); }

#define APART_1(i) (i) ^ 1
#define APART_2(i) (i) ^ 2
#define APART_4(i) (i) ^ 4 % LANES
#define APART_8(i) (i) ^ 8 % LANES
// Leaves in each of the first four lanes what `join` makes of the lanes at its place in all quads.
#define ACROSS_QUADS(x, join) \
    if (LANES > 8) x = join(x, SHUFFLED(x, x, APART_8)); \
    if (LANES > 4) x = join(x, SHUFFLED(x, x, APART_4))
#define ACROSS_LANES(name, join) \
    INLINE float name(Floats x) { \
        ACROSS_QUADS(x, join); \
        x = join(x, SHUFFLED(x, x, APART_2)); \
        return join(x, SHUFFLED(x, x, APART_1))[0]; \
    }
INLINE Floats added(Floats a, Floats b) { return a + b; }
ACROSS_LANES(sum_of, added)
ACROSS_LANES(max_of, at_least)

// The sums of four vectors, in fewer steps than one by one.
#define ACROSS_FOUR(name, join) \
    INLINE void name(const Floats *x, float *sums) { \
        const Floats low = join(SHUFFLED(x[0], x[1], QUAD_EVEN), SHUFFLED(x[0], x[1], QUAD_ODD)); \
        const Floats high = join(SHUFFLED(x[2], x[3], QUAD_EVEN), SHUFFLED(x[2], x[3], QUAD_ODD)); \
        Floats joined = join(SHUFFLED(low, high, QUAD_EVEN), SHUFFLED(low, high, QUAD_ODD)); \
        ACROSS_QUADS(joined, join); \
        *(Quad *)sums = (Quad){joined[0], joined[1], joined[2], joined[3]}; \
    }
ACROSS_FOUR(sums_of_four, added)

// Runs of four floats that lie `stride` apart.
INLINE Floats load_quads(const float *from, int64_t stride) {
    Floats x;
#ifdef X86
    __asm__("vmovups %1, %x0" : "=v"(x) : "m"(*(const Quad *)from));
#if LANES == 16
#define INSERT(n) __asm__("vinsertf32x4 $" #n ", %1, %0, %0" : "+v"(x) : "m"(*(const Quad *)(from + n * stride)))
    INSERT(1); INSERT(2); INSERT(3);
#else
    __asm__("vinsertf128 $1, %1, %0, %0" : "+x"(x) : "m"(*(const Quad *)(from + stride)));
#endif
#else
    UNROLLED(i, LANES / 4) memcpy((float *)&x + 4 * i, from + i * stride, 16);
#endif
    return x;
}

// The four columns of a matrix of LANES rows, which lie `pitch` apart.
INLINE void load_columns(Floats *columns, const float *from, int64_t pitch) {
    Floats r[4];
    UNROLLED(j, 4) r[j] = load_quads(from + j * pitch, 4 * pitch);
    const Floats a = SHUFFLED(r[0], r[1], QUAD_LOW_PAIRS), b = SHUFFLED(r[0], r[1], QUAD_HIGH_PAIRS);
    const Floats c = SHUFFLED(r[2], r[3], QUAD_LOW_PAIRS), d = SHUFFLED(r[2], r[3], QUAD_HIGH_PAIRS);
    columns[0] = SHUFFLED(a, c, QUAD_LOW_HALVES), columns[1] = SHUFFLED(a, c, QUAD_HIGH_HALVES);
    columns[2] = SHUFFLED(b, d, QUAD_LOW_HALVES), columns[3] = SHUFFLED(b, d, QUAD_HIGH_HALVES);
}

// Some lanes of a vector: those that fall inside an axis. Memory at the other lanes is not read.
#if defined X86 && LANES == 16
typedef uint16_t Lanes;
INLINE Lanes lanes_inside(int32_t start, int32_t size) {
    Lanes lanes;
    __asm__("vpcmpltud %2, %1, %0" : "=Yk"(lanes) : "v"(LANE_NUMBERS + start), "v"(all_ints(size)));
    return lanes;
}
INLINE Floats load_lanes(const float *from, Lanes lanes) {
    Floats x;
    __asm__("vmovups %1, %0%{%2%}%{z%}" : "=v"(x) : "m"(*(const Floats *)from), "Yk"(lanes));
    return x;
}
INLINE Floats in_lanes(Lanes lanes, Floats x, Floats others) {
    __asm__("vmovaps %1, %0%{%2%}" : "+v"(others) : "v"(x), "Yk"(lanes));
    return others;
}
#elif defined NEON
typedef uint32_t Lanes;  // a bit for each
INLINE Lanes lanes_inside(int32_t start, int32_t size) {
    return 15 << MIN(MAX(-start, 0), 4) & 15 >> MIN(MAX(start + 4 - size, 0), 4);
}
INLINE Floats in_lanes(Lanes lanes, Floats x, Floats others) {
    return select_Floats((all_ints(lanes) & (Ints){1, 2, 4, 8}) != 0, x, others);
}
// A call would cost the registers that hold sums, and four branches in C the compiler's time.
#define LOAD_LANE(i) "tbz %w2, #" #i ", 1f\n\tld1 {%0.s}[" #i "], [%1]\n1:\tadd %1, %1, #4\n\t"
INLINE Floats load_lanes(const float *from, Lanes lanes) {
    if (__builtin_expect(lanes == 15, 1)) return load(from);
    Floats x = {0};
    const float *next = from;
    __asm__(LOAD_LANE(0) LOAD_LANE(1) LOAD_LANE(2) LOAD_LANE(3)
            : "+w"(x), "+&r"(next) : "r"(lanes), "m"(*(const Floats *)from));
    return x;
}
#else
typedef Ints Lanes;
INLINE Lanes lanes_inside(int32_t start, int32_t size) { return (LANE_NUMBERS >= -start) & (LANE_NUMBERS < size - start); }
INLINE Floats in_lanes(Lanes lanes, Floats x, Floats others) { return select_Floats(lanes, x, others); }
#ifdef X86
INLINE Floats load_lanes(const float *from, Lanes lanes) {
    Floats x;
    __asm__("vmaskmovps %1, %2, %0" : "=x"(x) : "m"(*(const Floats *)from), "x"(lanes));
    return x;
}
#else
static __attribute__((noinline, unused)) Floats load_lane_by_lane(const float *from, Lanes lanes) {
    Floats x = {0};
    for (int i = 0; i < LANES; i++) if (lanes[i]) x[i] = from[i];
    return x;
}
INLINE Floats load_lanes(const float *from, Lanes lanes) {
    return __builtin_expect(lanes[0] & lanes[LANES - 1], -1) ? load(from) : load_lane_by_lane(from, lanes);
}
#endif
#endif
INLINE Lanes first_lanes(int64_t count) { return lanes_inside(0, MIN(count, LANES)); }

// It touches only `count` elements, if that is less than a vector.
INLINE Floats load_some(const float *from, int64_t count) {
    return __builtin_expect(count >= LANES, 1) ? load(from) : load_lanes(from, first_lanes(count));
}

// Writes up to the end of a vector.
INLINE void fill(float *to, int64_t count, float value) {
    for (int64_t i = 0; i < count; i += LANES) store(to + i, all(value));
}

INLINE void copy(float *to, const float *from, int64_t count) {
    if (count < LANES) return (void)memcpy(to, from, 4 * count);
    for (int64_t i = 0; i < count - LANES; i += LANES) store(to + i, load(from + i));
    store(to + count - LANES, load(from + count - LANES));
}

#include "dots.h"
#endif
