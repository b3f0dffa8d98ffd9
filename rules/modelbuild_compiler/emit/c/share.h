/* The one function that kernels call: it runs a parallel loop, by its number. */
#pragma once

int32_t MB_NAME(share)(mb_team *team, int32_t task, const uint64_t *captured, int64_t count, int32_t wanted) {
  if (count > 0) team->share(team, mb_tasks[task], captured, (size_t)count, wanted);
  return 0;
}
