/* Only in a library that is made to be measured: the time of each step of a run. */
#pragma once

#include <time.h>

enum { MB_STEPS = sizeof mb_run_steps / sizeof *mb_run_steps - 1 };

static int64_t mb_nanoseconds[MB_STEPS + 1], mb_calls[MB_STEPS + 1];

static int64_t mb_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static void mb_call_timed(const mb_entry *entry, const mb_step *step, const uint64_t *addresses, mb_team *team) {
  int64_t began = mb_now();
  step->kernel(addresses, team);
  if (entry != &mb_run_entry) return;
  mb_nanoseconds[step - entry->steps] += mb_now() - began;
  mb_calls[step - entry->steps]++;
}

MB_PUBLIC int MB_NAME(open_timed)(MB_NAME(model) * *model, int threads, const char *params_path) {
  return MB_NAME(open)(model, &(MB_NAME(options)){.threads = threads, .params_path = params_path});
}

/* Gives each step's time and calls since it was last asked, and the symbols' sizes in the last run. */
MB_PUBLIC int MB_NAME(timings)(const MB_NAME(model) * model, int64_t *nanoseconds, int64_t *calls, int64_t *sizes) {
  for (int i = 0; i < MB_STEPS; i++) {
    nanoseconds[i] = mb_nanoseconds[i], calls[i] = mb_calls[i];
    mb_nanoseconds[i] = mb_calls[i] = 0;
  }
  for (int i = 0; i < MB_SYMBOLS; i++) sizes[i] = model->sizes[i];
  return 0;
}
