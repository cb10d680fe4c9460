// What the kernels that slide a window over NCHW images are given. Their result is
// [batch, filters, pixels]. No size is 0, and the rows of the images are contiguous.
#pragma once
#include "tiles.h"

typedef struct {
    int64_t kernel, stride, dilation, before, after, result;
} Axis;

typedef struct {
    float *y;
    TENSOR(const float, 4) x;
#if !POOLS
    TENSOR(const float, 4) w;  // contiguous
#endif
    Axis down, across;
} Arguments;
