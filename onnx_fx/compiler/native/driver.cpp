// Repeats compiled steps. It knows tensors only as the opaque handles of torch's stable C interface.
#include <Python.h>

#include <cstdint>
#include <vector>

namespace {

using Handle = void*;

struct Torch {
  int32_t (*new_handle)(Handle, Handle*);
  int32_t (*delete_handle)(Handle);
  int32_t (*item_bool)(Handle, bool*);
  int32_t (*box_int64)(int64_t, Handle*);
  int32_t (*data_ptr)(Handle, void**);
};

// An input or output is a position in the table. Input ~k is the k-th number, and output -1 is the
// condition. The entry takes over the handles of its inputs.
struct Kernel {
  void (*entry)(Handle*, Handle*);
  int64_t input_count;
  const int64_t* inputs;
  int64_t output_count;
  const int64_t* outputs;
};

// Inductor takes an integer as a tensor. One for each number serves all steps.
class Boxes {
 public:
  Boxes(const Torch& torch, int64_t count) : torch_(torch), handles_(count), values_(count) {}

  ~Boxes() {
    for (Handle handle : handles_) {
      if (handle) torch_.delete_handle(handle);
    }
  }

  Handle holding(int64_t index, int64_t value) {
    if (!handles_[index]) {
      torch_.box_int64(0, &handles_[index]);
      torch_.data_ptr(handles_[index], &values_[index]);
    }
    *static_cast<int64_t*>(values_[index]) = value;
    return handles_[index];
  }

 private:
  const Torch& torch_;
  std::vector<Handle> handles_;
  std::vector<void*> values_;
};

}  // namespace

// Step i runs kernels[choices[i]] with the numbers first + i * growth. `capsules` is the table of
// tensors, and receives the final state. Returns the steps done, negated if the condition stopped
// them, or 0 if one failed.
extern "C" int64_t run_steps(const Torch* torch, const Kernel* const* kernels,
                             const uint8_t* choices, int64_t steps, PyObject* capsules,
                             const int64_t* first, const int64_t* growth, int64_t number_count) {
  std::vector<Handle> table(PyList_Size(capsules));
  for (size_t k = 0; k < table.size(); ++k) {
    table[k] = PyCapsule_GetPointer(PyList_GetItem(capsules, k), nullptr);
  }
  Boxes boxes(*torch, number_count);
  std::vector<Handle> inputs(table.size() + number_count), outputs(table.size() + 1);
  int64_t done = 0;
  bool go_on = true;
  try {
    for (; done < steps && go_on; ++done) {
      const Kernel& kernel = *kernels[choices[done]];
      for (int64_t k = 0; k < kernel.input_count; ++k) {
        const int64_t at = kernel.inputs[k];
        Handle input = at >= 0 ? table[at] : boxes.holding(~at, first[~at] + done * growth[~at]);
        torch->new_handle(input, &inputs[k]);
      }
      kernel.entry(inputs.data(), outputs.data());
      for (int64_t k = 0; k < kernel.output_count; ++k) {
        const int64_t at = kernel.outputs[k];
        if (at < 0) {
          const bool failed = torch->item_bool(outputs[k], &go_on);
          torch->delete_handle(outputs[k]);
          if (failed) throw 0;
        } else {
          torch->delete_handle(table[at]);
          table[at] = outputs[k];
        }
      }
    }
  } catch (...) {
    PyErr_Clear();
    done = 0;
  }
  for (size_t k = 0; k < table.size(); ++k) {
    PyCapsule_SetPointer(PyList_GetItem(capsules, k), table[k]);
  }
  return go_on ? done : -done;
}
