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

/* Threads that can share a loop. Each kind of team starts with this member. */
typedef struct mb_team mb_team;
struct mb_team {
  void (*share)(mb_team *team, mb_task *task, const uint64_t *captured, size_t count);
};

typedef int32_t mb_kernel(const uint64_t *addresses, mb_team *team);

/* Every buffer lies at an offset from one of a table of addresses, which the caller of an entry fills in. */
typedef struct {
  size_t base, offset;
} mb_place;

/* A kernel, and how many of its entry's places are its arguments. */
typedef struct {
  mb_kernel *kernel;
  size_t arguments;
} mb_step;

typedef struct {
  const mb_step *steps; /* up to one whose kernel is NULL */
  const mb_place *places;
  size_t arena_bytes;
  int parallel;
} mb_entry;

/* A tensor of params.safetensors. Its name and dtype are spelled as in that file's header. */
typedef struct {
  const char *name, *dtype;
  const int64_t *shape;
  size_t rank, bytes, alignment;
} mb_parameter;

static void mb_execute(const mb_entry *entry, const void *const *bases, mb_team *team) {
  uint64_t addresses[MB_MOST_ARGUMENTS];
  const mb_place *place = entry->places;
  for (const mb_step *step = entry->steps; step->kernel; step++) {
    for (size_t i = 0; i < step->arguments; i++, place++)
      addresses[i] = (uintptr_t)bases[place->base] + place->offset;
    step->kernel(addresses, team);
  }
}

static inline void *mb_aligned(void *address, size_t alignment) {
  return (char *)address + (0 - (uintptr_t)address) % alignment;
}

static inline int mb_overlap(const void *first, size_t first_bytes, const void *second, size_t second_bytes) {
  uintptr_t a = (uintptr_t)first, b = (uintptr_t)second;
  return first_bytes && second_bytes && (a < b ? b - a < first_bytes : a - b < second_bytes);
}
