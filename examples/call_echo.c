// Calls the library that build_loop.py builds.
#include <stdio.h>
#include "echo.h"

enum { STEPS = 10, SYMBOLS = 8, WIDTH = 16, DELAY = 2 };

int main(void) {
    const int symbols[STEPS] = {3, 1, 4, 1, 5, 7, 2, 6, 0, 0};
    float x[STEPS][SYMBOLS] = {0}, zeros[WIDTH] = {0};
    for (int t = 0; t < STEPS; t++) x[t][symbols[t]] = 1;
    const onnx_fx_value state = {ONNX_FX_FLOAT, 2, (int64_t[]){1, WIDTH}, zeros};
    const onnx_fx_value inputs[] = {{ONNX_FX_FLOAT, 3, (int64_t[]){STEPS, 1, SYMBOLS}, x}, state, state};

    echo_model *model;
    echo_runner *runner;
    const onnx_fx_value *results;
    if (echo_open("echo/weights.bin", &model) || echo_new_runner(model, 1, &runner)
        || echo_run(runner, inputs, 3, &results)) {
        fprintf(stderr, "%s\n", echo_error());
        return 1;
    }

    printf("From C:");
    for (int t = DELAY; t < results[0].shape[0]; t++) {
        const float *scores = (const float *)results[0].data + t * WIDTH;
        int best = 0;
        for (int i = 1; i < SYMBOLS; i++) best = scores[i] > scores[best] ? i : best;
        printf(" %d", best);
    }
    printf("\n");
    echo_free_runner(runner);
    echo_close(model);
}
