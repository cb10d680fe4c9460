// The interface, on the programs that model.c describes. It is compiled for any processor.
#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include "interface.h"
#include "tables.h"

// What a program returns, and the words of a call that come before its tensors.
enum { FINISHED, FULL, TOO_LARGE, INTERRUPTED, FIRST_REASON };
enum { RELEASE, ACQUIRE, CHECK_SIGNALS, ARENA, ARENA_BYTES, THREADS, FIRST_TENSOR };
enum { MAX_SIZE = 1 << 29, MAX_RANK = 64, HUGE_PAGE = 1 << 21 };

const char *missing_instructions(void);

typedef struct { void *start; int64_t bytes; } Block;
typedef struct { Block *blocks; int count, used; } Pool;

// What the binding to another language adds to a run.
typedef struct {
    void *(*allocate)(NAME_runner *, int output, const onnx_fx_value *);
    int (*is_interrupted)(NAME_runner *);
} Host;

struct NAME_model {
    Block weights;
    onnx_fx_port ports[];
};

struct NAME_runner {
    const NAME_model *model;
    int threads, is_cancelled, turn;
    Block arena;
    Pool pools[2];  // runs take them in turns, so that the last results stay whole
    const Host *host;
};

static _Thread_local char error[512];
static _Thread_local NAME_runner *running;

// OpenMP's threads do not survive a fork, and the child would wait for them for ever.
static int has_threads, has_lost_threads;
static void after_fork(void) { has_lost_threads = has_threads; }
static __attribute__((constructor)) void watch_forks(void) { pthread_atfork(NULL, NULL, after_fork); }

const char *NAME_error(void) { return error; }

static __attribute__((format(printf, 2, 3))) onnx_fx_status fail(onnx_fx_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error, sizeof error, format, arguments);
    va_end(arguments);
    return status;
}

static onnx_fx_status no_memory(void) { return fail(ONNX_FX_OUT_OF_MEMORY, "there is not enough memory"); }
static onnx_fx_status null_pointer(void) { return fail(ONNX_FX_BAD_ARGUMENT, "an argument is a null pointer"); }

// Room for so many bytes, or null. The contents are lost.
static void *reserve(Block *block, int64_t bytes) {
    if (bytes < 0) return NULL;
    if (block->start && bytes <= block->bytes) return block->start;
    const int is_huge = bytes >= 4 * HUGE_PAGE;
    free(block->start);
    if (posix_memalign(&block->start, is_huge ? HUGE_PAGE : 64, bytes ? bytes : 1)) block->start = NULL;
#ifdef MADV_HUGEPAGE
    if (is_huge && block->start) madvise(block->start, bytes, MADV_HUGEPAGE);
#endif
    block->bytes = bytes;
    return block->start;
}

// Memory that lasts until the next run has succeeded, or null.
static void *hold(NAME_runner *runner, int64_t bytes) {
    Pool *pool = &runner->pools[runner->turn];
    if (pool->used == pool->count) {
        Block *blocks = realloc(pool->blocks, (pool->count + 1) * sizeof(Block));
        if (!blocks) return NULL;
        pool->blocks = blocks, blocks[pool->count++] = (Block){0};
    }
    return reserve(&pool->blocks[pool->used++], bytes);
}

static int64_t item_bytes(int type) {
    if (type == ONNX_FX_INT64 || type == ONNX_FX_DOUBLE) return 8;
    if (type == ONNX_FX_FLOAT || type == ONNX_FX_INT32) return 4;
    return type == ONNX_FX_INT16 || type == ONNX_FX_FLOAT16 || type == ONNX_FX_BFLOAT16 ? 2 : 1;
}

// Negative if no memory could hold the tensor.
static int64_t bytes_of(const onnx_fx_value *x) {
    double bytes = item_bytes(x->type);
    for (int i = 0; i < x->rank; i++) bytes = x->shape[i] ? bytes * x->shape[i] : 0;
    return bytes < 0x1p48 && bytes >= 0 ? bytes : -1;
}

