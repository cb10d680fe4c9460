// Repeats compiled steps. It knows tensors only as the opaque handles of torch's stable C interface.
#include <cstdint>
#include <vector>

namespace {

using Handle = void*;

struct Tensors {
  int32_t (*new_handle)(Handle, Handle*);
  int32_t (*delete_handle)(Handle);
  int32_t (*item_bool)(Handle, bool*);
  int32_t (*box_int64)(int64_t, Handle*);
  int32_t (*data_ptr)(Handle, void**);
};

// An input or output is a position in the table. Input ~k is the k-th number. Output -1 is the
// condition, and -2 a row that fits no buffer. The entry takes over the handles of its inputs.
struct Kernel {
  void (*entry)(Handle*, Handle*);
  int64_t input_count;
  const int64_t* inputs;
  int64_t output_count;
  const int64_t* outputs;
};

// Step i runs kernels[choices[i]] with the numbers first + i * growth.
struct Program {
  const Tensors* tensors;
  const Kernel* const* kernels;
  const uint8_t* choices;
  int64_t steps;
  const int64_t* first;
  const int64_t* growth;
  int64_t number_count;
};

// Inductor takes an integer as a tensor. One for each number serves all steps.
class Boxes {
 public:
  explicit Boxes(const Program& program)
      : program_(program), handles_(program.number_count), values_(program.number_count) {}

  ~Boxes() {
    for (Handle handle : handles_) {
      if (handle) program_.tensors->delete_handle(handle);
    }
  }

  Handle at_step(int64_t index, int64_t step) {
    if (!handles_[index]) {
      program_.tensors->box_int64(0, &handles_[index]);
      program_.tensors->data_ptr(handles_[index], &values_[index]);
    }
    *static_cast<int64_t*>(values_[index]) = program_.first[index] + step * program_.growth[index];
    return handles_[index];
  }

 private:
  const Program& program_;
  std::vector<Handle> handles_;
  std::vector<void*> values_;
};

}  // namespace

// The table receives the final state, and `loose` the rows that fit no buffer. Returns the steps
// done, negated if the condition stopped them, or 0 if one failed.
extern "C" int64_t run_steps(const Program* program, Handle* table, int64_t table_size,
                             Handle* loose) try {
  const Tensors& tensors = *program->tensors;
  Boxes boxes(*program);
  std::vector<Handle> inputs(table_size + program->number_count), outputs;
  int64_t done = 0;
  bool go_on = true, failed = false;
  for (; done < program->steps && go_on && !failed; ++done) {
    const Kernel& kernel = *program->kernels[program->choices[done]];
    for (int64_t k = 0; k < kernel.input_count; ++k) {
      const int64_t at = kernel.inputs[k];
      tensors.new_handle(at >= 0 ? table[at] : boxes.at_step(~at, done), &inputs[k]);
    }
    outputs.resize(kernel.output_count);
    kernel.entry(inputs.data(), outputs.data());
    for (int64_t k = 0; k < kernel.output_count; ++k) {
      const int64_t at = kernel.outputs[k];
      if (at >= 0) {
        tensors.delete_handle(table[at]);
        table[at] = outputs[k];
      } else if (at == -1) {
        failed = tensors.item_bool(outputs[k], &go_on);
        tensors.delete_handle(outputs[k]);
      } else {
        *loose++ = outputs[k];
      }
    }
  }
  return failed ? 0 : go_on ? done : -done;
} catch (...) {
  return 0;
}
