// Makes the calls in inputs.h on THREADS threads that share one model. Each writes the elements of
// its results to a file of its own.
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include "model.h"
#include "inputs.h"

static model_model *model;

static void write_value(const onnx_fx_value *x, FILE *file) {
    int64_t count = x->type != ONNX_FX_ABSENT;
    for (int i = 0; i < x->rank; i++) count *= x->shape[i];
    if (x->type == ONNX_FX_SEQUENCE)
        for (int64_t i = 0; i < count; i++) write_value((const onnx_fx_value *)x->data + i, file);
    else if (count)
        fwrite(x->data, ITEM_BYTES[x->type], count, file);
}

static void *work(void *name) {
    FILE *file = fopen(name, "wb");
    model_runner *runner;
    int inputs, outputs;
    model_inputs(model, &inputs), model_outputs(model, &outputs);
    assert(!model_new_runner(model, 1, &runner));
    for (size_t call = 0; call < sizeof CALLS / sizeof *CALLS; call++) {
        const onnx_fx_value *results;
        if (model_run(runner, CALLS[call], inputs, &results)) fputs(model_error(), stderr);
        else for (int i = 0; i < outputs; i++) write_value(results + i, file);
    }
    model_free_runner(runner);
    fclose(file);
    return NULL;
}

int main(void) {
    char *names[] = {"results0", "results1", "results2"};
    pthread_t threads[THREADS];
    assert(!model_open("model/weights.bin", &model));
    for (int i = 1; i < THREADS; i++) pthread_create(threads + i, NULL, work, names[i]);
    work(names[0]);
    for (int i = 1; i < THREADS; i++) pthread_join(threads[i], NULL);
    model_close(model);
}
