/* A few rows times a weight that is packed as MatMulNBits has it. A warp takes a few rows of the
   weight, and each lane a run of 16 neighbouring levels of each at a time. A run lies within one
   block. This is both C and C++, so that tests can run it. */
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef long long i64;

#ifdef __CUDACC__
#define INLINE static __device__ __forceinline__
#define ENTRY extern "C" __global__ __launch_bounds__(THREADS)
INLINE float half_to_float(u16 x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
INLINE u16 float_to_half(float x) { u16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
/* The compiler would spend two instructions on two constants. */
INLINE u32 and_or(u32 x, u32 kept, u32 set) {
  u32 y;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(y) : "r"(x), "r"(kept), "r"(set));
  return y;
}
#endif

enum { X, LEVELS, SCALES, ZEROS, Y, ROW_COUNT, COLUMNS, WORDS };
typedef struct { i64 words[WORDS]; } Call;

enum { RUN = 16, MASK = (1 << BITS) - 1, MIDDLE = 1 << (BITS - 1), RUNS = BLOCKS * BLOCK / RUN };

typedef struct { float value; } float32;
typedef struct { u16 bits; } float16;
typedef struct { u16 bits; } bfloat16;
typedef union { float value; u32 bits; } Both;

INLINE float as_float(u32 bits) { Both x; x.bits = bits; return x.value; }
INLINE float read_float32(float32 x) { return x.value; }
INLINE float read_float16(float16 x) { return half_to_float(x.bits); }
INLINE float read_bfloat16(bfloat16 x) { return as_float((u32)x.bits << 16); }
INLINE void write_float32(float32* y, float x) { y->value = x; }
INLINE void write_float16(float16* y, float x) { y->bits = float_to_half(x); }
INLINE void write_bfloat16(bfloat16* y, float value) {
  Both x;
  x.value = value;
  y->bits = value != value ? 0x7fc0 : (x.bits + 0x7fff + (x.bits >> 16 & 1)) >> 16;
}
#define JOINED(verb, type) verb##_##type
#define READ(type, x) JOINED(read, type)(x)
#define WRITE(type, y, x) JOINED(write, type)(y, x)

typedef struct __attribute__((aligned(2 * BITS))) { u32 words[BITS / 2]; } Levels;
typedef struct __attribute__((aligned(16))) { X_TYPE elements[RUN]; } Features;

/* The level at this bit of a word, less the middle one. Its bits become the units of a float, as a
   GPU converts integers at an eighth of the rate at which it adds. */
INLINE float centred(u32 word, int bit) {
  const int low = bit % 16;
  const u32 power = (u32)(150 - low) << 23;
  return as_float(and_or(word >> (bit - low), MASK << low, power)) - (as_float(power) + MIDDLE);
}

INLINE float centred_zero(const Call call, i64 column, u32 block) {
  if (ZERO_KIND == 2)
    return READ(ZERO_TYPE, ((const ZERO_TYPE*)call.words[ZEROS] + column * BLOCKS)[block]) - MIDDLE;
  const u8* row = (const u8*)call.words[ZEROS] + column * ((BLOCKS * BITS + 7) / 8);
  return centred(row[block * BITS / 8] >> block * BITS % 8, 0);
}

ENTRY void run(const Call call) {
  const i64 first = ((i64)blockIdx.x * (THREADS / 32) + threadIdx.x / 32) * GROUP;
  const i64 columns = call.words[COLUMNS];
  const int rows = ROWS < 4 ? ROWS : call.words[ROW_COUNT];
  if (first >= columns) return; /* the whole warp does */
  float sums[GROUP][ROWS] = {{0}};
#pragma unroll UNROLLED
  for (u32 run = threadIdx.x % 32; run < RUNS; run += 32) {
    float weights[GROUP][RUN], scales[GROUP], zeros[GROUP];
#pragma unroll
    for (int c = 0; c < GROUP; c++) {
      const i64 column = first + c < columns ? first + c : first;
      const Levels levels = ((const Levels*)call.words[LEVELS] + column * RUNS)[run];
      const u32 block = run / (BLOCK / RUN);
      scales[c] = READ(SCALE_TYPE, ((const SCALE_TYPE*)call.words[SCALES] + column * BLOCKS)[block]);
      zeros[c] = ZERO_KIND ? centred_zero(call, column, block) : 0;
#pragma unroll
      for (int k = 0; k < RUN; k++) weights[c][k] = centred(levels.words[k * BITS / 32], k * BITS % 32);
    }
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
      const Features features = ((const Features*)call.words[X] + (i < rows ? i : 0) * RUNS)[run];
      float parts[GROUP] = {0}, total = 0;
#pragma unroll
      for (int k = 0; k < RUN; k++) {
        const float x = READ(X_TYPE, features.elements[k]);
        total += x;
#pragma unroll
        for (int c = 0; c < GROUP; c++) parts[c] = fmaf(x, weights[c][k], parts[c]);
      }
#pragma unroll
      for (int c = 0; c < GROUP; c++)
        sums[c][i] = fmaf(ZERO_KIND ? fmaf(-zeros[c], total, parts[c]) : parts[c], scales[c], sums[c][i]);
    }
  }
#pragma unroll
  for (int j = 0; j < GROUP * ROWS; j++) {
    const int c = j % GROUP, i = j / GROUP;
    float sum = sums[c][i];
#pragma unroll
    for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    if (threadIdx.x % 32 == 0 && i < rows && first + c < columns)
      WRITE(X_TYPE, (X_TYPE*)call.words[Y] + i * columns + first + c, sum);
  }
}