static uint64_t checksum(const uint64_t *words, uint64_t count) {
    uint64_t sum = 0;
    for (uint64_t i = 0; i < count; i++) sum += (words[i] ^ words[i] >> 32) * (2 * i + 1);
    return sum;
}

static onnx_fx_status read_weights(const char *path, Block *weights) {
    const uint64_t bytes = description.bytes;
    if (!reserve(weights, bytes)) return no_memory();
    FILE *file = fopen(path, "rb");
    if (!file) return fail(ONNX_FX_BAD_WEIGHTS, "cannot open %s: %s", path, strerror(errno));
    const int has_size = fread(weights->start, 1, bytes, file) == bytes && fgetc(file) == EOF;
    fclose(file);
    if (has_size && checksum(weights->start, bytes / 8) == description.checksum) return ONNX_FX_OK;
    return fail(ONNX_FX_BAD_WEIGHTS, "%s is damaged, or belongs to another build", path);
}

static const char *text_at(const NAME_model *model, int64_t place) { return (char *)model->weights.start + place; }

onnx_fx_status NAME_open(const char *weights, NAME_model **opened) {
    if (!weights || !opened) return null_pointer();
    *opened = NULL;
    const char *missing = missing_instructions();
    if (missing) return fail(ONNX_FX_BAD_PROCESSOR, "this processor lacks %s; build with a lower `cpu`", missing);
    const int count = description.input_count + description.output_count;
    NAME_model *model = calloc(1, sizeof *model + count * sizeof(onnx_fx_port));
    if (!model) return no_memory();
    const onnx_fx_status status = read_weights(weights, &model->weights);
    if (status) return NAME_close(model), status;
    for (int i = 0; i < count; i++)
        model->ports[i] = description.ports[i].port, model->ports[i].name = text_at(model, description.ports[i].name);
    *opened = model;
    return ONNX_FX_OK;
}

void NAME_close(NAME_model *model) {
    if (model) free(model->weights.start);
    free(model);
}

const onnx_fx_port *NAME_inputs(const NAME_model *model, int *count) {
    if (count) *count = model ? description.input_count : 0;
    return model ? model->ports : NULL;
}

const onnx_fx_port *NAME_outputs(const NAME_model *model, int *count) {
    if (count) *count = model ? description.output_count : 0;
    return model ? model->ports + description.input_count : NULL;
}

onnx_fx_status NAME_new_runner(const NAME_model *model, int threads, NAME_runner **made) {
    if (!model || !made) return null_pointer();
    *made = NULL;
    if (threads < 1) return fail(ONNX_FX_BAD_ARGUMENT, "a runner needs at least one thread, not %d", threads);
    if (!(*made = calloc(1, sizeof **made))) return no_memory();
    // OpenMP ends the process if it cannot start a thread.
    const long most = threads > 1 ? sysconf(_SC_NPROCESSORS_ONLN) : 1;
    (*made)->model = model, (*made)->threads = most > 0 && most < threads ? most : threads;
    return ONNX_FX_OK;
}

void NAME_free_runner(NAME_runner *runner) {
    if (!runner) return;
    for (Pool *pool = runner->pools; pool < runner->pools + 2; free(pool++->blocks))
        for (int i = 0; i < pool->count; i++) free(pool->blocks[i].start);
    free(runner->arena.start);
    free(runner);
}

void NAME_cancel(NAME_runner *runner) {
    if (runner) __atomic_store_n(&runner->is_cancelled, 1, __ATOMIC_RELAXED);
}

static int is_cancelled(NAME_runner *runner) {
    return __atomic_load_n(&runner->is_cancelled, __ATOMIC_RELAXED)
           && __atomic_exchange_n(&runner->is_cancelled, 0, __ATOMIC_RELAXED);
}

// A program calls these three where it would call Python's.
static void *release(void) { return NULL; }
static void acquire(void *state) { (void)state; }
static int is_interrupted(void) {
    return is_cancelled(running) || (running->host && running->host->is_interrupted(running));
}

#define REJECT(format, ...) return fail(ONNX_FX_BAD_ARGUMENT, "input '%s' " format, port->name, ##__VA_ARGS__)

