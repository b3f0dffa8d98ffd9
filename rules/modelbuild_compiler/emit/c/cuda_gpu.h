/* One instance's hold on a GPU, and the two functions that routines call. It stands in for the pool of threads. */
#pragma once

#include "cuda_driver.h"

__asm__(MB_READ_ONLY "\n.balign 64\nmb_cubin:\n.incbin \"" MB_CUBIN_FILE "\"\n"
                     "mb_ptx:\n.incbin \"" MB_PTX_FILE "\"\n.byte 0\n.text");
extern __attribute__((visibility("hidden"))) const unsigned char mb_cubin[] __asm__("mb_cubin");
extern __attribute__((visibility("hidden"))) const unsigned char mb_ptx[] __asm__("mb_ptx");

/* Kernels stride over their work, so a grid need be no larger than this. */
enum { MB_MOST_BLOCKS = 1 << 16, MB_GRAPHS = 16, MB_TENSORS = MB_CODE(NUM_INPUTS) + MB_CODE(NUM_OUTPUTS) };

/* A graph holds addresses and sizes, so there is one for each of the latest combinations. */
typedef struct {
  const void *buffers[MB_TENSORS], *state;
  int64_t sizes[MB_CODE(NUM_DIMS) + 1];
  void *executable;
  uint64_t last_use;
} mb_graph;

typedef struct {
  mb_team team;
  mb_driver driver;
  int device, has_context;
  /* The first failure since `mb_gpu_enter`. Nothing is launched after it. */
  int code;
  unsigned process;
  /* `done` follows the last run, which the next must wait for. Launches go to `queue`. */
  void *context, *module, *stream, *done, *queue;
  void *kernels[MB_KERNELS + 1];
  /* The one block for weights and arena, and another for copies of a caller's host buffers. */
  uint64_t memory, staging;
  mb_graph graphs[MB_GRAPHS];
  uint64_t runs;
} mb_gpu;

static int mb_note(mb_gpu *gpu, int result) {
  if (!gpu->code) gpu->code = mb_code_for(result);
  return !result;
}

/* Calls the driver unless something has failed, and gives whether all is well. */
#define MB_TRY(gpu, name, ...) (!(gpu)->code && mb_note(gpu, (gpu)->driver.name(__VA_ARGS__)))

/* A context does not survive a fork. */
static int mb_gpu_enter(mb_gpu *gpu) {
  gpu->code = gpu->process == mb_process() ? 0 : MB_CODE(ERROR_FORKED);
  return MB_TRY(gpu, cuCtxPushCurrent_v2, gpu->context);
}

static int mb_gpu_leave(mb_gpu *gpu) {
  void *context;
  mb_note(gpu, gpu->driver.cuCtxPopCurrent_v2(&context));
  return gpu->code;
}

static size_t mb_padded(size_t bytes) { return (bytes + 255) / 256 * 256; }

static uint64_t mb_allocate(mb_gpu *gpu, size_t bytes) {
  uint64_t address = 0;
  return MB_TRY(gpu, cuMemAlloc_v2, &address, bytes ? bytes : 1) ? address : 0;
}

static void mb_upload(mb_gpu *gpu, uint64_t to, const void *from, size_t bytes) {
  if (bytes) (void)MB_TRY(gpu, cuMemcpyHtoDAsync_v2, to, from, bytes, gpu->stream);
}

static void mb_launch(mb_team *team, int kernel, int64_t blocks, unsigned threads, uint64_t *values, int count) {
  mb_gpu *gpu = (mb_gpu *)team;
  void *arguments[MB_MOST_ARGUMENTS + 1];
  for (int i = 0; i < count; i++) arguments[i] = &values[i];
  unsigned grid = (unsigned)mb_smaller(blocks, MB_MOST_BLOCKS);
  if (blocks > 0)
    (void)MB_TRY(gpu, cuLaunchKernel, gpu->kernels[kernel], grid, 1, 1, threads, 1, 1, 0, gpu->queue, arguments, NULL);
}

/* Waits for a size that a kernel has counted. After a failure it is 0, which ends any loop. */
static inline void mb_fetch_size(mb_team *team, int64_t *size, uint64_t address) {
  mb_gpu *gpu = (mb_gpu *)team;
  (void)MB_TRY(gpu, cuMemcpyDtoHAsync_v2, size, address, sizeof *size, gpu->queue);
  if (!MB_TRY(gpu, cuStreamSynchronize, gpu->queue)) *size = 0;
}

/* Finds the GPU and takes its primary context, which the CUDA runtime and PyTorch use too. */
static int mb_gpu_find(mb_gpu *gpu) {
  int major = 0, minor = 0, code = mb_open_driver(&gpu->driver);
  if (code) return code;
  if (gpu->driver.cuCtxGetDevice(&gpu->device)) (void)MB_TRY(gpu, cuDeviceGet, &gpu->device, 0);
  (void)MB_TRY(gpu, cuDeviceGetAttribute, &major, MB_CUDA_CAPABILITY_MAJOR, gpu->device);
  if (!MB_TRY(gpu, cuDeviceGetAttribute, &minor, MB_CUDA_CAPABILITY_MINOR, gpu->device)) return gpu->code;
  if (10 * major + minor < MB_ARCHITECTURE) return MB_CODE(ERROR_OLD_GPU);
  gpu->process = mb_process();
  gpu->has_context = MB_TRY(gpu, cuDevicePrimaryCtxRetain, &gpu->context, gpu->device);
  return gpu->code;
}

static void mb_gpu_start(mb_gpu *gpu) {
  int result = gpu->driver.cuModuleLoadData(&gpu->module, mb_cubin);
  if (result == MB_CUDA_NO_BINARY_FOR_GPU) result = gpu->driver.cuModuleLoadData(&gpu->module, mb_ptx);
  if (!mb_note(gpu, result)) gpu->module = NULL;
  for (int i = 0; mb_kernel_names[i]; i++)
    (void)MB_TRY(gpu, cuModuleGetFunction, &gpu->kernels[i], gpu->module, mb_kernel_names[i]);
  if (!MB_TRY(gpu, cuStreamCreate, &gpu->stream, MB_CUDA_STREAM_NON_BLOCKING)) gpu->stream = NULL;
  if (!MB_TRY(gpu, cuEventCreate, &gpu->done, MB_CUDA_EVENT_DISABLE_TIMING)) gpu->done = NULL;
}

static void mb_gpu_close(mb_gpu *gpu) {
  const mb_driver *driver = &gpu->driver;
  if (!gpu->has_context || gpu->process != mb_process()) return;
  if (mb_gpu_enter(gpu)) {
    if (gpu->done) driver->cuEventSynchronize(gpu->done), driver->cuEventDestroy_v2(gpu->done);
    if (gpu->stream) driver->cuStreamSynchronize(gpu->stream), driver->cuStreamDestroy_v2(gpu->stream);
    for (int i = 0; i < MB_GRAPHS; i++)
      if (gpu->graphs[i].executable) driver->cuGraphExecDestroy(gpu->graphs[i].executable);
    if (gpu->staging) driver->cuMemFree_v2(gpu->staging);
    if (gpu->memory) driver->cuMemFree_v2(gpu->memory);
    if (gpu->module) driver->cuModuleUnload(gpu->module);
    mb_gpu_leave(gpu);
  }
  driver->cuDevicePrimaryCtxRelease_v2(gpu->device);
}
