// Runs a built model named `model` on each set of inputs that it reads, and writes the results.
// A tensor is the words of its type, rank and sizes, and then its elements.
#include <stdio.h>
#include <stdlib.h>
#include "model.h"

static const char ITEM_BYTES[] = {
    [ONNX_FX_BOOL] = 1, [ONNX_FX_UINT8] = 1, [ONNX_FX_INT8] = 1, [ONNX_FX_INT16] = 2, [ONNX_FX_FLOAT16] = 2,
    [ONNX_FX_BFLOAT16] = 2, [ONNX_FX_FLOAT] = 4, [ONNX_FX_INT32] = 4, [ONNX_FX_INT64] = 8, [ONNX_FX_DOUBLE] = 8,
};

static size_t bytes_of(const onnx_fx_value *x) {
    size_t bytes = ITEM_BYTES[x->type];
    for (int i = 0; i < x->rank; i++) bytes *= x->shape[i];
    return bytes;
}

static void *taken(size_t bytes) {
    void *data = malloc(bytes);
    if (fread(data, 1, bytes, stdin) != bytes) exit(2);
    return data;
}

static void check(onnx_fx_status status) {
    if (status) fputs(model_error(), stderr), exit(1);
}

int main(void) {
    model_model *model;
    model_runner *runner;
    int inputs, outputs;
    check(model_open("weights.bin", &model));
    check(model_new_runner(model, 2, &runner));
    model_inputs(model, &inputs), model_outputs(model, &outputs);
    for (int64_t calls = *(int64_t *)taken(8); calls--;) {
        onnx_fx_value given[inputs + 1];
        const onnx_fx_value *results;
        for (onnx_fx_value *x = given; x < given + inputs; x++) {
            const int64_t *words = taken(16);
            *x = (onnx_fx_value){words[0], words[1], taken(8 * words[1])};
            x->data = taken(bytes_of(x));
        }
        check(model_run(runner, given, inputs, &results));
        for (const onnx_fx_value *y = results; y < results + outputs; y++) {
            fwrite((int64_t[]){y->type, y->rank}, 8, 2, stdout);
            fwrite(y->shape, 8, y->rank, stdout), fwrite(y->data, 1, bytes_of(y), stdout);
        }
    }
}