static onnx_fx_status check_tensor(const onnx_fx_port *port, const onnx_fx_value *x) {
    if (x->type != port->type) REJECT("must have the type %d, not %d", port->type, x->type);
    if (x->rank < 0 || x->rank > MAX_RANK || (x->rank && !x->shape)) REJECT("has no valid shape");
    for (int i = 0; i < x->rank; i++)
        if (x->shape[i] < 0 || x->shape[i] > MAX_SIZE) REJECT("has the size %lld on axis %d", (long long)x->shape[i], i);
    const int64_t bytes = bytes_of(x);
    if (bytes < 0) REJECT("is larger than any memory");
    if (bytes && !x->data) REJECT("has no data");
    // As in onnxruntime, one element of any rank is a scalar.
    if (port->rank < 0 || (!port->rank && !port->is_sequence && bytes == item_bytes(x->type))) return ONNX_FX_OK;
    if (x->rank != port->rank) REJECT("must have rank %d, not %d", port->rank, x->rank);
    for (int i = 0; i < x->rank; i++)
        if (port->shape[i] >= 0 && port->shape[i] != x->shape[i])
            REJECT("must have the size %lld on axis %d, not %lld", (long long)port->shape[i], i, (long long)x->shape[i]);
    return ONNX_FX_OK;
}

static onnx_fx_status check_input(const onnx_fx_port *port, const onnx_fx_value *x) {
    if (x->type == ONNX_FX_ABSENT && port->is_optional) return ONNX_FX_OK;
    if (!port->is_sequence) return check_tensor(port, x);
    const int has_length = x->type == ONNX_FX_SEQUENCE && x->rank == 1 && x->shape;
    if (!has_length || x->shape[0] < 0 || x->shape[0] > MAX_SIZE || (x->shape[0] && !x->data)) REJECT("must be a sequence");
    onnx_fx_status status = ONNX_FX_OK;
    for (int64_t i = 0; i < x->shape[0] && !status; i++) status = check_tensor(port, (const onnx_fx_value *)x->data + i);
    return status;
}

// A number that no size has settled yet is negative.
static int sizes_fit(const Program *program, const int64_t *wanted, const int64_t *sizes, int count, int64_t *numbers) {
    for (int i = 0; i < count; i++) {
        int64_t *number = wanted[i] < 0 ? &numbers[-1 - wanted[i]] : NULL;
        if (number && *number < 0 && sizes[i] >= program->least_number && sizes[i] <= MAX_SIZE) *number = sizes[i];
        if (sizes[i] != (number ? *number : wanted[i])) return 0;
    }
    return 1;
}

static int fits(const Program *program, const Input *input, const onnx_fx_port *port, const onnx_fx_value *x, int64_t *numbers) {
    if (x->type == ONNX_FX_ABSENT || input->form == ABSENT) return x->type == ONNX_FX_ABSENT && input->form == ABSENT;
    if (input->form == TENSOR)
        return !port->rank || (x->rank == input->rank && sizes_fit(program, input->sizes, x->shape, x->rank, numbers));
    if (!x->shape[0] || input->form == EMPTY) return !x->shape[0] && input->form == EMPTY;
    int64_t lengths[2] = {0, x->shape[0]};
    for (const onnx_fx_value *item = x->data, *end = item + x->shape[0]; item < end; item++) {
        if (item->rank != input->rank) return 0;
        if (input->form == STACKED && !sizes_fit(program, input->sizes + 1, item->shape, item->rank, numbers)) return 0;
        if (input->form == RAGGED && (lengths[0] += bytes_of(item) / item_bytes(item->type)) > MAX_SIZE) return 0;
    }
    return input->form == STACKED ? sizes_fit(program, input->sizes, x->shape, 1, numbers)
                                  : sizes_fit(program, input->sizes, lengths, 2, numbers);
}

