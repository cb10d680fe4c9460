/* What a kernel needs on a GPU. All threads of a block take the same branches and loops, and each
   keeps its own copy of the sizes and pointers. This is both C and C++, so that tests can run it. */
#ifdef __CUDACC__
#define INLINE static __device__ __forceinline__
#define ENTRY extern "C" __global__ __launch_bounds__(THREADS, 1)
#define INFINITE __int_as_float(0x7f800000)
#define NOT_A_NUMBER __int_as_float(0x7fc00000)
#define READ_FLAG(flag) (*(volatile i64*)(flag))
#define RAISE_FLAG(flag) (*(volatile i64*)(flag) = 1)
#define IN_ARENA(address, bytes) (address)
#define ON_CHIP(offset, bytes) (chip + (offset))
extern __shared__ __align__(16) char chip[];
#endif
#define fma_f32 fmaf
#define fma_f64 fma

/* scalars.h */

enum { FUEL = 1 << 22 };

/* The words of a call, which the addresses of its tensors and then its numbers follow. */
enum { SHARES, ARENA_BYTES, MAILBOX, ARENA, FIRST_TENSOR };
typedef struct { i64 words[WORDS]; } Call;

/* A block's part of the caller's memory. Nothing is freed, as a buffer that grows doubles. */
typedef struct { char *next, *end; i64* wanted; } Arena;

/* What is kept is a whole number of 32-bit words. */
INLINE void* take(Arena* arena, i64 bytes, void* old, i64 kept) {
  i64 rounded = (bytes + 63) & -64;
  if (rounded > arena->end - arena->next) {
    *arena->wanted = rounded;
    return 0;
  }
  i32* memory = (i32*)IN_ARENA(arena->next, bytes);
  arena->next += rounded;
  if (kept) {
    __syncthreads();
    for (i64 i = threadIdx.x; i < kept / 4; i += THREADS) memory[i] = ((i32*)old)[i];
    __syncthreads();
  }
  return memory;
}

/* The mailbox is in the host's memory, and null if the host does not wait. It has a flag that asks
   all blocks to stop, the report, and for each block its status and the request that failed. */
INLINE int is_interrupted(i64* mailbox) {
  return __syncthreads_or(threadIdx.x == 0 && mailbox && READ_FLAG(mailbox));
}

/* kernel */

ENTRY void run(const Call call) {
  i64* mailbox = (i64*)call.words[MAILBOX];
  char* memory = (char*)call.words[ARENA] + blockIdx.x * call.words[ARENA_BYTES];
  for (i64 share = blockIdx.x; share < call.words[SHARES]; share += gridDim.x) {
    i64 wanted = 0;
    Arena arena = {memory, memory + call.words[ARENA_BYTES], &wanted};
    i64 status = kernel(call, share, arena, mailbox);
    if (status != FINISHED) {
      if (threadIdx.x == 0 && mailbox) {
        mailbox[1 + REPORT_WORDS + 2 * blockIdx.x] = status;
        mailbox[2 + REPORT_WORDS + 2 * blockIdx.x] = wanted;
        RAISE_FLAG(mailbox);
      }
      return;
    }
    __syncthreads();
  }
}
