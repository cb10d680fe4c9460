/* The C interface of a model that onnx_fx has built.
 *
 *     NAME_model *model;
 *     NAME_runner *runner;
 *     const onnx_fx_value *results;
 *     onnx_fx_value x = {ONNX_FX_FLOAT, 2, (int64_t[]){1, 3}, (float[]){1, 2, 3}};
 *     if (NAME_open("NAME/weights.bin", &model) || NAME_new_runner(model, 1, &runner)
 *         || NAME_run(runner, &x, 1, &results))
 *         puts(NAME_error());
 *
 * Threads may share a model. Each one that runs it at the same time needs a runner of its own.
 */
#ifndef NAME_H
#define NAME_H
#include <stdint.h>

/* All models of this format share these types, so one program can include several headers. */
#ifndef ONNX_FX_FORMAT
#define ONNX_FX_FORMAT 1

typedef enum {
    ONNX_FX_OK,
    ONNX_FX_BAD_ARGUMENT,    /* a null pointer, or an input of a wrong type, rank or size */
    ONNX_FX_FAILED,          /* the model fails on these inputs, as with an index out of range */
    ONNX_FX_NOT_BUILT,       /* the inputs are invalid, or the library has no program for them */
    ONNX_FX_BAD_WEIGHTS,     /* the file is missing, damaged, or of another build */
    ONNX_FX_BAD_PROCESSOR,   /* it lacks instructions that the library uses */
    ONNX_FX_OUT_OF_MEMORY,
    ONNX_FX_CANCELLED
} onnx_fx_status;

/* The types of elements have ONNX's numbers. A bool is a byte, and a 16-bit float is its bits. */
enum {
    ONNX_FX_SEQUENCE = -1, ONNX_FX_ABSENT = 0,
    ONNX_FX_FLOAT = 1, ONNX_FX_UINT8 = 2, ONNX_FX_INT8 = 3, ONNX_FX_INT16 = 5, ONNX_FX_INT32 = 6,
    ONNX_FX_INT64 = 7, ONNX_FX_BOOL = 9, ONNX_FX_FLOAT16 = 10, ONNX_FX_DOUBLE = 11, ONNX_FX_BFLOAT16 = 16
};

/* A tensor has its elements at `data`, in row-major order.
 * A sequence has the type ONNX_FX_SEQUENCE and rank 1, and `data` points to `shape[0]` tensors.
 * An optional without a value has the type ONNX_FX_ABSENT. */
typedef struct {
    int32_t type, rank;
    const int64_t *shape;
    const void *data;
} onnx_fx_value;

/* An input or an output. For a sequence, the type and the shape are those of its tensors. */
typedef struct {
    const char *name;
    int32_t type, rank;   /* the rank is -1 if it is not known */
    const int64_t *shape; /* a free axis has the size -1 */
    int32_t is_sequence, is_optional;
} onnx_fx_port;
#endif

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct NAME_model NAME_model;
typedef struct NAME_runner NAME_runner;

/* Checks the processor, and reads and checks the file of weights. */
onnx_fx_status NAME_open(const char *weights, NAME_model **model);
/* Free the model's runners first. */
void NAME_close(NAME_model *model);

/* The inputs and the outputs, in order. They last as long as the model. */
const onnx_fx_port *NAME_inputs(const NAME_model *model, int *count);
const onnx_fx_port *NAME_outputs(const NAME_model *model, int *count);

/* A runner holds the memory of runs, and keeps it for the next. Each run uses up to `threads`. */
onnx_fx_status NAME_new_runner(const NAME_model *model, int threads, NAME_runner **runner);
void NAME_free_runner(NAME_runner *runner);

/* Takes one value for each input, which it only reads, and gives one for each output. The results
 * belong to the runner. They last until its next run has succeeded, and so may be that run's inputs. */
onnx_fx_status NAME_run(NAME_runner *runner, const onnx_fx_value *inputs, int count, const onnx_fx_value **results);

/* Stops the runner's run, or else its next one. Any thread and any signal handler may call it.
 * A run looks twenty times a second, after each step of a loop and each large layer. */
void NAME_cancel(NAME_runner *runner);

/* Why this thread's last call failed. */
const char *NAME_error(void);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
