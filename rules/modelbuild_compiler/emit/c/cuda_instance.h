/* Opening and running an instance on a GPU. All its bases but the sizes are addresses in device memory. */
#pragma once

/* ---- Opening ---- */

/* Takes the next `bytes` of a block. */
static const void *mb_take(uint64_t *next, size_t bytes) {
  *next += mb_padded(bytes);
  return (const void *)(*next - mb_padded(bytes));
}

#if MB_SEPARATE
static size_t mb_parameter_bytes(int resident) {
  size_t bytes = 0;
  for (int i = 0; mb_parameters[i].name; i++) bytes += mb_is_resident[i] == resident ? mb_padded(mb_parameters[i].bytes) : 0;
  return bytes;
}

/* Uploads the parameters, and folds and packs them. Only those that runs read as they are stay, at `next`. */
static void mb_prepare(MB_NAME(model) * model, uint64_t next) {
  mb_gpu *gpu = &model->gpu;
  const void *arena = model->bases[MB_ARENA];
  uint64_t block = mb_allocate(gpu, mb_parameter_bytes(0) + mb_prepare_entry.arena_bytes), passing = block;
  for (int i = 0; mb_parameters[i].name; i++) {
    const void *place = mb_take(mb_is_resident[i] ? &next : &passing, mb_parameters[i].bytes);
    mb_upload(gpu, (uint64_t)place, model->bases[MB_PARAMETERS + i], mb_parameters[i].bytes);
    model->bases[MB_PARAMETERS + i] = place;
  }
  model->bases[MB_ARENA] = (const void *)passing, gpu->queue = gpu->stream;
  mb_execute(&mb_prepare_entry, model->bases, &gpu->team);
  model->bases[MB_ARENA] = arena;
  if (!block) return;
  mb_note(gpu, gpu->driver.cuStreamSynchronize(gpu->stream));
  mb_note(gpu, gpu->driver.cuMemFree_v2(block));
}
#endif

static void mb_clear_state(MB_NAME(model) * model) {
  mb_gpu *gpu = &model->gpu;
  if (MB_KEPT_BYTES) (void)MB_TRY(gpu, cuMemsetD8Async, (uint64_t)model->bases[MB_KEPT], 0, MB_KEPT_BYTES, gpu->stream);
}

static int mb_start(MB_NAME(model) * model, const MB_NAME(options) * options) {
  mb_gpu *gpu = &model->gpu;
  if (options->arena) return MB_CODE(ERROR_GPU_ARENA);
  int code = mb_gpu_find(gpu);
  size_t bytes = mb_padded(MB_IMAGE_BYTES) + mb_padded(MB_PREPARED_BYTES) + mb_padded(MB_BUFFER_BYTES);
  bytes += 2 * mb_padded(MB_KEPT_BYTES);
#if MB_SEPARATE
  if (!code) code = mb_read_parameters(model, options);
  bytes += mb_parameter_bytes(1);
#endif
  if (code || !mb_gpu_enter(gpu)) return code ? code : gpu->code;
  mb_gpu_start(gpu);
  uint64_t next = gpu->memory = mb_allocate(gpu, bytes);
  model->bases[MB_IMAGE] = mb_take(&next, MB_IMAGE_BYTES);
  model->bases[MB_PREPARED] = mb_take(&next, MB_PREPARED_BYTES);
  model->bases[MB_ARENA] = mb_take(&next, MB_BUFFER_BYTES);
  model->bases[MB_KEPT] = mb_take(&next, MB_KEPT_BYTES);
  model->bases[MB_NEXT] = mb_take(&next, MB_KEPT_BYTES);
  mb_upload(gpu, gpu->memory, mb_image, MB_IMAGE_BYTES);
  mb_clear_state(model);
#if MB_SEPARATE
  mb_prepare(model, next);
  if (model->mapped) mb_evict(model->mapped, model->mapped_bytes);
#endif
  (void)MB_TRY(gpu, cuStreamSynchronize, gpu->stream);
  return mb_gpu_leave(gpu);
}

static void mb_stop(MB_NAME(model) * model) { mb_gpu_close(&model->gpu); }

/* ---- Running ---- */

/* The graph for the present buffers and sizes, or NULL if they are new: a call that never repeats is not
 * worth capturing. A new one takes the place of the one that has gone unused for longest. */
static mb_graph *mb_graph_for(MB_NAME(model) * model) {
  mb_gpu *gpu = &model->gpu;
  mb_graph *oldest = gpu->graphs;
  size_t dims = MB_CODE(NUM_DIMS) * sizeof *model->sizes;
  for (mb_graph *graph = gpu->graphs; graph < gpu->graphs + MB_GRAPHS; graph++) {
    if (graph->last_use && !memcmp(graph->buffers, model->bases + MB_INPUTS, sizeof graph->buffers) &&
        !memcmp(graph->sizes, model->sizes, dims) && graph->state == model->bases[MB_KEPT])
      return graph->last_use = ++gpu->runs, graph;
    if (graph->last_use < oldest->last_use) oldest = graph;
  }
  /* The driver frees one that is in flight once it has finished. */
  if (oldest->executable) mb_note(gpu, gpu->driver.cuGraphExecDestroy(oldest->executable));
  *oldest = (mb_graph){.state = model->bases[MB_KEPT], .last_use = ++gpu->runs};
  memcpy(oldest->buffers, model->bases + MB_INPUTS, sizeof oldest->buffers);
  memcpy(oldest->sizes, model->sizes, dims);
  return NULL;
}

