/* Stands in for NVIDIA's driver and runtime: an sm_80 GPU whose memory works and whose kernels do nothing.
 * It appends what it is asked to load and launch to the file $GPU_LOG. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int note(const char *what, const char *detail) {
  FILE *log = fopen(getenv("GPU_LOG"), "a");
  fprintf(log, "%s %s\n", what, detail);
  return fclose(log);
}

static int attribute(int *value, int which) {
  *value = which == 75 ? 8 : which == 76 ? 0 : 1024;
  return 0;
}

int cuDeviceGetAttribute(int *value, int which, int device) { return attribute(value, which); }
int cudaDeviceGetAttribute(int *value, int which, int device) { return attribute(value, which); }
int cuDriverGetVersion(int *version) { return *version = 13000, 0; }
int cudaGetDeviceCount(int *count) { return *count = 1, 0; }
int cudaGetDevice(int *device) { return *device = 0; }
int cuDeviceGet(int *device, int index) { return *device = 0; }

int cudaMalloc(void **memory, size_t bytes) {
  return posix_memalign(memory, 256, bytes + 1) || !memset(*memory, 0, bytes);
}
int cudaFree(void *memory) { return free(memory), 0; }
int cudaMemcpyAsync(void *to, const void *from, size_t bytes) { return !memmove(to, from, bytes); }

int cuModuleLoadData(void **module, const char *image) { return *module = "module", note("load", image); }
int cuModuleGetFunction(void **function, void *module, const char *name) { return !(*function = strdup(name)); }
int cuLaunchKernelEx(const void *configuration, const char *function) { return note("launch", function); }
