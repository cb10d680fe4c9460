// The part of torch's stable C interface that a fully fused CPU step uses, on bare memory.
//
// Such a step needs only addresses, yet making and dropping real tensors takes it many times as long
// as its arithmetic. A kernel that is loaded as a dependency of this library binds to these
// functions and not to torch's.
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace {

constexpr uintptr_t kAlignment = 64;

struct Memory {
  char* data;
  int64_t item_size;
  int64_t references;
  Memory* base;  // of a view
};

// The data, if there is any, follows the record in one allocation.
int32_t create(char* data, int64_t item_size, Memory* base, int64_t bytes, Memory** result) {
  auto* memory = static_cast<Memory*>(malloc(sizeof(Memory) + (data ? 0 : bytes + kAlignment)));
  if (!memory) return 1;
  const uintptr_t own = (reinterpret_cast<uintptr_t>(memory + 1) + kAlignment - 1) & -kAlignment;
  *memory = {data ? data : reinterpret_cast<char*>(own), item_size, 1, base};
  if (base) ++base->references;
  *result = memory;
  return 0;
}

template <typename T>
int32_t item(const Memory* memory, T* result) {
  if (memory->item_size != sizeof(T)) return 1;
  memcpy(result, memory->data, sizeof(T));
  return 0;
}

}  // namespace

extern "C" {

size_t aoti_torch_dtype_element_size(int32_t dtype);

int32_t aoti_torch_empty_strided(int64_t rank, const int64_t* sizes, const int64_t* strides,
                                 int32_t dtype, int32_t, int32_t, Memory** result) {
  int64_t elements = 1;
  for (int64_t axis = 0; axis < rank; ++axis) {
    if (sizes[axis] < 0) return 1;
    if (sizes[axis] > 0) elements += (sizes[axis] - 1) * strides[axis];
  }
  const int64_t item_size = aoti_torch_dtype_element_size(dtype);
  return create(nullptr, item_size, nullptr, elements * item_size, result);
}

int32_t aoti_torch__reinterpret_tensor(Memory* memory, int64_t, const int64_t*, const int64_t*,
                                       int64_t offset, Memory** result) {
  return create(memory->data + offset * memory->item_size, memory->item_size, memory, 0, result);
}

int32_t aoti_torch_new_tensor_handle(Memory* memory, Memory** result) {
  ++memory->references;
  *result = memory;
  return 0;
}

int32_t aoti_torch_assign_tensors_out(Memory* memory, Memory** result) {
  return aoti_torch_new_tensor_handle(memory, result);
}

int32_t aoti_torch_delete_tensor_object(Memory* memory) {
  while (memory && --memory->references == 0) {
    Memory* base = memory->base;
    free(memory);
    memory = base;
  }
  return 0;
}

int32_t aoti_torch_get_data_ptr(const Memory* memory, void** result) {
  *result = memory->data;
  return 0;
}

int32_t aoti_torch_scalar_to_tensor_int64(int64_t value, Memory** result) {
  if (create(nullptr, sizeof value, nullptr, sizeof value, result)) return 1;
  memcpy((*result)->data, &value, sizeof value);
  return 0;
}

int32_t aoti_torch_item_bool(const Memory* memory, bool* result) { return item(memory, result); }
int32_t aoti_torch_item_int32(const Memory* memory, int32_t* result) { return item(memory, result); }
int32_t aoti_torch_item_int64(const Memory* memory, int64_t* result) { return item(memory, result); }

void* unlock_no_thread_() { return nullptr; }
void unlock_no_thread_end(void*) {}

// Turns the addresses in the table into handles.
void open_table(void** table, const int64_t* item_sizes, int64_t count) {
  for (int64_t k = 0; k < count; ++k) {
    create(static_cast<char*>(table[k]), item_sizes[k], nullptr, 0,
           reinterpret_cast<Memory**>(&table[k]));
  }
}

// Drops the handles, after copying out some: each of `copies` is a position, an address and a size.
void close_table(Memory** table, int64_t count, const int64_t (*copies)[3], int64_t copy_count) {
  for (int64_t k = 0; k < copy_count; ++k) {
    const auto [position, address, bytes] = copies[k];
    if (bytes) memcpy(reinterpret_cast<void*>(address), table[position]->data, bytes);
  }
  for (int64_t k = 0; k < count; ++k) aoti_torch_delete_tensor_object(table[k]);
}

}  // extern "C"
