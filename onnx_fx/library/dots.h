// Products of small integers. Each lane of the sums gains the products of its own elements.
// It is the part of `vectors.h` for hand-written kernels on levels.
#pragma once

// `dot_shorts` takes two 16-bit integers a lane, and `dot_bytes` four unsigned and four signed bytes.
#ifdef X86
BINARY(multiply_shorts, "vpmaddwd", Ints)
#define ACCUMULATING(name, instruction, register) \
    INLINE Ints name(Ints sums, Ints a, Ints b) { \
        __asm__(instruction " %2, %1, %0" : "+" register(sums) : register(a), register(b)); \
        return sums; \
    }
#if LANES == 16 && defined __AVX512VNNI__
ACCUMULATING(dot_shorts, "vpdpwssd", "v")
ACCUMULATING(dot_bytes, "vpdpbusd", "v")
#elif LANES == 8 && defined __AVXVNNI__
ACCUMULATING(dot_shorts, "%{vex%} vpdpwssd", "x")
ACCUMULATING(dot_bytes, "%{vex%} vpdpbusd", "x")
#else
// Bytes are first multiplied in pairs, whose sum must fit 16 bits.
#define BYTES_SATURATE 1
BINARY(multiply_bytes, "vpmaddubsw", Ints)
INLINE Ints widened(Ints pairs, int16_t factor) { return multiply_shorts(pairs, (Ints)((Shorts){0} + factor)); }
INLINE Ints dot_bytes(Ints sums, Ints u, Ints s) { return sums + widened(multiply_bytes(u, s), 1); }
// Left to itself, GCC holds several products at once, and has too few registers for a tile's sums.
INLINE Ints dot_shorts(Ints sums, Ints a, Ints b) {
    Ints product;
    __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sums), "=&v"(product) : "v"(a), "v"(b));
    return sums;
}
#endif
#elif defined NEON
// The products of the lower and the upper halves are twice as wide, and are then added in pairs.
#define WIDENING(low, high, a, b, wide, half, whole) \
    __asm__("smull %0." wide ", %2." half ", %3." half "\n\tsmull2 %1." wide ", %2." whole ", %3." whole \
            : "=&w"(low), "=w"(high) : "w"(a), "w"(b))
BINARY(added_pairs, "addp", Ints)
INLINE Ints dot_shorts(Ints sums, Ints a, Ints b) {
    Ints low, high;
    WIDENING(low, high, a, b, "4s", "4h", "8h");
    return sums + added_pairs(low, high);
}
INLINE Ints dot_signed_bytes(Ints sums, Ints a, Ints s) {
#ifdef __ARM_FEATURE_DOTPROD
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(s));
    return sums;
#else
    Ints low, high;
    WIDENING(low, high, a, s, "8h", "8b", "16b");
    __asm__("saddlp %0.4s, %0.8h\n\tsaddlp %1.4s, %1.8h" : "+w"(low), "+w"(high));
    return sums + added_pairs(low, high);
#endif
}
INLINE Ints dot_bytes(Ints sums, Ints u, Ints s) {
    const Ints flip = all_ints(0x80808080);
    return dot_signed_bytes(sums, u ^ flip, s) - dot_signed_bytes((Ints){0}, flip, s);
}
#else
INLINE Ints dot_shorts(Ints sums, Ints a, Ints b) { return sums + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16); }
INLINE Ints dot_bytes(Ints sums, Ints u, Ints s) {
    UNROLLED(i, 4) sums += (u >> 8 * i & 255) * (s << (24 - 8 * i) >> 24);
    return sums;
}
#endif

// What a lane holds in the operands of `dot_words`. `toolchain.Dot` has the same numbers.
#define SHORTS 1        // two signed 16-bit integers
#define MIXED_BYTES 2   // four bytes, which are unsigned on the left and signed on the right
#define SIGNED_BYTES 3  // four signed bytes

#if defined NEON && defined __ARM_FEATURE_DOTPROD
#define FASTEST_DOT SIGNED_BYTES
#elif defined X86 && !defined BYTES_SATURATE
#define FASTEST_DOT MIXED_BYTES
#else
#define FASTEST_DOT SHORTS
#endif

#ifndef NEON
INLINE Ints dot_signed_bytes(Ints sums, Ints a, Ints b) {
#define LOW_BYTES(x) (Ints)((Shorts)(x) << 8 >> 8)
#define HIGH_BYTES(x) (Ints)((Shorts)(x) >> 8)
    return dot_shorts(dot_shorts(sums, LOW_BYTES(a), LOW_BYTES(b)), HIGH_BYTES(a), HIGH_BYTES(b));
}
#endif

// Each form is exact on every processor.
INLINE Ints dot_words(int form, Ints sums, Ints left, Ints right) {
    if (form == SHORTS) return dot_shorts(sums, left, right);
    if (form == SIGNED_BYTES) return IN_TURN(dot_signed_bytes(sums, left, right));
#ifdef BYTES_SATURATE
    sums = dot_bytes(sums, left & 0x00ff00ff, right), left &= ~0x00ff00ff;
#endif
    return dot_bytes(sums, left, right);
}

// The same for four pairs of operands.
INLINE Ints dot_four_words(int form, Ints sums, const Ints *left, const Ints *right) {
#ifdef BYTES_SATURATE
    // 16 bits hold several products with half a byte, so they are widened only once.
    if (form == MIXED_BYTES) {
        UNROLLED(half, 2) {
            Shorts pairs = {0};
            UNROLLED(i, 4) pairs += (Shorts)multiply_bytes(left[i] >> 4 * half & 0x0f0f0f0f, right[i]);
            sums += widened((Ints)pairs, 1 << 4 * half);
        }
        return sums;
    }
#endif
    UNROLLED(i, 4) sums = dot_words(form, sums, left[i], right[i]);
    return sums;
}

// `dot_flipped_bytes` is as fast as can be for unsigned bytes that are given as `u ^ BYTES_FLIP`, which
// takes BYTES_OFFSET off each, and for bytes below 128 as they are.
#ifdef NEON
#define BYTES_FLIP 0x80808080
#define dot_flipped_bytes dot_signed_bytes
#else
#define BYTES_FLIP 0
#define dot_flipped_bytes dot_bytes
#endif
enum { BYTES_OFFSET = BYTES_FLIP & 128 };

// Adds to two sums the products of one word of flipped bytes with two vectors of signed ones.
INLINE void dot_bytes_twice(Ints *sums, const int32_t *u, const Ints *s) {
#if defined BYTES_SATURATE && LANES == 8
    // A tile needs all 16 registers, which GCC does not manage by itself.
    Ints a, product;
    __asm__("vpbroadcastd %4, %2; vpmaddubsw %5, %2, %3; vpmaddubsw %6, %2, %2;"
            "vpmaddwd %7, %3, %3; vpmaddwd %7, %2, %2; vpaddd %3, %0, %0; vpaddd %2, %1, %1"
            : "+x"(sums[0]), "+x"(sums[1]), "=&x"(a), "=&x"(product)
            : "m"(*u), "m"(s[0]), "x"(s[1]), "x"(all_ints(0x10001)));
#else
    UNROLLED(j, 2) sums[j] = dot_flipped_bytes(sums[j], all_ints(*u), s[j]);
#endif
}
