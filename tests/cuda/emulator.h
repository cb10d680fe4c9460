/* CUDA's threads, barriers and shuffles on POSIX threads, and a program that runs one launch.

   It reads the launch from stdin and writes the tensors back to stdout. Only __syncthreads orders
   memory, as on a GPU. Two neighbouring blocks run at a time. */
#define _GNU_SOURCE
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef __SANITIZE_THREAD__
void AnnotateIgnoreSyncBegin(const char*, int), AnnotateIgnoreSyncEnd(const char*, int);
void AnnotateIgnoreReadsBegin(const char*, int), AnnotateIgnoreReadsEnd(const char*, int);
#define IGNORING(what, code) (AnnotateIgnore##what##Begin("", 0), code, AnnotateIgnore##what##End("", 0))
#else
#define IGNORING(what, code) (code)
#endif
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, bytes) 0
#define ASAN_UNPOISON_MEMORY_REGION(address, bytes) 0
#endif

#define INLINE static inline
#define ENTRY static
#define INFINITE __builtin_inff()
#define NOT_A_NUMBER __builtin_nanf("")
#define GET(place) __atomic_load_n(place, __ATOMIC_RELAXED)
#define SET(place, value) __atomic_store_n(place, value, __ATOMIC_RELAXED)
#define READ_FLAG(flag) GET(flag)
#define RAISE_FLAG(flag) SET(flag, 1)
#define IN_ARENA(address, bytes) opened(address, bytes)
/* Each buffer moves up to twice its offset, which leaves a gap behind it that is not opened. */
#define ON_CHIP(offset, bytes) \
  opened(block->chip + 2 * (offset), (offset) + (bytes) <= chip_bytes ? (bytes) : 0)

typedef struct {
  pthread_barrier_t all, warps[32];
  pthread_t threads[1024];
  long long lanes[2][1024];
  char* chip;
  const void* call;
  unsigned number;
} Block;

static struct { unsigned x; } gridDim, blockDim;
static _Thread_local struct { unsigned x; } blockIdx, threadIdx;
static _Thread_local Block* block;
static _Thread_local int shuffles;
static long long chip_bytes;

static char* opened(char* address, long long bytes) {
  (void)ASAN_UNPOISON_MEMORY_REGION(address, bytes);
  return address;
}

static float half_to_float(unsigned short x) { return *(_Float16*)&x; }
static unsigned short float_to_half(float x) { return *(unsigned short*)&(_Float16){x}; }
static unsigned and_or(unsigned x, unsigned kept, unsigned set) { return x & kept | set; }

static void __syncthreads(void) { pthread_barrier_wait(&block->all); }

static int __syncthreads_or(int holds) {
  int any = 0;
  __syncthreads();
  SET(&block->lanes[0][threadIdx.x], holds);
  __syncthreads();
  for (unsigned i = 0; i < blockDim.x; i++) any |= GET(&block->lanes[0][i]) != 0;
  __syncthreads();
  return any;
}

static long long exchanged(long long bits, int distance) {
  long long* lanes = block->lanes[shuffles ^= 1];
  SET(&lanes[threadIdx.x], bits);
  IGNORING(Sync, pthread_barrier_wait(&block->warps[threadIdx.x / 32]));
  return GET(&lanes[threadIdx.x ^ distance]);
}

#define __shfl_xor_sync(mask, x, distance) ({ \
  union { __typeof__(x) value; long long bits; } both = {.bits = 0}; \
  both.value = x, both.bits = exchanged(both.bits, distance), both.value; })

/* source */

static Block* started;

static void* thread(void* number) {
  block = started + (size_t)number / blockDim.x;
  blockIdx.x = block->number, threadIdx.x = (size_t)number % blockDim.x;
  run(*(const Call*)block->call);
  return 0;
}

static i64 word(void) {
  i64 value;
  if (fread(&value, 8, 1, stdin) != 1) abort();
  return value;
}

/* Memory that a kernel has not written holds NaN, or -1. */
static char* closed(i64 bytes) {
  char* memory = memset(malloc(bytes), 255, bytes);
  (void)ASAN_POISON_MEMORY_REGION(memory, bytes);
  return memory;
}

static void start(size_t number, const Call* call) {
  Block* new = started + number;
  new->chip = closed(2 * chip_bytes), new->call = call, new->number = number;
  pthread_barrier_init(&new->all, 0, THREADS);
  for (int w = 0; w < 32; w++) pthread_barrier_init(&new->warps[w], 0, 32);
  pthread_attr_t small;
  pthread_attr_init(&small), pthread_attr_setstacksize(&small, 1 << 20);
  for (size_t t = 0; t < THREADS; t++)
    if (pthread_create(&new->threads[t], &small, thread, (void*)(number * THREADS + t))) abort();
}

int main(void) {
  static Call call;
  static i64 sizes[WORDS];
  gridDim.x = word(), blockDim.x = THREADS, chip_bytes = word();
  const i64 arena = word();
  /* Each word is its value, and then -1, or the size and the bytes of the tensor that it names. */
  for (int i = 0; i < WORDS; i++) {
    call.words[i] = word();
    if ((sizes[i] = word()) < 0) continue;
    char* memory = closed(sizes[i]);
    if (i != arena && fread(opened(memory, sizes[i]), 1, sizes[i], stdin) != sizes[i]) abort();
    call.words[i] = (i64)memory;
  }
  started = calloc(gridDim.x, sizeof(Block));
  for (size_t b = 0; b <= gridDim.x; b++) {
    if (b < gridDim.x) start(b, &call);
    for (int t = 0; b && t < THREADS; t++) IGNORING(Sync, pthread_join(started[b - 1].threads[t], 0));
  }
  for (int i = 0; i < WORDS; i++) {
    if (sizes[i] < 0) continue;
    fwrite(&call.words[i], 8, 1, stdout);
    IGNORING(Reads, fwrite(opened((char*)call.words[i], sizes[i]), 1, sizes[i], stdout));
  }
}
