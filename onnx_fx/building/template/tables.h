// How model.c describes a model to runtime.c. A text is the place in the file of weights that has it.

typedef enum { ABSENT, TENSOR, EMPTY, STACKED, RAGGED } Form;

// How a program takes an input. A size of `-1 - i` stands for the program's number `i`.
// A stacked sequence is one tensor. A ragged one is a vector of all elements and a table, whose
// rows have the start and the sizes of each tensor; `sizes` then has the lengths of the two.
typedef struct {
    Form form;
    int rank, is_written;  // the rank is that of a sequence's tensors
    const int64_t *sizes;
} Input;

// A sequence has the form RAGGED, and is made of `pieces` pairs of results.
typedef struct {
    Form form;
    int pieces;
} Output;

// `word` is where the program reports the result, or -1 if its shape follows from the numbers.
typedef struct { int type, rank, word; } Result;
typedef struct { int64_t text, is_error; } Reason;

// Its arguments are the inputs' tensors, the weights, the results that it does not report, and the numbers.
typedef struct {
    int64_t (*run)(const int64_t *call);
    void (*shapes)(const int64_t *numbers, int64_t *sizes);
    int64_t arena_bytes, number_count, least_number, weight_count, result_count;
    const Input *inputs;
    const int64_t *weights;
    const Result *results;
    const Output *outputs;
    const Reason *reasons;
} Program;

typedef struct {
    int64_t name;
    onnx_fx_port port;
} Port;

typedef struct {
    uint64_t bytes, checksum;
    int input_count, output_count, program_count;
    const Port *ports;
    const Program *programs;  // the first one that fits a call, and does not stop on an assumption, serves it
} Description;

extern const Description description;
