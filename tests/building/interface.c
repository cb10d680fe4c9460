// The C interface, on the two models of test_c.py.
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>
#include "counter.h"
#include "lookup.h"

#define TENSOR(type, c_type, rank, shape, ...) ((onnx_fx_value){ONNX_FX_##type, rank, shape, (c_type[]){__VA_ARGS__}})
#define SHAPE(...) (int64_t[]){__VA_ARGS__}
#define INTEGER(n) TENSOR(INT64, int64_t, 0, NULL, n)
#define FAILS(call, status, text) assert((call) == ONNX_FX_##status && strstr(lookup_error(), text))

static const onnx_fx_value *results;

static void bad_calls(void) {
    lookup_model *model;
    lookup_runner *runner;
    FAILS(lookup_open("nowhere", &model), BAD_WEIGHTS, "cannot open nowhere");
    FAILS(lookup_open("counter/weights.bin", &model), BAD_WEIGHTS, "another build");
    FAILS(lookup_open(NULL, &model), BAD_ARGUMENT, "null");
    assert(!lookup_open("lookup/weights.bin", &model));
    FAILS(lookup_new_runner(model, 0, &runner), BAD_ARGUMENT, "thread");
    assert(!lookup_new_runner(model, 1 << 30, &runner));

    int count;
    const onnx_fx_port *port = lookup_inputs(model, &count);
    assert(count == 2 && !strcmp(port->name, "rows") && port->type == ONNX_FX_INT64);
    assert(port->rank == 2 && port->shape[0] == -1 && port->shape[1] == 2);
    assert(!strcmp(lookup_outputs(model, &count)[1].name, "filled") && count == 2);

    const onnx_fx_value rows = TENSOR(INT64, int64_t, 2, SHAPE(1, 2), 2, 0);
#define RUN(x, size) lookup_run(runner, (onnx_fx_value[]){x, TENSOR(INT64, int64_t, 1, SHAPE(2), size, size)}, 2, &results)
    assert(!RUN(rows, 3) && ((float *)results->data)[0] == 30 && results[1].shape[1] == 3);
    FAILS(lookup_run(runner, &rows, 1, &results), BAD_ARGUMENT, "takes 2 inputs");
    FAILS(lookup_run(runner, NULL, 2, &results), BAD_ARGUMENT, "null");
    FAILS(RUN(TENSOR(FLOAT, float, 2, SHAPE(1, 2), 2, 0), 1), BAD_ARGUMENT, "'rows' must have the type");
    FAILS(RUN(TENSOR(INT64, int64_t, 1, SHAPE(2), 2, 0), 1), BAD_ARGUMENT, "must have rank 2");
    FAILS(RUN(TENSOR(INT64, int64_t, 2, SHAPE(2, 1), 2, 0), 1), BAD_ARGUMENT, "size 2 on axis 1");
    FAILS(RUN(TENSOR(INT64, int64_t, 2, SHAPE(-1, 2), 2, 0), 1), BAD_ARGUMENT, "size -1");
    FAILS(RUN(TENSOR(INT64, int64_t, 2, SHAPE(INT64_MAX, 2), 2, 0), 1), BAD_ARGUMENT, "on axis 0");
    FAILS(RUN(TENSOR(INT64, int64_t, 2, NULL, 2, 0), 1), BAD_ARGUMENT, "no valid shape");
    FAILS(RUN(((onnx_fx_value){ONNX_FX_INT64, 2, SHAPE(1, 2), NULL}), 1), BAD_ARGUMENT, "no data");
    FAILS(RUN(TENSOR(INT64, int64_t, 2, SHAPE(1, 2), 3, 0), 1), FAILED, "Gather");
    FAILS(RUN(rows, -1), FAILED, "negative");
    FAILS(RUN(rows, 1 << 28), OUT_OF_MEMORY, "memory");
#ifndef SANITISED  // the sanitisers reserve terabytes
    struct rlimit usual, low;
    getrlimit(RLIMIT_AS, &usual), low = usual, low.rlim_cur = 1 << 30;
    setrlimit(RLIMIT_AS, &low);
    FAILS(RUN(rows, 1 << 15), OUT_OF_MEMORY, "memory");
    setrlimit(RLIMIT_AS, &usual);
#endif
    assert(((float *)results->data)[0] == 30);
    assert(!RUN(rows, 2) && ((float *)results[1].data)[3] == 7);
    lookup_free_runner(runner), lookup_close(model);
}

static void *cancel_soon(void *runner) {
    usleep(20000);
    counter_cancel(runner);
    return NULL;
}

static void long_calls(void) {
    counter_model *model;
    counter_runner *runner;
    assert(!counter_open("counter/weights.bin", &model) && !counter_new_runner(model, 1, &runner));
    onnx_fx_value inputs[] = {INTEGER(INT64_MAX), TENSOR(FLOAT, float, 1, SHAPE(2), 0, 10)};
    pthread_t thread;
    pthread_create(&thread, NULL, cancel_soon, runner);
    assert(counter_run(runner, inputs, 2, &results) == ONNX_FX_CANCELLED);
    pthread_join(thread, NULL);

    inputs[0] = INTEGER(3);
    counter_cancel(runner);
    assert(counter_run(runner, inputs, 2, &results) == ONNX_FX_CANCELLED);
    for (int i = 0; i < 5; i++, inputs[1] = *results) assert(!counter_run(runner, inputs, 2, &results));
    assert(((float *)results->data)[1] == 25);
    counter_free_runner(runner), counter_close(model);
}

int main(void) {
    bad_calls(), long_calls();
    puts("done");
}
