/* In place of libcuda.so.1: the calls that `driver.Device` makes, checked and written to stdout. */
#include <cuda.h>
#include <stdio.h>
#include <string.h>

static int depth;
#define IN_CONTEXT (depth == 1 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT)
#define SAY(...) (printf(__VA_ARGS__), fflush(stdout))

CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = 100 + ordinal, CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return depth += context == (void*)101, IN_CONTEXT; }
CUresult cuCtxPopCurrent(CUcontext* context) { return depth--, CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return *context = (CUcontext)(size_t)device, CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice device) {
  *value = name == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR            ? 8
           : name == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR          ? 6
           : name == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT              ? 84
           : name == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? 101376
                                                                           : -1;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return SAY("load %.3s\n", (const char*)image + 1), *module = (void*)7, IN_CONTEXT;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return SAY("find %p %s\n", module, name), *function = (void*)8, IN_CONTEXT;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute name, int value) {
  if (name == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) SAY("allow %p %d\n", function, value);
  return IN_CONTEXT;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute name, CUfunction function) {
  static int loads; /* the second kernel spills */
  return *value = name == CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES ? 4900 * loads++ : -1, IN_CONTEXT;
}

CUresult cuModuleUnload(CUmodule module) { return SAY("unload %p\n", module), IN_CONTEXT; }

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned u,
                        unsigned v, unsigned w, unsigned shared, CUstream stream,
                        void** parameters, void** extra) {
  long long* words = parameters[0];
  if (!x || extra) return CUDA_ERROR_INVALID_VALUE;
  SAY("launch %p %ux%ux%u %ux%ux%u %u %p %lld %.1f\n", function, x, y, z, u, v, w, shared, stream,
      words[0], *(float*)words[1]);
  return IN_CONTEXT;
}

CUresult cuGetProcAddress(const char* name, void** found, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult* status) {
#define OFFER(function) if (!strcmp(name, #function)) *found = function;
  *found = 0;
  OFFER(cuInit) OFFER(cuDeviceGet) OFFER(cuCtxPushCurrent) OFFER(cuCtxPopCurrent)
  OFFER(cuDevicePrimaryCtxRetain) OFFER(cuDeviceGetAttribute) OFFER(cuModuleLoadData)
  OFFER(cuModuleGetFunction) OFFER(cuFuncSetAttribute) OFFER(cuLaunchKernel)
  OFFER(cuFuncGetAttribute) OFFER(cuModuleUnload)
  return CUDA_SUCCESS;
}