// Write the addresses of an input's tensors. Returns the next word, or null if memory is lacking.
static int64_t *pass(NAME_runner *runner, const Input *input, const onnx_fx_value *x, int64_t *word) {
    if (input->form == ABSENT || input->form == EMPTY) return word;
    if (input->form == TENSOR && !input->is_written) return *word = (int64_t)x->data, word + 1;
    const onnx_fx_value *items = input->form == TENSOR ? x : x->data;
    int64_t count = input->form == TENSOR ? 1 : x->shape[0], bytes = 0, *table = NULL;
    for (int64_t i = 0; i < count && bytes < 1LL << 48; i++) bytes += bytes_of(items + i);
    char *elements = hold(runner, bytes < 1LL << 48 ? bytes : -1);
    if (!elements || (input->form == RAGGED && !(table = hold(runner, 8 * count * (1 + input->rank))))) return NULL;
    *word++ = (int64_t)elements;
    if (table) *word++ = (int64_t)table;
    for (int64_t i = 0, at = 0; i < count; at += bytes, i++) {
        if ((bytes = bytes_of(items + i))) memcpy(elements + at, items[i].data, bytes);
        if (table) *table++ = at / item_bytes(items[i].type);
        for (int axis = 0; table && axis < input->rank; axis++) *table++ = items[i].shape[axis];
    }
    return word;
}

// Give a result memory. `output` is the position of the output that it is, or -1 if it is a part of one.
static void *allocate(NAME_runner *runner, int output, onnx_fx_value *x) {
    const int64_t bytes = bytes_of(x);
    if (bytes < 0) return NULL;
    void *memory = runner->host && output >= 0 ? runner->host->allocate(runner, output, x) : hold(runner, bytes);
    return x->data = memory, memory;
}

// Its tensors point into the pieces.
static int make_sequence(NAME_runner *runner, const onnx_fx_value *pieces, int count, onnx_fx_value *sequence) {
    int64_t *length = hold(runner, 8);
    if (!length) return 0;
    *length = 0;
    for (int i = 0; i < count; i++) *length += pieces[2 * i + 1].shape[0];
    onnx_fx_value *item = hold(runner, *length * sizeof *item);
    *sequence = (onnx_fx_value){ONNX_FX_SEQUENCE, 1, length, item};
    for (const onnx_fx_value *x = pieces; item && x < pieces + 2 * count; x += 2)
        for (int64_t i = 0, width = x[1].shape[1]; i < x[1].shape[0]; i++) {
            const int64_t *row = (const int64_t *)x[1].data + i * width;
            *item++ = (onnx_fx_value){x->type, width - 1, row + 1, (const char *)x->data + row[0] * item_bytes(x->type)};
        }
    return item != NULL;
}

// What a program writes it may write again, so one that lacks memory starts afresh.
static onnx_fx_status launch(NAME_runner *runner, const Program *program, int64_t *call) {
    call[RELEASE] = (int64_t)release, call[ACQUIRE] = (int64_t)acquire, call[CHECK_SIGNALS] = (int64_t)is_interrupted;
    call[THREADS] = has_lost_threads ? 1 : runner->threads, running = runner;
    if (call[THREADS] > 1) __atomic_store_n(&has_threads, 1, __ATOMIC_RELAXED);
    int64_t status = FULL, bytes = program->arena_bytes;
    while (status == FULL) {
        if (is_cancelled(runner)) { status = INTERRUPTED; break; }
        const int64_t *arena = reserve(&runner->arena, bytes);
        if (!arena) return no_memory();
        call[ARENA] = (int64_t)arena, call[ARENA_BYTES] = runner->arena.bytes;
        if ((status = program->run(call)) == FULL) bytes = 2 * runner->arena.bytes + arena[0];
    }
    if (status == FINISHED) return ONNX_FX_OK;
    if (status == TOO_LARGE) return no_memory();
    if (status == INTERRUPTED) return fail(ONNX_FX_CANCELLED, "the run was cancelled");
    const Reason reason = program->reasons[status - FIRST_REASON];
    return fail(reason.is_error ? ONNX_FX_FAILED : ONNX_FX_NOT_BUILT, "%s", text_at(runner->model, reason.text));
}

