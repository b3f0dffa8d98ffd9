/* The functions of a model's interface. */
#pragma once

#include <stdatomic.h>

#if defined(__wasm__)
#include "wasm.h"
#elif defined(_WIN32)
#include "win32.h"
#else
#include "posix.h"
#endif
#if MB_GPU
#include "cuda_gpu.h"
#elif !defined(__wasm__)
#include "pool.h"
#endif
#include "processor.h"
#if MB_SEPARATE
#include "safetensors.h"
#endif
#if MB_GENERATES
#include "sampling.h"
#endif

enum { MB_MOST_THREADS = 4096 };

struct MB_NAME(model) {
#if MB_GPU
  mb_gpu gpu;
#else
  mb_pool pool;
  void *own_arena, *prepared, *kept;
#endif
  /* The process that is running it, or 0. A flag would stay set in a child that was forked during a run. */
  atomic_uint user;
  const void *mapped;
  size_t mapped_bytes;
  const void *bases[MB_BASES];
  /* Those of the dimensions, which are -1 until they are set, and then those of the counts. */
  int64_t sizes[MB_SYMBOLS + 1];
  /* The shapes of the inputs and the outputs, one after another, if any varies. */
  int64_t extents[MB_EXTENTS + 1];
#if MB_GENERATES
  mb_sequence sequence;
#endif
};

/* Returns whether the calling thread now has the instance to itself, until `mb_leave`. */
static int mb_enter(MB_NAME(model) * model) {
  unsigned process = mb_process();
  return atomic_exchange(&model->user, process) != process;
}

static int mb_leave(MB_NAME(model) * model, int code) {
  atomic_store(&model->user, 0);
  return code;
}

static inline void mb_advance_state(MB_NAME(model) * model) {
  const void *before = model->bases[MB_KEPT];
  model->bases[MB_KEPT] = model->bases[MB_NEXT], model->bases[MB_NEXT] = before;
}

static const int64_t *mb_shape(const MB_NAME(model) * model, int tensor) {
  if (!MB_SYMBOLS) return mb_tensors[tensor].shape;
  const int64_t *shape = model->extents;
  for (int i = 0; i < tensor; i++) shape += mb_tensors[i].rank;
  return shape;
}

static int mb_has_sizes(const MB_NAME(model) * model) {
  for (int dim = 0; dim < MB_CODE(NUM_DIMS); dim++)
    if (model->sizes[dim] < 0) return 0;
  return 1;
}

static size_t mb_bytes(const MB_NAME(model) * model, int tensor) {
  size_t bytes = mb_alignments[tensor];
  for (size_t axis = 0; axis < mb_tensors[tensor].rank; axis++) bytes *= (size_t)mb_shape(model, tensor)[axis];
  return bytes;
}

/* `buffers` are the inputs, then the outputs, as `mb_tensors` are. */
static int mb_check_buffers(MB_NAME(model) * model, const void *const *buffers) {
  if (!mb_has_sizes(model)) return MB_CODE(ERROR_DIM);
  mb_shapes(model->sizes, 0, model->extents);
  size_t lengths[MB_CODE(NUM_INPUTS) + MB_CODE(NUM_OUTPUTS)];
  for (int i = 0; i < MB_CODE(NUM_INPUTS) + MB_CODE(NUM_OUTPUTS); i++) {
    size_t bytes = lengths[i] = mb_bytes(model, i);
    if (bytes && !buffers[i]) return MB_CODE(ERROR_NULL);
    if (bytes && (uintptr_t)buffers[i] % mb_alignments[i]) return MB_CODE(ERROR_ALIGNMENT);
    for (int j = 0; j < i && i >= MB_CODE(NUM_INPUTS); j++)
      if (mb_overlap(buffers[i], bytes, buffers[j], lengths[j])) return MB_CODE(ERROR_OVERLAP);
  }
  return 0;
}

#if MB_SEPARATE
/* Gives each parameter's base its address in the caller's bytes, or in the file. */
static int mb_read_parameters(MB_NAME(model) * model, const MB_NAME(options) * options) {
  const void *data = options->params_data;
  size_t bytes = options->params_bytes;
  if (!data) {
    if (!mb_map(options->params_path, "params.safetensors", &data, &bytes)) return MB_CODE(ERROR_PARAMS_UNREADABLE);
    model->mapped = data, model->mapped_bytes = bytes;
  }
  return mb_find_parameters(data, bytes, model->bases + MB_PARAMETERS);
}
#endif

/* Either defines `mb_start`, `mb_call_once` and `mb_stop`. */
#if MB_GPU
#include "cuda_instance.h"
#else
#include "cpu_instance.h"
#endif

MB_PUBLIC void MB_NAME(close)(MB_NAME(model) * model) {
  if (!model) return;
  mb_stop(model);
#if MB_SEPARATE
  if (model->mapped) mb_unmap(model->mapped, model->mapped_bytes);
#endif
  free(model);
}

