/* Runs one model on one runtime, in the folder that holds model.so, model.onnx and the input files:
 *
 *     infer modelbuild|ONNXRUNTIME_LIBRARY THREADS SECONDS
 *
 * It prints the median time in ms, and the first output's relative distance from expected.bin. The timed calls,
 * at least one, lie between two calls of getppid, by which tally.c knows them. */
#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "model.h"

enum { MOST_CALLS = 100000 };

/* ONNX Runtime's wheel has no header. Its table of functions only grows, so these positions stay. */
enum {
  ERROR_MESSAGE = 2, CREATE_ENV = 3, DISABLE_TELEMETRY = 6, CREATE_SESSION = 7, RUN = 9, CREATE_OPTIONS = 10,
  SET_THREADS = 24, WRAP_TENSOR = 49, CPU_MEMORY = 69
};
enum { API_VERSION = 16, LOG_ERRORS = 3, FLOAT = 1, INT64 = 7 };

static void *const *api;
static void *session, *values[MODEL_NUM_INPUTS + 1];
static const char *names[MODEL_NUM_INPUTS + 1];
static model_model *library;
static void *inputs[MODEL_NUM_INPUTS], *outputs[MODEL_NUM_OUTPUTS];

static void require(int condition, const char *problem) {
  if (condition) return;
  fprintf(stderr, "%s\n", problem);
  exit(1);
}

static void succeed(void *status) {
  if (status) require(0, ((const char *(*)(void *))api[ERROR_MESSAGE])(status));
}

#define ORT(position, types, ...) succeed(((void *(*)types)api[position])(__VA_ARGS__))

static void *read_file(const char *path, size_t bytes) {
  FILE *file = fopen(path, "rb");
  void *data = malloc(bytes);
  require(file && fread(data, 1, bytes, file) == bytes, path);
  fclose(file);
  return data;
}

static void open_peer(const char *path, int threads) {
  setenv("ORT_DISABLE_TELEMETRY", "1", 1);
  void *handle = dlopen(path, RTLD_NOW), *environment, *options, *memory;
  require(handle != NULL, dlerror());
  void *const *base = ((void *const *(*)(void))dlsym(handle, "OrtGetApiBase"))();
  api = ((void *const *(*)(unsigned))base[0])(API_VERSION);
  ORT(CREATE_ENV, (int, const char *, void **), LOG_ERRORS, "infer", &environment);
  ORT(DISABLE_TELEMETRY, (void *), environment);
  ORT(CREATE_OPTIONS, (void **), &options);
  ORT(SET_THREADS, (void *, int), options, threads);
  ORT(CREATE_SESSION, (void *, const char *, void *, void **), environment, "model.onnx", options, &session);
  ORT(CPU_MEMORY, (int, int, void **), 0, 0, &memory);
  for (int i = 0; i <= MODEL_NUM_INPUTS; i++) {
    const model_tensor *tensor = i < MODEL_NUM_INPUTS ? model_input(i) : model_output(0);
    names[i] = tensor->name;
    ORT(WRAP_TENSOR, (void *, void *, size_t, const int64_t *, size_t, int, void **), memory,
        i < MODEL_NUM_INPUTS ? inputs[i] : outputs[0], tensor->bytes, tensor->shape, tensor->rank,
        strcmp(tensor->dtype, "int64") ? FLOAT : INT64, &values[i]);
  }
}

static void infer(void) {
  if (library) {
    int code = model_run(library, (const void *const *)inputs, outputs);
    require(!code, model_error(code));
    return;
  }
  ORT(RUN, (void *, void *, const char **, void **, size_t, const char **, size_t, void **), session, NULL, names,
      values, MODEL_NUM_INPUTS, names + MODEL_NUM_INPUTS, 1, values + MODEL_NUM_INPUTS);
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

static int ascending(const void *left, const void *right) {
  return (*(const double *)left > *(const double *)right) - (*(const double *)left < *(const double *)right);
}

static double distance(void) {
  const float *found = outputs[0], *expected = read_file("expected.bin", model_output(0)->bytes);
  double error = 0, length = 0;
  for (size_t i = 0; i < model_output(0)->bytes / sizeof(float); i++) {
    error += pow(found[i] - expected[i], 2);
    length += pow(expected[i], 2);
  }
  return sqrt(error / length);
}

int main(int argc, char **argv) {
  require(argc == 4, "usage: infer modelbuild|ONNXRUNTIME_LIBRARY THREADS SECONDS");
  for (int i = 0; i < MODEL_NUM_INPUTS; i++) {
    char path[32];
    snprintf(path, sizeof path, "input%d.bin", i);
    inputs[i] = read_file(path, model_input(i)->bytes);
  }
  for (int i = 0; i < MODEL_NUM_OUTPUTS; i++) outputs[i] = malloc(model_output(i)->bytes);
  if (strcmp(argv[1], "modelbuild")) {
    open_peer(argv[1], atoi(argv[2]));
    infer(); /* Its first call plans its memory. A library's is like any other. */
  } else {
    model_options options = {.threads = atoi(argv[2])};
    int code = model_open(&library, &options);
    require(!code, model_error(code));
  }

  static double times[MOST_CALLS];
  int calls = 0;
  getppid();
  for (double end = now() + atof(argv[3]); !calls || (calls < MOST_CALLS && now() < end); calls++) {
    double start = now();
    infer();
    times[calls] = now() - start;
  }
  getppid();
  qsort(times, calls, sizeof *times, ascending);
  printf("%f %g\n", 1e3 * times[calls / 2], distance());
  fflush(stdout);
  _exit(0);
}
