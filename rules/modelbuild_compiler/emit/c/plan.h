/* The tables that describe a model, and the loop that follows them.
 *
 * A library's C is one translation unit: the generated tables, then the files of this folder. So all but
 * the interface is static, and any number of models link into one program. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define MB_PUBLIC
#else
#define MB_PUBLIC __attribute__((visibility("default")))
#endif

enum { MB_LINE = 64 };

/* Iterations [begin, end) of a kernel's parallel loop. `scratch` is the calling thread's own. */
typedef int32_t mb_task(const uint64_t *captured, int64_t begin, int64_t end, void *scratch);

/* Threads that can share a loop, if that is `wanted`. Each kind of team starts with this member. */
typedef struct mb_team mb_team;
struct mb_team {
  void (*share)(mb_team *team, mb_task *task, const uint64_t *captured, size_t count, int wanted);
};

typedef int32_t mb_kernel(const uint64_t *addresses, mb_team *team);

/* Every buffer lies at an offset from one of a table of addresses, which the caller of an entry fills in. */
typedef struct {
  size_t base, offset;
} mb_place;

enum { MB_CALL, MB_JUMP_IF_ZERO, MB_JUMP_UNLESS_ZERO, MB_FAIL_UNLESS_ZERO };

/* A call of a kernel, or a test of the size that is its one argument. */
typedef struct {
  mb_kernel *kernel;
  /* Its arguments are `count` of its entry's places. */
  uint32_t kind, first, count, target;
} mb_step;

/* The sizes that a dimension or a count may have. */
typedef struct {
  int64_t min, max, multiple_of;
} mb_range;

typedef struct {
  const mb_step *steps;
  size_t length;
  const mb_place *places;
  size_t arena_bytes;
} mb_entry;

/* A tensor of params.safetensors. Its name and dtype are spelled as in that file's header. */
typedef struct {
  const char *name, *dtype;
  const int64_t *shape;
  size_t rank, bytes, alignment;
} mb_parameter;

#ifdef MB_TIMED
static void mb_call_timed(const mb_entry *entry, const mb_step *step, const uint64_t *addresses, mb_team *team);
#endif

/* Returns 0 if a count exceeded its bound. */
static int mb_execute(const mb_entry *entry, const void *const *bases, mb_team *team) {
  uint64_t addresses[MB_MOST_ARGUMENTS] = {0};
  for (size_t next = 0; next < entry->length;) {
    const mb_step *step = &entry->steps[next++];
    const mb_place *places = entry->places + step->first;
    for (size_t i = 0; i < step->count; i++) addresses[i] = (uintptr_t)bases[places[i].base] + places[i].offset;
    if (step->kind == MB_CALL) {
#ifdef MB_TIMED
      mb_call_timed(entry, step, addresses, team);
#else
      step->kernel(addresses, team);
#endif
    } else if (!*(const int64_t *)(uintptr_t)addresses[0] == (step->kind == MB_JUMP_IF_ZERO)) {
      if (step->kind == MB_FAIL_UNLESS_ZERO) return 0;
      next = step->target;
    }
  }
  return 1;
}

static inline int mb_is_in(const mb_range *range, int64_t size) {
  return size >= range->min && size <= range->max && size % range->multiple_of == 0;
}

static inline int64_t mb_smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t mb_larger(int64_t a, int64_t b) { return a > b ? a : b; }

/* Rounded down. A divisor below 1 counts as 1. */
static inline int64_t mb_quotient(int64_t a, int64_t b) { return b < 1 ? a : a / b - (a % b < 0); }

static inline void *mb_aligned(void *address, size_t alignment) {
  return (char *)address + (0 - (uintptr_t)address) % alignment;
}

static inline int mb_overlap(const void *first, size_t first_bytes, const void *second, size_t second_bytes) {
  uintptr_t a = (uintptr_t)first, b = (uintptr_t)second;
  return first_bytes && second_bytes && (a < b ? b - a < first_bytes : a - b < second_bytes);
}