static onnx_fx_status run_program(NAME_runner *runner, const Program *program, const onnx_fx_value *inputs,
                                  const int64_t *numbers, onnx_fx_value *outputs) {
    const int count = program->result_count;
    int64_t ranks = 0, words = FIRST_TENSOR + 2 * description.input_count + program->weight_count + count + program->number_count;
    for (int i = 0; i < count; i++) ranks += program->results[i].rank;
    int64_t *call = hold(runner, 8 * (words + ranks));
    onnx_fx_value *results = hold(runner, count * sizeof *results);
    if (!call || !results) return no_memory();
    int64_t *word = call + FIRST_TENSOR, *sizes = call + words;
    int output_of[count + 1];
    for (int i = 0, next = 0; i < description.output_count; i++) {
        if (program->outputs[i].form == TENSOR) output_of[next++] = i;
        for (int part = 0; part < 2 * program->outputs[i].pieces; part++) output_of[next++] = -1;
    }

    for (int i = 0; i < description.input_count; i++)
        if (!(word = pass(runner, program->inputs + i, inputs + i, word))) return no_memory();
    for (int i = 0; i < program->weight_count; i++) *word++ = (int64_t)text_at(runner->model, program->weights[i]);
    program->shapes(numbers, sizes);
    for (int i = 0; i < count; i++) {
        const Result result = program->results[i];
        if (result.word >= 0) continue;
        results[i] = (onnx_fx_value){result.type, result.rank, sizes, NULL};
        for (int axis = 0; axis < result.rank; axis++)
            if (*sizes++ < 0) return fail(ONNX_FX_NOT_BUILT, "a result would have a negative size");
        if (!(*word++ = (int64_t)allocate(runner, output_of[i], results + i))) return no_memory();
    }
    memcpy(word, numbers, 8 * program->number_count);

    const onnx_fx_status status = launch(runner, program, call);
    if (status) return status;

    for (int i = 0; i < count; i++) {
        const Result result = program->results[i];
        if (result.word < 0) continue;
        const int64_t *report = (int64_t *)runner->arena.start + 1 + result.word;
        results[i] = (onnx_fx_value){result.type, result.rank, memcpy(sizes, report + 1, 8 * result.rank), NULL};
        sizes += result.rank;
        void *memory = allocate(runner, output_of[i], results + i);
        if (!memory) return no_memory();
        if (bytes_of(results + i)) memcpy(memory, (void *)report[0], bytes_of(results + i));
    }
    for (int i = 0; i < description.output_count; i++) {
        const Output output = program->outputs[i];
        outputs[i] = output.form == TENSOR ? *results++ : (onnx_fx_value){ONNX_FX_ABSENT, 0, NULL, NULL};
        if (output.form == RAGGED && !make_sequence(runner, results, output.pieces, outputs + i)) return no_memory();
        results += 2 * output.pieces;
    }
    return ONNX_FX_OK;
}

onnx_fx_status NAME_run(NAME_runner *runner, const onnx_fx_value *inputs, int count, const onnx_fx_value **results) {
    if (!runner || !results || (count && !inputs)) return null_pointer();
    if (count != description.input_count)
        return fail(ONNX_FX_BAD_ARGUMENT, "the model takes %d inputs, not %d", description.input_count, count);
    const onnx_fx_port *ports = runner->model->ports;
    onnx_fx_status status = ONNX_FX_OK;
    for (int i = 0; i < count; i++)
        if ((status = check_input(ports + i, inputs + i))) return status;
    for (const Program *program = description.programs; program < description.programs + description.program_count; program++) {
        int64_t numbers[program->number_count + 1];
        memset(numbers, -1, sizeof numbers);
        int fitting = 0;
        while (fitting < count && fits(program, program->inputs + fitting, ports + fitting, inputs + fitting, numbers)) fitting++;
        if (fitting < count) continue;
        runner->pools[runner->turn].used = 0;
        onnx_fx_value *outputs = hold(runner, description.output_count * sizeof *outputs);
        status = outputs ? run_program(runner, program, inputs, numbers, outputs) : no_memory();
        if (!status) *results = outputs, runner->turn ^= 1;
        if (status != ONNX_FX_NOT_BUILT) return status;
    }
    return status ? status : fail(ONNX_FX_NOT_BUILT, "the library has no program for inputs of these shapes; "
                                  "if they are valid, give `build` such inputs");
}

#include "python.c"
