/* What the rest needs of the operating system, on Linux, Android and macOS.
 *
 * For Android this is compiled against glibc's headers. So it uses no errno, `stat` or `sysconf` there, and
 * only structures that are at least as large in glibc as in Bionic. */
#pragma once

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { MB_STACK_BYTES = 1 << 20, MB_LONGEST_PATH = 4096 };

/* ---- Threads ---- */

typedef pthread_t mb_thread;
typedef void *mb_thread_result;
typedef struct {
  pthread_mutex_t mutex;
  pthread_cond_t condition;
} mb_monitor;

/* The thread blocks every signal, so that the host program's handlers run where it expects them. */
static int mb_thread_start(mb_thread *thread, mb_thread_result (*function)(void *), void *argument) {
  pthread_attr_t attributes;
  sigset_t all, before;
  if (pthread_attr_init(&attributes)) return 0;
  pthread_attr_setstacksize(&attributes, MB_STACK_BYTES);
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  int started = !pthread_create(thread, &attributes, function, argument);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  pthread_attr_destroy(&attributes);
  return started;
}

static void mb_thread_join(mb_thread thread) { pthread_join(thread, NULL); }
static void mb_thread_yield(void) { sched_yield(); }
static unsigned mb_process(void) { return (unsigned)getpid(); }

static void mb_monitor_init(mb_monitor *monitor) {
  pthread_mutex_init(&monitor->mutex, NULL);
  pthread_cond_init(&monitor->condition, NULL);
}

static void mb_monitor_destroy(mb_monitor *monitor) {
  pthread_cond_destroy(&monitor->condition);
  pthread_mutex_destroy(&monitor->mutex);
}

static void mb_lock(mb_monitor *monitor) { pthread_mutex_lock(&monitor->mutex); }
static void mb_unlock(mb_monitor *monitor) { pthread_mutex_unlock(&monitor->mutex); }
static void mb_wait(mb_monitor *monitor) { pthread_cond_wait(&monitor->condition, &monitor->mutex); }
static void mb_wake_all(mb_monitor *monitor) { pthread_cond_broadcast(&monitor->condition); }

static uint64_t mb_microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (uint64_t)now.tv_sec * 1000000 + (uint32_t)now.tv_nsec / 1000;
}

#ifdef __APPLE__
static int mb_usable_cores(void) { return (int)sysconf(_SC_NPROCESSORS_ONLN); }
#else
#include "quota.h"

static int mb_usable_cores(void) {
  unsigned char allowed[1024] __attribute__((aligned(8))) = {0};
  int count = 0;
  if (sched_getaffinity(0, sizeof allowed, (cpu_set_t *)allowed)) return 1;
  for (size_t bit = 0; bit < 8 * sizeof allowed; bit++) count += allowed[bit / 8] >> bit % 8 & 1;
  return mb_within_quota(count);
}
#endif

/* ---- The file of parameters ---- */

#if MB_SEPARATE
static int mb_open_beside(const char *name) {
  char path[MB_LONGEST_PATH] = "";
#if !MB_STATIC
  static const char here = 0;
  Dl_info library;
  const char *slash = dladdr(&here, &library) && library.dli_fname ? strrchr(library.dli_fname, '/') : NULL;
  size_t length = slash ? (size_t)(slash + 1 - library.dli_fname) : 0;
  if (length + strlen(name) >= sizeof path) return -1;
  if (slash) memcpy(path, library.dli_fname, length);
#endif
  return open(strcat(path, name), O_RDONLY | O_CLOEXEC);
}

/* Maps the file at `path`, or else the one of this `name` that belongs with the library. */
static int mb_map(const char *path, const char *name, const void **data, size_t *bytes) {
  int file = path ? open(path, O_RDONLY | O_CLOEXEC) : mb_open_beside(name);
  if (file < 0) return 0;
  off_t end = lseek(file, 0, SEEK_END);
  void *mapped = end > 0 ? mmap(NULL, (size_t)end, PROT_READ, MAP_PRIVATE, file, 0) : NULL;
  close(file);
  if (end < 0 || mapped == MAP_FAILED) return 0;
  *data = mapped, *bytes = (size_t)end;
  return 1;
}

/* The pages that are still wanted come back when they are read. */
static void mb_evict(const void *data, size_t bytes) { madvise((void *)data, bytes, MADV_DONTNEED); }
static void mb_unmap(const void *data, size_t bytes) { munmap((void *)data, bytes); }
#endif
