/* The entries as functions that TVM's virtual machine can call, on TVM's own threads.
 *
 * TVM fills in the pointers below when it loads the library, so nothing here links against it. Its program
 * has checked the arguments, and allocated the results and the arena. */
#pragma once

#include <tvm/ffi/c_api.h>

typedef struct {
  void *unused;
  int32_t threads;
} mb_tvm_group;

MB_PUBLIC int (*__TVMBackendParallelLaunch)(int (*part)(int, mb_tvm_group *, void *), void *loop, int threads);
MB_PUBLIC void *(*__TVMBackendAllocWorkspace)(int device, int number, uint64_t bytes, int type, int bits);
MB_PUBLIC int (*__TVMBackendFreeWorkspace)(int device, int number, void *memory);

typedef struct {
  mb_team team;
  mb_task *task;
  const uint64_t *captured;
  uint64_t count;
  int status;
} mb_tvm_team;

static int mb_tvm_part(int thread, mb_tvm_group *group, void *argument) {
  const mb_tvm_team *team = argument;
  uint64_t threads = (uint64_t)group->threads, each = (team->count + threads - 1) / threads;
  uint64_t begin = (uint64_t)thread * each, end = begin + each < team->count ? begin + each : team->count;
  if (begin >= end) return 0;
  void *scratch = MB_SCRATCH_BYTES ? __TVMBackendAllocWorkspace(kDLCPU, 0, MB_SCRATCH_BYTES, kDLUInt, 8) : NULL;
  team->task(team->captured, (int64_t)begin, (int64_t)end, scratch);
  return scratch ? __TVMBackendFreeWorkspace(kDLCPU, 0, scratch) : 0;
}

static void mb_tvm_share(mb_team *member, mb_task *task, const uint64_t *captured, size_t count, int wanted) {
  mb_tvm_team *team = (mb_tvm_team *)member;
  team->task = task, team->captured = captured, team->count = count;
  if (!team->status) team->status = __TVMBackendParallelLaunch(mb_tvm_part, team, !wanted);
}

#if MB_SYMBOLS
/* Weak, so that the library still needs nothing but libc. */
__attribute__((weak)) void TVMFFIErrorSetRaisedFromCStr(const char *kind, const char *message);

static int mb_tvm_error(const char *message) {
  if (TVMFFIErrorSetRaisedFromCStr) TVMFFIErrorSetRaisedFromCStr("ValueError", message);
  return -1;
}

/* Takes the sizes of an input's dimensions. Returns whether they are in range and agree with the others'. */
static int mb_tvm_sizes(const MB_NAME(tensor) * input, const DLTensor *given, int64_t *sizes) {
  for (size_t axis = 0; axis < input->rank; axis++) {
    int dim = input->dims[axis];
    int64_t size = given->shape[axis];
    if (dim < 0 ? size != input->shape[axis] : !mb_is_in(&mb_ranges[dim], size)) return 0;
    if (dim >= 0 && sizes[dim] >= 0 && sizes[dim] != size) return 0;
    if (dim >= 0) sizes[dim] = size;
  }
  return 1;
}
#endif

/* `positions` says which base each tensor is. From MB_BASES on, they receive the outputs' shapes. */
static int mb_tvm_call(const mb_entry *entry, const size_t *positions, const TVMFFIAny *tensors, int32_t count) {
  const void *bases[MB_BASES + MB_CODE(NUM_OUTPUTS)] = {[MB_IMAGE] = mb_image};
  int64_t sizes[MB_SYMBOLS + 1] = {0};
  for (int dim = 0; dim < MB_CODE(NUM_DIMS); dim++) sizes[dim] = -1;
  for (int32_t i = 0; i < count; i++) {
    size_t header = tensors[i].type_index == kTVMFFITensor ? sizeof(TVMFFIObject) : 0;
    const DLTensor *tensor = (const DLTensor *)((const char *)tensors[i].v_ptr + header);
    bases[positions[i]] = (const void *)((uintptr_t)tensor->data + (uintptr_t)tensor->byte_offset);
#if MB_SYMBOLS
    int is_input = positions[i] >= MB_INPUTS && positions[i] < MB_OUTPUTS;
    if (is_input && !mb_tvm_sizes(&mb_tensors[positions[i] - MB_INPUTS], tensor, sizes))
      return mb_tvm_error("an input's shape is outside the library's ranges, or disagrees with another's");
#endif
  }
  bases[MB_SIZES] = sizes;
  mb_tvm_team team = {.team = {mb_tvm_share}};
  int fits = mb_execute(entry, bases, &team.team);
#if MB_SYMBOLS
  if (!fits) return mb_tvm_error("a result has more elements than the max in `dims` allows, or too few");
  int64_t extents[MB_EXTENTS + 1], *next = extents;
  mb_shapes(sizes, 1, extents);
  for (int i = 0; i < MB_CODE(NUM_INPUTS) + MB_CODE(NUM_OUTPUTS); next += mb_tensors[i++].rank) {
    int64_t *shape = i < MB_CODE(NUM_INPUTS) ? NULL : (int64_t *)bases[MB_BASES + i - MB_CODE(NUM_INPUTS)];
    for (size_t axis = 0; shape && axis < mb_tensors[i].rank; axis++) shape[axis] = next[axis];
  }
#endif
  return (void)fits, team.status;
}
