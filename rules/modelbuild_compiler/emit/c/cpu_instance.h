/* Opening and running an instance on the processor. */
#pragma once

static int mb_perform(MB_NAME(model) * model, const mb_entry *entry) {
  mb_pool_start(&model->pool, mb_process());
  return mb_execute(entry, model->bases, &model->pool.team) ? 0 : MB_CODE(ERROR_CAPACITY);
}

#if MB_GENERATES
#include "generate.h"
#else
static int mb_call_once(MB_NAME(model) * model) {
  int code = mb_perform(model, &mb_run_entry);
  if (MB_STATEFUL && !code) mb_advance_state(model);
  return code;
}
#endif

#if MB_STATEFUL
MB_PUBLIC int MB_NAME(reset)(MB_NAME(model) * model) {
  if (!model) return MB_CODE(ERROR_NULL);
  if (!mb_enter(model)) return MB_CODE(ERROR_BUSY);
  memset((void *)model->bases[MB_KEPT], 0, MB_KEPT_BYTES);
  return mb_leave(model, 0);
}
#endif

#if MB_SEPARATE
/* Folds and packs the parameters. Those that need neither are used where they lie. */
static int mb_load(MB_NAME(model) * model, const MB_NAME(options) * options) {
  const void *arena = model->bases[MB_ARENA];
  int code = mb_read_parameters(model, options);
  if (code) return code;

  model->prepared = malloc(MB_PREPARED_BYTES + MB_LINE);
  void *passing = malloc(mb_prepare_entry.arena_bytes + MB_LINE);
  if (model->prepared && passing) {
    model->bases[MB_PREPARED] = mb_aligned(model->prepared, MB_LINE);
    model->bases[MB_ARENA] = mb_aligned(passing, MB_LINE);
    mb_execute(&mb_prepare_entry, model->bases, &model->pool.team);
    model->bases[MB_ARENA] = arena;
    if (model->mapped) mb_evict(model->mapped, model->mapped_bytes);
  } else {
    code = MB_CODE(ERROR_MEMORY);
  }
  free(passing);
  return code;
}
#endif

static int mb_start(MB_NAME(model) * model, const MB_NAME(options) * options) {
  void *arena = options->arena;
  if (!arena && !(arena = model->own_arena = malloc(MB_CODE(ARENA_BYTES)))) return MB_CODE(ERROR_MEMORY);
  model->bases[MB_IMAGE] = mb_image;
  model->bases[MB_ARENA] = arena = mb_aligned(arena, MB_LINE);
  if (MB_STATEFUL || MB_GENERATES) {
    /* State has two copies. After a generator's caches comes its source. */
    size_t second = MB_STATEFUL ? MB_KEPT_BYTES : mb_tensors[0].bytes;
    if (!(model->kept = calloc(1, MB_KEPT_BYTES + second + MB_LINE))) return MB_CODE(ERROR_MEMORY);
    model->bases[MB_KEPT] = mb_aligned(model->kept, MB_LINE);
    model->bases[MB_NEXT] = (const char *)model->bases[MB_KEPT] + MB_KEPT_BYTES;
  }

  int threads = !MB_PARALLEL ? 1 : options->threads ? options->threads : mb_usable_cores();
  if (!mb_pool_open(&model->pool, threads, (char *)arena + MB_BUFFER_BYTES)) return MB_CODE(ERROR_MEMORY);
  if (!mb_pool_start(&model->pool, mb_process()) && options->threads) return MB_CODE(ERROR_THREADS);
#if MB_SEPARATE
  return mb_load(model, options);
#else
  return 0;
#endif
}

static void mb_stop(MB_NAME(model) * model) {
  mb_pool_close(&model->pool);
  free(model->kept);
  free(model->prepared);
  free(model->own_arena);
}