MB_PUBLIC int MB_NAME(open)(MB_NAME(model) * *model, const MB_NAME(options) * options) {
  static const MB_NAME(options) defaults;
  if (!model) return MB_CODE(ERROR_NULL);
  *model = NULL;
  if (!options) options = &defaults;
  if (options->threads < 0 || options->threads > MB_MOST_THREADS) return MB_CODE(ERROR_OPTIONS);
  if (!!options->params_path + !!options->params_data > MB_SEPARATE) return MB_CODE(ERROR_OPTIONS);
  if ((options->arena_bytes && !options->arena) || (options->params_bytes && !options->params_data))
    return MB_CODE(ERROR_NULL);
  if (options->arena && options->arena_bytes < MB_CODE(ARENA_BYTES)) return MB_CODE(ERROR_ARENA);
  if (!mb_processor_is_able()) return MB_CODE(ERROR_PROCESSOR);

  MB_NAME(model) *opened = calloc(1, sizeof *opened);
  if (!opened) return MB_CODE(ERROR_MEMORY);
  opened->bases[MB_SIZES] = opened->sizes;
  for (int dim = 0; dim < MB_CODE(NUM_DIMS); dim++) opened->sizes[dim] = -1;
  if (mb_has_sizes(opened)) mb_shapes(opened->sizes, 0, opened->extents);
  int code = mb_start(opened, options);
  if (code) MB_NAME(close)(opened);
  else *model = opened;
  return code;
}

MB_PUBLIC int MB_NAME(run)(MB_NAME(model) * model, const void *const *inputs, void *const *outputs) {
  if (!model || !outputs || (!inputs && MB_CODE(NUM_INPUTS) > 0)) return MB_CODE(ERROR_NULL);
  if (!mb_enter(model)) return MB_CODE(ERROR_BUSY);
  for (int i = 0; i < MB_CODE(NUM_INPUTS); i++) model->bases[MB_INPUTS + i] = inputs[i];
  for (int i = 0; i < MB_CODE(NUM_OUTPUTS); i++) model->bases[MB_OUTPUTS + i] = outputs[i];
  int code = mb_check_buffers(model, model->bases + MB_INPUTS);
  if (!code && !(code = mb_call_once(model))) mb_shapes(model->sizes, 1, model->extents);
  return mb_leave(model, code);
}

MB_PUBLIC int MB_NAME(set_dim)(MB_NAME(model) * model, int dim, int64_t size) {
  if (!model) return MB_CODE(ERROR_NULL);
  if (dim < 0 || dim >= MB_CODE(NUM_DIMS)) return MB_CODE(ERROR_DIM);
  if (!mb_enter(model)) return MB_CODE(ERROR_BUSY);
  /* A size that is refused unsets the last, or a caller who missed the error would run with that. */
  int code = mb_is_in(&mb_ranges[dim], size) ? 0 : MB_CODE(ERROR_DIM);
  model->sizes[dim] = code ? -1 : size;
  if (mb_has_sizes(model)) mb_shapes(model->sizes, 0, model->extents);
  return mb_leave(model, code);
}

MB_PUBLIC const int64_t *MB_NAME(output_shape)(const MB_NAME(model) * model, int position) {
  if (!model || position < 0 || position >= MB_CODE(NUM_OUTPUTS) || !mb_has_sizes(model)) return NULL;
  return mb_shape(model, MB_CODE(NUM_INPUTS) + position);
}

MB_PUBLIC const MB_NAME(tensor) * MB_NAME(input)(int position) {
  return position >= 0 && position < MB_CODE(NUM_INPUTS) ? &mb_tensors[position] : NULL;
}

MB_PUBLIC const MB_NAME(tensor) * MB_NAME(output)(int position) {
  return position >= 0 && position < MB_CODE(NUM_OUTPUTS) ? &mb_tensors[MB_CODE(NUM_INPUTS) + position] : NULL;
}

MB_PUBLIC const char *MB_NAME(error)(int code) {
#if MB_GPU
  const char *text = mb_gpu_error(code);
  if (text) return text;
#endif
  switch (code) {
  case MB_CODE(OK): return "no error";
  case MB_CODE(ERROR_NULL): return "a pointer that is needed is null";
  case MB_CODE(ERROR_OPTIONS):
    return MB_SEPARATE ? "threads must be from 0 to 4096, and parameters given as a path or as bytes but not both"
                       : "threads must be from 0 to 4096, and no parameters given, since this model's are embedded";
  case MB_CODE(ERROR_PROCESSOR): return "the model was built for a processor with instructions which this one lacks";
  case MB_CODE(ERROR_ARENA): return "the arena is smaller than the model needs";
  case MB_CODE(ERROR_MEMORY): return "there is not enough memory";
  case MB_CODE(ERROR_THREADS): return "the system would not start that many threads";
  case MB_CODE(ERROR_PARAMS_UNREADABLE): return "the file of parameters is missing or cannot be read";
  case MB_CODE(ERROR_PARAMS_DAMAGED): return "the file of parameters is damaged or cut short";
  case MB_CODE(ERROR_PARAMS_FOREIGN): return "the file of parameters is for another model";
  case MB_CODE(ERROR_ALIGNMENT): return "a buffer is not aligned for its element type";
  case MB_CODE(ERROR_OVERLAP): return "an output overlaps an input or another output";
  case MB_CODE(ERROR_BUSY): return "another thread is running this instance; open one for each thread";
  case MB_CODE(ERROR_DIM): return "a dimension is unknown, has not been set, or has a size outside its range";
  case MB_CODE(ERROR_CAPACITY):
    return "a result has more elements than the max in `dims` allows, or too few for the next operator";
#if MB_GENERATES
  case MB_CODE(ERROR_CONTEXT): return "the context is full: the tokens would be more than `context` in `dims`";
  case MB_CODE(ERROR_REQUEST): return "the prompt is empty, a token is outside the vocabulary, or a setting is out of range";
#endif
  default: return "this is not one of the model's error codes";
  }
}
