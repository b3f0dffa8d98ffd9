/* Runs the model in this program's folder on files of raw tensors:
 *
 *     ./example INPUT... OUTPUT...
 *
 * with one file for each input and output, in the order of model.h. An input file may hold several tensors,
 * one after another, and the model then runs once for each. */
#define _GNU_SOURCE
#include <err.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static void describe(const char *role, const mb_tensor *tensor) {
  for (; tensor->name; tensor++) {
    fprintf(stderr, "  %-6s %s: %s [", role, tensor->name, tensor->dtype);
    for (int axis = 0; axis < tensor->rank; axis++)
      fprintf(stderr, "%s%lld", axis ? ", " : "", (long long)tensor->shape[axis]);
    fprintf(stderr, "], %zu bytes\n", tensor->bytes);
  }
}

/* Returns 0 when every file is at its end. */
static int read_inputs(FILE **files, char **paths, void **buffers) {
  int ended = 0;
  for (int i = 0; i < MODEL_NUM_INPUTS; i++) {
    size_t wanted = model_inputs[i].bytes, got = fread(buffers[i], 1, wanted, files[i]);
    if (ferror(files[i])) err(1, "%s", paths[i]);
    if (got && got < wanted) errx(1, "%s: '%s' takes %zu bytes, not %zu", paths[i], model_inputs[i].name, wanted, got);
    ended += !got;
  }
  if (ended && ended < MODEL_NUM_INPUTS) errx(1, "the input files hold different numbers of tensors");
  return !ended;
}

int main(int argc, char **argv) {
  enum { FILES = MODEL_NUM_INPUTS + MODEL_NUM_OUTPUTS };
  if (argc != 1 + FILES) {
    fprintf(stderr, "usage: %s INPUT... OUTPUT...\nOne file of raw values for each of:\n", argv[0]);
    describe("input", model_inputs);
    describe("output", model_outputs);
    return 2;
  }
  char **paths = argv + 1, *program = realpath("/proc/self/exe", NULL);
  if (!program) err(1, "/proc/self/exe");

  mb_model *model = mb_open(&model_signature, dirname(program));
  if (!model) errx(1, "%s", mb_error());

  FILE *files[FILES];
  void *buffers[FILES];
  for (int i = 0; i < FILES; i++) {
    int is_input = i < MODEL_NUM_INPUTS;
    files[i] = fopen(paths[i], is_input ? "rb" : "wb");
    buffers[i] = malloc(1 + (is_input ? model_inputs[i] : model_outputs[i - MODEL_NUM_INPUTS]).bytes);
    if (!files[i] || !buffers[i]) err(1, "%s", paths[i]);
  }
  void **inputs = buffers, **outputs = buffers + MODEL_NUM_INPUTS;

  if (!read_inputs(files, paths, inputs)) errx(1, "%s is empty", paths[0]);
  do {
    if (mb_run(model, (const void *const *)inputs, outputs)) errx(1, "%s", mb_error());
    for (int i = 0; i < MODEL_NUM_OUTPUTS; i++)
      fwrite(outputs[i], 1, model_outputs[i].bytes, files[MODEL_NUM_INPUTS + i]);
  } while (MODEL_NUM_INPUTS && read_inputs(files, paths, inputs));

  for (int i = 0; i < FILES; i++) {
    if (ferror(files[i]) || fclose(files[i])) err(1, "%s", paths[i]);
    free(buffers[i]);
  }
  mb_close(model);
  free(program);
  return 0;
}
