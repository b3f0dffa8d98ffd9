/* One instance's threads.
 *
 * Each thread starts on an equal, contiguous share of a loop, so it meets the same data in kernel after
 * kernel. When that is done it helps with the others'. So a loop never waits for a thread that is asleep, on
 * a slow core, or was never started: the caller alone is enough to finish it. */
#pragma once

#include <stdatomic.h>

enum { MB_IDLE, MB_OFFERED, MB_WORKING, MB_DISMISSED };

enum {
  /* Between the kernels of a run, waking a thread would cost more than most kernels take. */
  MB_SPIN_MICROSECONDS = 500,
  MB_SPINS_PER_YIELD = 128,
  /* Looking at every other share would be quadratic. */
  MB_NEIGHBOURS = 3
};

typedef struct mb_pool mb_pool;

typedef struct {
  _Alignas(2 * MB_LINE) atomic_int state;
  atomic_size_t next;
  size_t end;
  mb_pool *pool;
  void *scratch;
  mb_thread thread;
} mb_worker;

struct mb_pool {
  mb_team team;
  mb_task *task;
  const uint64_t *captured;
  size_t smallest_piece;
  /* The first stands for the calling thread. */
  mb_worker *workers;
  int size, started;
  /* Where the threads run. A forked child has none of them. */
  unsigned process;
  atomic_int sleepers;
  mb_monitor monitor;
  void *memory;
};

static void mb_relax(unsigned spins) {
  if (spins % MB_SPINS_PER_YIELD == 0) mb_thread_yield();
#ifdef __x86_64__
  __builtin_ia32_pause();
#else
  __asm__ volatile("isb");
#endif
}

static void mb_work(mb_pool *pool, mb_worker *self, int shares) {
  mb_worker *owner = self;
  for (; shares--; owner = owner + 1 < pool->workers + pool->size ? owner + 1 : pool->workers) {
    size_t begin = atomic_load_explicit(&owner->next, memory_order_relaxed);
    while (begin < owner->end) {
      size_t left = owner->end - begin, piece = left / 3 > pool->smallest_piece ? left / 3 : pool->smallest_piece;
      size_t end = piece < left ? begin + piece : owner->end;
      if (atomic_compare_exchange_weak_explicit(&owner->next, &begin, end, memory_order_relaxed, memory_order_relaxed)) {
        pool->task(pool->captured, (int64_t)begin, (int64_t)end, self->scratch);
        begin = end;
      }
    }
  }
}

static int mb_await_call(mb_worker *self) {
  mb_pool *pool = self->pool;
  uint64_t since = 0;
  int state;
  for (unsigned spins = 1; (state = atomic_load(&self->state)) == MB_IDLE; spins++) {
    mb_relax(spins);
    if (spins % MB_SPINS_PER_YIELD) continue;
    if (!since) since = mb_microseconds();
    if (mb_microseconds() - since < MB_SPIN_MICROSECONDS) continue;
    /* Either the caller sees this sleeper, or this thread sees the caller's offer. */
    mb_lock(&pool->monitor);
    atomic_fetch_add(&pool->sleepers, 1);
    if (atomic_load(&self->state) == MB_IDLE) mb_wait(&pool->monitor);
    mb_unlock(&pool->monitor);
    since = 0;
  }
  return state;
}

static mb_thread_result mb_serve(void *argument) {
  mb_worker *self = argument;
  for (int state; (state = mb_await_call(self)) != MB_DISMISSED;) {
    if (!atomic_compare_exchange_strong(&self->state, &state, MB_WORKING)) continue;
    mb_pool *pool = self->pool;
    mb_work(pool, self, pool->size > MB_NEIGHBOURS ? 1 + MB_NEIGHBOURS : pool->size);
    atomic_store_explicit(&self->state, MB_IDLE, memory_order_release);
  }
  return 0;
}

static void mb_call(mb_pool *pool, int state) {
  for (int i = 1; i < pool->started; i++) atomic_store(&pool->workers[i].state, state);
  if (!atomic_load(&pool->sleepers)) return;
  mb_lock(&pool->monitor);
  atomic_store(&pool->sleepers, 0);
  mb_unlock(&pool->monitor);
  mb_wake_all(&pool->monitor);
}

static void mb_pool_share(mb_team *team, mb_task *task, const uint64_t *captured, size_t count, int wanted) {
  mb_pool *pool = (mb_pool *)team;
  if (pool->started < 2 || !wanted) {
    task(captured, 0, (int64_t)count, pool->workers->scratch);
    return;
  }
  size_t each = count / (size_t)pool->size, extra = count % (size_t)pool->size, begin = 0;
  pool->task = task, pool->captured = captured, pool->smallest_piece = each / 16 + 1;
  for (int i = 0; i < pool->size; i++) {
    atomic_store_explicit(&pool->workers[i].next, begin, memory_order_relaxed);
    pool->workers[i].end = begin += each + ((size_t)i < extra);
  }
  mb_call(pool, MB_OFFERED);
  mb_work(pool, pool->workers, pool->size);
  /* An offer that was not taken up is withdrawn. */
  for (int i = 1; i < pool->started; i++) {
    int state = MB_OFFERED;
    if (atomic_compare_exchange_strong(&pool->workers[i].state, &state, MB_IDLE)) continue;
    for (unsigned spins = 1; atomic_load(&pool->workers[i].state) != MB_IDLE; spins++) mb_relax(spins);
  }
}

/* `scratch` is the calling thread's. Returns 0 if there is no memory for the others'. */
static int mb_pool_open(mb_pool *pool, int threads, void *scratch) {
  size_t each = sizeof(mb_worker) + MB_SCRATCH_BYTES;
  if ((size_t)threads >= SIZE_MAX / 2 / each) return 0;
  if (!(pool->memory = malloc(_Alignof(mb_worker) + (size_t)threads * each - MB_SCRATCH_BYTES))) return 0;
  pool->team.share = mb_pool_share;
  pool->workers = mb_aligned(pool->memory, _Alignof(mb_worker));
  pool->size = threads;
  char *others = (char *)(pool->workers + threads);
  for (int i = 0; i < threads; i++) {
    pool->workers[i].pool = pool;
    pool->workers[i].scratch = i ? others + (size_t)(i - 1) * MB_SCRATCH_BYTES : scratch;
  }
  return 1;
}

/* Starts the threads, unless this process has them. Returns whether it has them all. */
static int mb_pool_start(mb_pool *pool, unsigned process) {
  if (pool->process != process) {
    pool->process = process;
    atomic_store(&pool->sleepers, 0);
    mb_monitor_init(&pool->monitor);
    for (pool->started = 1; pool->started < pool->size; pool->started++) {
      mb_worker *worker = &pool->workers[pool->started];
      atomic_store(&worker->state, MB_IDLE);
      if (!mb_thread_start(&worker->thread, mb_serve, worker)) break;
    }
  }
  return pool->started == pool->size;
}

static void mb_pool_close(mb_pool *pool) {
  if (pool->process == mb_process()) {
    mb_call(pool, MB_DISMISSED);
    for (int i = 1; i < pool->started; i++) mb_thread_join(pool->workers[i].thread);
    mb_monitor_destroy(&pool->monitor);
  }
  free(pool->memory);
}
