// Whether this processor has the instructions that the compiler was allowed to use.
//
// Compile this file with the same flags as the kernels. It uses none of those instructions itself,
// and neither may its caller. The result is the name of an extension that is missing, or null.
const char *missing_instructions(void);

#if defined __x86_64__
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };
// The registers that the operating system must save, as bits of XCR0.
enum { YMM = 0x6, ZMM = 0xe6, EXTENDED = 1 << 19 };

// A compiler defines the macro of each extension that it may use as 1. The others stay words.
#define SPELLED(x) #x
#define EXTENSION(name, ...) {SPELLED_OUT(__##name##__), #name, __VA_ARGS__}
#define SPELLED_OUT(macro) SPELLED(macro)

static const struct {
    const char *macro, *name;
    unsigned leaf, subleaf, word, bit, state;
} EXTENSIONS[] = {
    EXTENSION(SSE3, 1, 0, ECX, 0, 0),
    EXTENSION(SSSE3, 1, 0, ECX, 9, 0),
    EXTENSION(SSE4_1, 1, 0, ECX, 19, 0),
    EXTENSION(SSE4_2, 1, 0, ECX, 20, 0),
    EXTENSION(POPCNT, 1, 0, ECX, 23, 0),
    EXTENSION(AVX, 1, 0, ECX, 28, YMM),
    EXTENSION(AVX2, 7, 0, EBX, 5, YMM),
    EXTENSION(FMA, 1, 0, ECX, 12, YMM),
    EXTENSION(F16C, 1, 0, ECX, 29, YMM),
    EXTENSION(MOVBE, 1, 0, ECX, 22, 0),
    EXTENSION(BMI, 7, 0, EBX, 3, 0),
    EXTENSION(BMI2, 7, 0, EBX, 8, 0),
    EXTENSION(LZCNT, 0x80000001, 0, ECX, 5, 0),
    EXTENSION(SSE4A, 0x80000001, 0, ECX, 6, 0),
    EXTENSION(XOP, 0x80000001, 0, ECX, 11, YMM),
    EXTENSION(FMA4, 0x80000001, 0, ECX, 16, YMM),
    EXTENSION(TBM, 0x80000001, 0, ECX, 21, 0),
    EXTENSION(AVX512F, 7, 0, EBX, 16, ZMM),
    EXTENSION(AVX512DQ, 7, 0, EBX, 17, ZMM),
    EXTENSION(AVX512IFMA, 7, 0, EBX, 21, ZMM),
    EXTENSION(AVX512CD, 7, 0, EBX, 28, ZMM),
    EXTENSION(AVX512BW, 7, 0, EBX, 30, ZMM),
    EXTENSION(AVX512VL, 7, 0, EBX, 31, ZMM),
    EXTENSION(AVX512VBMI, 7, 0, ECX, 1, ZMM),
    EXTENSION(AVX512VBMI2, 7, 0, ECX, 6, ZMM),
    EXTENSION(AVX512VNNI, 7, 0, ECX, 11, ZMM),
    EXTENSION(AVX512BITALG, 7, 0, ECX, 12, ZMM),
    EXTENSION(AVX512VPOPCNTDQ, 7, 0, ECX, 14, ZMM),
    EXTENSION(AVX512FP16, 7, 0, EDX, 23, ZMM),
    EXTENSION(AVX512BF16, 7, 1, EAX, 5, ZMM),
    EXTENSION(GFNI, 7, 0, ECX, 8, 0),
    EXTENSION(AVXVNNI, 7, 1, EAX, 4, YMM),
    EXTENSION(AVXVNNIINT8, 7, 1, EDX, 4, YMM),
    EXTENSION(AVXVNNIINT16, 7, 1, EDX, 10, YMM),
    EXTENSION(APX_F, 7, 1, EDX, 21, EXTENDED),
};

__attribute__((target("no-sse3,no-bmi,no-bmi2"), noinline)) const char *missing_instructions(void) {
    unsigned words[4], state = 0;
    __cpuid_count(1, 0, words[EAX], words[EBX], words[ECX], words[EDX]);
    if (words[ECX] & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(state) : "c"(0) : "edx");
#ifdef __APPLE__
    if ((state & YMM) == YMM) state |= ZMM;  // macOS saves these from their first use on
#endif
    for (unsigned i = 0; i < sizeof EXTENSIONS / sizeof *EXTENSIONS; i++) {
        const __typeof__(*EXTENSIONS) *x = EXTENSIONS + i;
        if (*x->macro != '1') continue;
        __cpuid_count(x->leaf & 0x80000000, 0, words[EAX], words[EBX], words[ECX], words[EDX]);
        if (words[EAX] < x->leaf) return x->name;
        __cpuid_count(x->leaf, x->subleaf, words[EAX], words[EBX], words[ECX], words[EDX]);
        if (!(words[x->word] >> x->bit & 1) || (state & x->state) != x->state) return x->name;
    }
    return 0;
}

#elif defined __aarch64__ && (defined __linux__ || defined __APPLE__)
#ifdef __APPLE__
#include <sys/sysctl.h>
static int has_feature(const char *key) {
    int value = 0;
    size_t size = sizeof value;
    return !sysctlbyname(key, &value, &size, 0, 0) && value;
}
#define NEED(name, word, bit) if (!has_feature("hw.optional.arm.FEAT_" #name)) return #name
#else
#include <sys/auxv.h>
#define NEED(name, word, bit) if (!(getauxval(word) >> bit & 1)) return #name
#endif

const char *missing_instructions(void) {
#ifdef __ARM_FEATURE_DOTPROD
    NEED(DotProd, AT_HWCAP, 20);
#endif
#ifdef __ARM_FEATURE_ATOMICS
    NEED(LSE, AT_HWCAP, 8);
#endif
#ifdef __ARM_FEATURE_QRDMX
    NEED(RDM, AT_HWCAP, 12);
#endif
#ifdef __ARM_FEATURE_FP16_VECTOR_ARITHMETIC
    NEED(FP16, AT_HWCAP, 10);
#endif
#ifdef __ARM_FEATURE_COMPLEX
    NEED(FCMA, AT_HWCAP, 14);
#endif
#ifdef __ARM_FEATURE_RCPC
    NEED(LRCPC, AT_HWCAP, 15);
#endif
#ifdef __ARM_FEATURE_SHA3
    NEED(SHA3, AT_HWCAP, 17);
#endif
#ifdef __ARM_FEATURE_FRINT
    NEED(FRINTTS, AT_HWCAP2, 8);
#endif
#ifdef __ARM_FEATURE_MATMUL_INT8
    NEED(I8MM, AT_HWCAP2, 13);
#endif
#ifdef __ARM_FEATURE_SVE
    NEED(SVE, AT_HWCAP, 22);
#endif
#ifdef __ARM_FEATURE_SVE2
    NEED(SVE2, AT_HWCAP2, 1);
#endif
    return 0;
}

#else
const char *missing_instructions(void) { return 0; }
#endif
