// An epilogue without a product, copies, and means. The tensors are seen as [batch, rows, columns].

static int elementwise_task(const Plan *p, const Call *call, float *scratch, int64_t task) {
    const int64_t column = take(&task, p->columns, p->block_columns), row = take(&task, p->rows, p->block_rows);
    const int64_t columns = MIN(p->block_columns, p->columns - column), rows = MIN(p->block_rows, p->rows - row);
    const float *x = call->x + task * p->batch_stride + row * p->row_stride + column * p->column_stride;
    const Rows result = {call->y + task * p->result_batch_stride + row * p->result_row_stride + column, p->result_row_stride};
    Rows from = {(float *)x, p->row_stride};
    if (call->steps->kind == END) {
        stage(result.start, result.pitch, x, rows, p->row_stride, columns, p->column_stride);
        return DONE;
    }
    if (p->column_stride != 1 || call->steps[1].kind != END) {  // only a single step leaves its input as it is
        from = (Rows){scratch, columns};
        stage(scratch, columns, x, rows, p->row_stride, columns, p->column_stride);
    }
    finish(result, from, rows, columns, call, task, row, column);
    return DONE;
}

KERNEL(elementwise, elementwise_task(p, call, scratch, task))

// Runs of this length are summed as floats, and the runs as doubles.
enum { RUN = 64 * GROUP };

static int means_task(const Plan *p, const Call *call, int64_t task) {
    const int64_t first = take(&task, p->rows, p->block_rows), end = MIN(first + p->block_rows, p->rows);
    for (int64_t row = first; row < end; row++) {
        const float *x = call->x + row * p->row_stride;
        double total = 0;
        for (int64_t i = 0; i < p->columns;) {
            const int64_t stop = MIN(i + RUN, p->columns);
            Floats sums[4] = {0};
            for (; i + GROUP <= stop; i += GROUP) EACH sums[j] += load(x + i + j * LANES);
            for (; i < stop; i += LANES) sums[0] += load_some(x + i, stop - i);
            total += sum_of(sums[0] + sums[1] + (sums[2] + sums[3]));
        }
        call->y[row] = total / p->columns;
    }
    return DONE;
}

KERNEL(means, means_task(p, call, task))
