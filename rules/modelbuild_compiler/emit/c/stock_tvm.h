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

static void mb_tvm_share(mb_team *member, mb_task *task, const uint64_t *captured, size_t count) {
  mb_tvm_team *team = (mb_tvm_team *)member;
  team->task = task, team->captured = captured, team->count = count;
  if (!team->status) team->status = __TVMBackendParallelLaunch(mb_tvm_part, team, 0);
}

/* `positions` says which base each tensor is. */
static int mb_tvm_call(const mb_entry *entry, const size_t *positions, const TVMFFIAny *tensors, int32_t count) {
  const void *bases[MB_BASES] = {[MB_IMAGE] = mb_image};
  for (int32_t i = 0; i < count; i++) {
    size_t header = tensors[i].type_index == kTVMFFITensor ? sizeof(TVMFFIObject) : 0;
    const DLTensor *tensor = (const DLTensor *)((const char *)tensors[i].v_ptr + header);
    bases[positions[i]] = (const void *)((uintptr_t)tensor->data + (uintptr_t)tensor->byte_offset);
  }
  mb_tvm_team team = {.team = {mb_tvm_share}};
  mb_execute(entry, bases, &team.team);
  return team.status;
}
