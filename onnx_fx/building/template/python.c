// `Session.run`, on NumPy's arrays. Python hands over the functions of its stable interface, so the
// library neither needs Python's headers nor links to it.

typedef void Object;
typedef struct {
    void *data, *owner;
    ssize_t bytes, item_bytes;
    int is_read_only, rank;
    char *format;
    ssize_t *shape, *strides, *offsets;
    void *internal;
} Buffer;
enum { WITH_SHAPE = 8 };  // which also asks for contiguous elements

// In the order of `_FUNCTIONS` in __init__.py.
typedef struct {
    void *(*release)(void);
    void (*acquire)(void *);
    int (*check_signals)(void);
    Object *(*raised)(void);
    int (*get_buffer)(Object *, Buffer *, int flags);
    void (*release_buffer)(Buffer *);
    Object *(*new_list)(ssize_t), *(*new_tuple)(ssize_t), *(*new_integer)(ssize_t);
    ssize_t (*list_size)(Object *);
    Object *(*list_item)(Object *, ssize_t);
    int (*set_list_item)(Object *, ssize_t, Object *), (*set_tuple_item)(Object *, ssize_t, Object *);
    Object *(*call)(Object *, ...), *(*attribute)(Object *, const char *);
    int (*is_true)(Object *);
    void (*keep)(Object *), (*drop)(Object *);
    Object *none, *empty, *dtypes;  // the last is a list, by the numbers of the types
} Python;

typedef struct {
    Host host;
    const Python *python;
    Object *options, *outputs;
    void *thread;  // its state, while the interpreter is let go
} Call;

// Put a new array into a list, and return its memory.
static void *add_array(const Python *py, Object *list, int64_t position, const onnx_fx_value *x) {
    Object *shape = py->new_tuple(x->rank);
    if (!shape) return NULL;
    for (int i = 0; i < x->rank; i++) py->set_tuple_item(shape, i, py->new_integer(x->shape[i]));
    Object *array = py->raised() ? NULL : py->call(py->empty, shape, py->list_item(py->dtypes, x->type), NULL);
    py->drop(shape);
    Buffer buffer;
    if (!array || py->set_list_item(list, position, array) || py->get_buffer(array, &buffer, 0)) return NULL;
    void *memory = buffer.data;
    py->release_buffer(&buffer);
    return memory;
}

static void *allocate_array(NAME_runner *runner, int output, const onnx_fx_value *x) {
    Call *call = (Call *)runner->host;
    call->python->acquire(call->thread);
    void *memory = add_array(call->python, call->outputs, output, x);
    call->thread = call->python->release();
    return memory;
}

static int is_terminated(const Call *call) {
    const Python *py = call->python;
    if (call->options == py->none) return 0;
    Object *wish = py->attribute(call->options, "terminate");
    const int answer = !wish || py->is_true(wish);
    py->drop(wish);
    return answer;
}

static int is_interrupted_in_python(NAME_runner *runner) {
    Call *call = (Call *)runner->host;
    call->python->acquire(call->thread);
    const int answer = call->python->check_signals() || is_terminated(call);
    call->thread = call->python->release();
    return answer;
}

// Tensors are in the list already. Returns whether all went well.
static int add_output(const Python *py, Object *outputs, int position, const onnx_fx_value *x) {
    if (x->type == ONNX_FX_ABSENT) return py->keep(py->none), !py->set_list_item(outputs, position, py->none);
    if (x->type != ONNX_FX_SEQUENCE) return 1;
    Object *list = py->new_list(x->shape[0]);
    if (!list || py->set_list_item(outputs, position, list)) return 0;
    for (int64_t i = 0; i < x->shape[0]; i++) {
        const onnx_fx_value *item = (const onnx_fx_value *)x->data + i;
        void *memory = add_array(py, list, i, item);
        if (!memory) return 0;
        memcpy(memory, item->data, bytes_of(item));
    }
    return 1;
}

// Each input is a contiguous array of its port's type, a list of such, or None. Returns the list of
// the outputs, or the status, or null if Python has raised an exception.
__attribute__((visibility("default"))) Object *NAME_run_in_python(const Python *py, NAME_runner *runner, Object *given, Object *options) {
    const int count = description.input_count;
    const onnx_fx_port *ports = runner->model->ports;
    onnx_fx_value inputs[count + 1];
    int64_t lengths[count + 1], total = 0, taken = 0;
    for (int i = 0; i < count; i++) {
        Object *x = py->list_item(given, i);
        total += lengths[i] = x == py->none ? 0 : ports[i].is_sequence ? py->list_size(x) : 1;
    }
    Buffer *buffers = malloc(total * (sizeof(Buffer) + sizeof(onnx_fx_value)) + 1);
    if (!buffers) return py->new_integer(no_memory());
    onnx_fx_value *tensors = (onnx_fx_value *)(buffers + total);
    Call call = {{allocate_array, is_interrupted_in_python}, py, options, py->new_list(description.output_count), NULL};
    onnx_fx_status status = ONNX_FX_OK;
    if (!call.outputs) goto end;
    for (int i = 0; i < count; i++) {
        Object *x = py->list_item(given, i);
        inputs[i] = (onnx_fx_value){x == py->none ? ONNX_FX_ABSENT : ONNX_FX_SEQUENCE, 1, lengths + i, tensors + taken};
        for (int64_t j = 0; j < lengths[i]; j++, taken++) {
            Buffer *buffer = buffers + taken;
            if (py->get_buffer(ports[i].is_sequence ? py->list_item(x, j) : x, buffer, WITH_SHAPE)) goto end;
            tensors[taken] = (onnx_fx_value){ports[i].type, buffer->rank, (const int64_t *)buffer->shape, buffer->data};
            if (!ports[i].is_sequence) inputs[i] = tensors[taken];
        }
    }
    if (is_terminated(&call)) NAME_cancel(runner);
    const onnx_fx_value *outputs;
    runner->host = &call.host, call.thread = py->release();
    status = NAME_run(runner, inputs, count, &outputs);
    py->acquire(call.thread), runner->host = NULL, runner->is_cancelled = 0;
    for (int i = 0; !status && i < description.output_count && add_output(py, call.outputs, i, outputs + i); i++) {}
end:
    while (taken) py->release_buffer(buffers + --taken);
    free(buffers);
    if (!status && !py->raised()) return call.outputs;
    py->drop(call.outputs);
    return py->raised() ? NULL : py->new_integer(status);
}