/* On the instance's own stream, since a caller's may be the default one, which cannot be captured. */
static void mb_capture(MB_NAME(model) * model, mb_graph *graph) {
  mb_gpu *gpu = &model->gpu;
  void *captured = NULL;
  if (!MB_TRY(gpu, cuStreamBeginCapture_v2, gpu->queue = gpu->stream, MB_CUDA_CAPTURE_THREAD_LOCAL)) return;
  mb_execute(&mb_run_entry, model->bases, &gpu->team);
  if (!mb_note(gpu, gpu->driver.cuStreamEndCapture(gpu->stream, &captured))) return;
  if (!MB_TRY(gpu, cuGraphInstantiateWithFlags, &graph->executable, captured, 0)) graph->executable = NULL;
  mb_note(gpu, gpu->driver.cuGraphDestroy(captured));
}

/* Queues one run, after the last. Returns 0 if a count exceeded its bound. */
static int mb_enqueue(MB_NAME(model) * model, void *stream) {
  mb_gpu *gpu = &model->gpu;
  int fits = 1;
  if (!MB_TRY(gpu, cuStreamWaitEvent, stream, gpu->done, 0)) return fits;
  mb_graph *graph = MB_COUNTS ? NULL : mb_graph_for(model);
  if (graph && !graph->executable) mb_capture(model, graph);
  gpu->queue = stream;
  if (graph) (void)MB_TRY(gpu, cuGraphLaunch, graph->executable, stream);
  else fits = mb_execute(&mb_run_entry, model->bases, &gpu->team);
  mb_note(gpu, gpu->driver.cuEventRecord(gpu->done, stream));
  if (MB_STATEFUL && fits && !gpu->code) mb_advance_state(model);
  return fits;
}

/* For host buffers, which are copied to the GPU and back. */
static int mb_call_once(MB_NAME(model) * model) {
  mb_gpu *gpu = &model->gpu;
  if (!mb_gpu_enter(gpu)) return gpu->code;
  const void *given[MB_TENSORS], **buffers = model->bases + MB_INPUTS;
  size_t bytes = 0;
  for (int i = 0; i < MB_TENSORS; i++) bytes += mb_padded(mb_tensors[i].bytes);
  uint64_t next = gpu->staging = gpu->staging ? gpu->staging : mb_allocate(gpu, bytes);
  for (int i = 0; i < MB_TENSORS; i++) given[i] = buffers[i], buffers[i] = mb_take(&next, mb_tensors[i].bytes);
  for (int i = 0; i < MB_CODE(NUM_INPUTS); i++) mb_upload(gpu, (uint64_t)buffers[i], given[i], mb_bytes(model, i));
  int fits = mb_enqueue(model, gpu->stream);
  if (fits && !gpu->code) mb_shapes(model->sizes, 1, model->extents);
  for (int i = MB_CODE(NUM_INPUTS); fits && i < MB_TENSORS; i++)
    if (mb_bytes(model, i))
      (void)MB_TRY(gpu, cuMemcpyDtoHAsync_v2, (void *)given[i], (uint64_t)buffers[i], mb_bytes(model, i), gpu->stream);
  mb_note(gpu, gpu->driver.cuStreamSynchronize(gpu->stream));
  return mb_gpu_leave(gpu) ? gpu->code : fits ? 0 : MB_CODE(ERROR_CAPACITY);
}

MB_PUBLIC int MB_NAME(run_on)(MB_NAME(model) * model, const void *const *inputs, void *const *outputs, void *stream) {
  if (!model || !outputs || (!inputs && MB_CODE(NUM_INPUTS) > 0)) return MB_CODE(ERROR_NULL);
  if (!mb_enter(model)) return MB_CODE(ERROR_BUSY);
  const void **buffers = model->bases + MB_INPUTS;
  for (int i = 0; i < MB_TENSORS; i++) buffers[i] = i < MB_CODE(NUM_INPUTS) ? inputs[i] : outputs[i - MB_CODE(NUM_INPUTS)];
  int code = mb_check_buffers(model, buffers);
  for (int i = 0; !code && i < MB_TENSORS; i++)
    if ((uintptr_t)buffers[i] % 16 && mb_bytes(model, i)) code = MB_CODE(ERROR_GPU_ALIGNMENT);
  if (code || !mb_gpu_enter(&model->gpu)) return mb_leave(model, code ? code : model->gpu.code);
  int fits = mb_enqueue(model, stream);
  if (!(code = mb_gpu_leave(&model->gpu)) && !fits) code = MB_CODE(ERROR_CAPACITY);
  if (!code) mb_shapes(model->sizes, 1, model->extents);
  return mb_leave(model, code);
}

#if MB_STATEFUL
MB_PUBLIC int MB_NAME(reset)(MB_NAME(model) * model) {
  if (!model) return MB_CODE(ERROR_NULL);
  if (!mb_enter(model)) return MB_CODE(ERROR_BUSY);
  mb_gpu *gpu = &model->gpu;
  if (!mb_gpu_enter(gpu)) return mb_leave(model, gpu->code);
  (void)MB_TRY(gpu, cuStreamWaitEvent, gpu->stream, gpu->done, 0);
  mb_clear_state(model);
  (void)MB_TRY(gpu, cuEventRecord, gpu->done, gpu->stream);
  return mb_leave(model, mb_gpu_leave(gpu));
}
#endif
