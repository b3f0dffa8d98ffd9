/* WebAssembly has no files and one thread, so this stands in for both the operating system and the pool. */
#pragma once

#include <stdlib.h>
#include <string.h>

typedef struct {
  mb_team team;
  void *scratch;
} mb_pool;

static void mb_pool_share(mb_team *team, mb_task *task, const uint64_t *captured, size_t count, int wanted) {
  (void)wanted;
  task(captured, 0, count, ((mb_pool *)team)->scratch);
}

static int mb_pool_open(mb_pool *pool, int threads, void *scratch) {
  (void)threads;
  *pool = (mb_pool){{mb_pool_share}, scratch};
  return 1;
}

static int mb_pool_start(mb_pool *pool, unsigned process) { return (void)pool, (void)process, 1; }
static void mb_pool_close(mb_pool *pool) { (void)pool; }
static unsigned mb_process(void) { return 1; }
static int mb_usable_cores(void) { return 1; }

#if MB_SEPARATE
static int mb_map(const char *path, const char *name, const void **data, size_t *bytes) {
  return (void)path, (void)name, (void)data, (void)bytes, 0;
}
static void mb_evict(const void *data, size_t bytes) { (void)data, (void)bytes; }
static void mb_unmap(const void *data, size_t bytes) { (void)data, (void)bytes; }
#endif
