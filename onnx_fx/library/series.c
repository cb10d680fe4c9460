// Call kernels one after another. A row of the table has its length, the kernel, its plan, its threads
// and its `Call`. Each word stands for itself plus the entry of `bases` that `slots` names for it.
#include <stdint.h>

typedef int Kernel(const void *plan, const void *call, int threads);

int series(const int64_t *table, const int32_t *slots, const int64_t *bases) {
    for (int64_t length; (length = *table); table += length, slots += length) {
        int64_t row[length];
        for (int64_t i = 0; i < length; i++) row[i] = table[i] + bases[slots[i]];
        if (((Kernel *)row[1])((void *)row[2], row + 4, row[3])) return 1;
    }
    return 0;
}
