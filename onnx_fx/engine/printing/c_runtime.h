/* What a program needs on a CPU. */
#include <time.h>
#include "calls.h"
#define INFINITE __builtin_inff()
#define NOT_A_NUMBER __builtin_nanf("")
/* For a function without loops, which takes longer to optimise than that would ever save. */
#ifdef __clang__
#define RUNS_ONCE __attribute__((noinline, optnone))
#else
#define RUNS_ONCE __attribute__((noinline, optimize("O0")))
#endif

#if SHARES > 1 && defined _OPENMP
int omp_get_thread_num(void);
#define THREAD_NUMBER omp_get_thread_num()
#else
#define THREAD_NUMBER 0
#endif

/* scalars.h */

/* The caller's memory. Nothing is freed: a buffer that grows doubles, so at most half is wasted. */
typedef struct { char *next, *end; i64* wanted; } Arena;

#ifdef __SANITIZE_ADDRESS__
/* Each buffer is an allocation of its own, whose ends the sanitiser watches. */
#include <stdlib.h>
static _Thread_local void** allocations;
static void* allocate(Arena* arena, i64 bytes) {
  void** link = malloc(2 * sizeof(void*));
  link[0] = allocations, link[1] = malloc(bytes), allocations = link;
  return link[1];
}
static void release(void) {
  for (void** link; (link = allocations); free(link)) allocations = link[0], free(link[1]);
}
#else
INLINE void* allocate(Arena* arena, i64 bytes) { return arena->next - ((bytes + 63) & -64); }
INLINE void release(void) {}
#endif

static __attribute__((unused)) void* take(Arena* arena, i64 bytes, void* old, i64 kept) {
  i64 rounded = (bytes + 63) & -64;
  if (rounded > arena->end - arena->next) {
    __atomic_store_n(arena->wanted, rounded * SHARES, __ATOMIC_RELAXED);
    return 0;
  }
  arena->next += rounded;
  void* memory = allocate(arena, bytes);
  if (kept) __builtin_memcpy(memory, old, kept);
  return memory;
}

/* Python's functions, and the state of the thread that let go of the interpreter. */
typedef struct {
  void* (*release)(void);
  void (*acquire)(void*);
  int (*check_signals)(void);
  void* thread;
  f64 last_look;
  int has_raised;
} Python;

static f64 seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + 1e-9 * now.tv_nsec;
}

/* Runs Python's signal handlers twenty times a second. Only the calling thread may do that. */
static __attribute__((unused)) int is_interrupted(Python* python) {
  int is_caller = THREAD_NUMBER == 0;
  if (is_caller && !python->last_look) python->last_look = seconds();
  if (is_caller && seconds() - python->last_look > 0.05) {
    python->acquire(python->thread);
    if (python->check_signals()) __atomic_store_n(&python->has_raised, 1, __ATOMIC_RELAXED);
    python->thread = python->release();
    python->last_look = seconds();
  }
  return __atomic_load_n(&python->has_raised, __ATOMIC_RELAXED);
}

enum { FUEL = 1 << 20 };

/* A hand-written kernel has the rest of the arena for its scratch memory. */
static __attribute__((noinline, unused)) i64 call_kernel(Kernel* function, const void* arguments, Epilogue* epilogue,
                                                         const void* captured, Arena* arena, Python* python,
                                                         int threads, i64 reason) {
  Context context = {epilogue, captured, arena->next, arena->end - arena->next, threads};
#ifdef __SANITIZE_ADDRESS__
  i64 wanted = 0;
  do {
    context.scratch = malloc(context.room = wanted);
    wanted = function(arguments, &context);
    free(context.scratch);
  } while (wanted > 0);
#else
  const i64 wanted = function(arguments, &context);
#endif
  if (wanted > 0) __atomic_store_n(arena->wanted, wanted * SHARES, __ATOMIC_RELAXED);
  return wanted > 0 ? FULL : wanted == INVALID ? FIRST_REASON + reason : is_interrupted(python) ? INTERRUPTED : FINISHED;
}

/* The words of a call, which the addresses of its tensors and then its numbers follow. */
enum { RELEASE, ACQUIRE, CHECK_SIGNALS, ARENA, ARENA_BYTES, THREADS, FIRST_TENSOR };

static i64 kernel(const i64* call, Python* python, Arena arena, i64* report, i64 share);

/* The arena starts with the size of a request that failed, and then the report. Each share of the
   rows has a thread, and an equal part of the rest. */
EXPORTED i64 run(const i64* call) {
  Python python = {(void*)call[RELEASE], (void*)call[ACQUIRE], (void*)call[CHECK_SIGNALS]};
  i64 *head = (i64*)call[ARENA], part = (call[ARENA_BYTES] - REPORT_BYTES) / SHARES & -64, status = 0;
  python.thread = python.release();
#if SHARES > 1
#pragma omp parallel for num_threads(SHARES) reduction(max : status)
#endif
  for (i64 share = 0; share < SHARES; share++) {
    char* first = (char*)head + REPORT_BYTES + share * part;
    release();
    status = max_i64(status, kernel(call, &python, (Arena){first, first + part, head}, head + 1, share));
  }
  python.acquire(python.thread);
  return status;
}
