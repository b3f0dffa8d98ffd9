/* The part of NVIDIA's driver API that a library uses. The driver is opened at run time, so that a program
 * starts on a machine without one. Handles are pointers, and a device's addresses are 64-bit integers. */
#pragma once

enum {
  MB_CUDA_OUT_OF_MEMORY = 2,
  MB_CUDA_STUB_LIBRARY = 34,
  MB_CUDA_NO_DEVICE = 100,
  MB_CUDA_NO_BINARY_FOR_GPU = 209,
  MB_CUDA_UNSUPPORTED_PTX_VERSION = 222,
  MB_CUDA_CAPABILITY_MAJOR = 75,
  MB_CUDA_CAPABILITY_MINOR = 76,
  MB_CUDA_STREAM_NON_BLOCKING = 1,
  MB_CUDA_EVENT_DISABLE_TIMING = 2,
  MB_CUDA_CAPTURE_THREAD_LOCAL = 1,
  /* A cubin loads with any driver of its compiler's major version, or of a later one. */
  MB_CUDA_OLDEST_DRIVER = 12000
};

#define MB_DRIVER_FILE "libcuda.so.1"
#define MB_DRIVER_FUNCTIONS(X) \
  X(cuDriverGetVersion, (int *version)) \
  X(cuInit, (unsigned flags)) \
  X(cuDeviceGet, (int *device, int ordinal)) \
  X(cuDeviceGetAttribute, (int *value, int attribute, int device)) \
  X(cuDevicePrimaryCtxRetain, (void **context, int device)) \
  X(cuDevicePrimaryCtxRelease_v2, (int device)) \
  X(cuCtxGetDevice, (int *device)) \
  X(cuCtxPushCurrent_v2, (void *context)) \
  X(cuCtxPopCurrent_v2, (void **context)) \
  X(cuModuleLoadData, (void **module, const void *image)) \
  X(cuModuleGetFunction, (void **function, void *module, const char *name)) \
  X(cuModuleUnload, (void *module)) \
  X(cuMemAlloc_v2, (uint64_t *address, size_t bytes)) \
  X(cuMemFree_v2, (uint64_t address)) \
  X(cuMemcpyHtoDAsync_v2, (uint64_t to, const void *from, size_t bytes, void *stream)) \
  X(cuMemcpyDtoHAsync_v2, (void *to, uint64_t from, size_t bytes, void *stream)) \
  X(cuMemsetD8Async, (uint64_t address, unsigned char value, size_t bytes, void *stream)) \
  X(cuStreamCreate, (void **stream, unsigned flags)) \
  X(cuStreamSynchronize, (void *stream)) \
  X(cuStreamWaitEvent, (void *stream, void *event, unsigned flags)) \
  X(cuStreamDestroy_v2, (void *stream)) \
  X(cuEventCreate, (void **event, unsigned flags)) \
  X(cuEventRecord, (void *event, void *stream)) \
  X(cuEventSynchronize, (void *event)) \
  X(cuEventDestroy_v2, (void *event)) \
  X(cuLaunchKernel, (void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, \
                     unsigned block_y, unsigned block_z, unsigned shared_bytes, void *stream, void **arguments, \
                     void **extra)) \
  X(cuStreamBeginCapture_v2, (void *stream, int mode)) \
  X(cuStreamEndCapture, (void *stream, void **graph)) \
  X(cuGraphInstantiateWithFlags, (void **executable, void *graph, unsigned long long flags)) \
  X(cuGraphLaunch, (void *executable, void *stream)) \
  X(cuGraphDestroy, (void *graph)) \
  X(cuGraphExecDestroy, (void *executable))

typedef struct {
#define MB_MEMBER(name, parameters) int(*name) parameters;
  MB_DRIVER_FUNCTIONS(MB_MEMBER)
} mb_driver;

static int mb_code_for(int result) {
  switch (result) {
  case 0: return MB_CODE(OK);
  case MB_CUDA_OUT_OF_MEMORY: return MB_CODE(ERROR_GPU_MEMORY);
  case MB_CUDA_STUB_LIBRARY:
  case MB_CUDA_NO_DEVICE: return MB_CODE(ERROR_NO_GPU);
  case MB_CUDA_UNSUPPORTED_PTX_VERSION: return MB_CODE(ERROR_OLD_DRIVER);
  default: return MB_CODE(ERROR_DRIVER) + result;
  }
}

/* The driver has threads of its own, and so is never unloaded. */
static int mb_open_driver(mb_driver *driver) {
  void *library = dlopen(MB_DRIVER_FILE, RTLD_NOW | RTLD_LOCAL);
  if (!library) return MB_CODE(ERROR_NO_GPU);
#define MB_FIND(name, parameters) \
  if (!(driver->name = (int(*) parameters)dlsym(library, #name))) return MB_CODE(ERROR_OLD_DRIVER);
  MB_DRIVER_FUNCTIONS(MB_FIND)
  int version = 0, result = driver->cuInit(0);
  if (result || (result = driver->cuDriverGetVersion(&version))) return mb_code_for(result);
  return version < MB_CUDA_OLDEST_DRIVER ? MB_CODE(ERROR_OLD_DRIVER) : 0;
}

static const char *mb_driver_error(int result) {
  void *library = dlopen(MB_DRIVER_FILE, RTLD_NOW | RTLD_LOCAL);
  int (*describe)(int, const char **) = library ? (int (*)(int, const char **))dlsym(library, "cuGetErrorString") : NULL;
  const char *text = NULL;
  return describe && !describe(result, &text) ? text : "NVIDIA's driver reported an error";
}

/* NULL for a code that libraries for a CPU have too. */
static const char *mb_gpu_error(int code) {
  switch (code) {
  case MB_CODE(ERROR_NO_GPU): return "the model needs an NVIDIA GPU and its driver, and this machine has none";
  case MB_CODE(ERROR_OLD_DRIVER):
    return "NVIDIA's driver is too old: the model needs one for CUDA 12, and for a GPU of a later generation than "
           MB_ARCHITECTURE_NAME " one for CUDA " MB_NVRTC_VERSION;
  case MB_CODE(ERROR_OLD_GPU): return "the GPU is too old: the model needs " MB_ARCHITECTURE_NAME " or later";
  case MB_CODE(ERROR_GPU_MEMORY): return "the GPU has not enough free memory";
  case MB_CODE(ERROR_GPU_ARENA): return "a model for a GPU takes no arena from its caller";
  case MB_CODE(ERROR_GPU_ALIGNMENT): return "a buffer in the GPU's memory is not aligned to 16 bytes";
  case MB_CODE(ERROR_FORKED): return "the model was opened before this process was forked, which CUDA does not survive";
  default: return code > MB_CODE(ERROR_DRIVER) ? mb_driver_error(code - MB_CODE(ERROR_DRIVER)) : NULL;
  }
}
