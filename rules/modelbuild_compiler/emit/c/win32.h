/* What the rest needs of the operating system, on Windows. */
#pragma once

#define WIN32_LEAN_AND_MEAN
#include <stdlib.h>
#include <string.h>
#include <windows.h>

enum { MB_STACK_BYTES = 1 << 20, MB_LONGEST_PATH = 4096 };

/* ---- Threads ---- */

typedef HANDLE mb_thread;
typedef DWORD mb_thread_result;
typedef struct {
  SRWLOCK mutex;
  CONDITION_VARIABLE condition;
} mb_monitor;

static int mb_thread_start(mb_thread *thread, mb_thread_result (*function)(void *), void *argument) {
  *thread = CreateThread(NULL, MB_STACK_BYTES, function, argument, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
  return *thread != NULL;
}

static void mb_thread_join(mb_thread thread) {
  WaitForSingleObject(thread, INFINITE);
  CloseHandle(thread);
}

static void mb_thread_yield(void) { SwitchToThread(); }
static unsigned mb_process(void) { return 1; }
static void mb_monitor_init(mb_monitor *monitor) { *monitor = (mb_monitor){SRWLOCK_INIT, CONDITION_VARIABLE_INIT}; }
static void mb_monitor_destroy(mb_monitor *monitor) { (void)monitor; }
static void mb_lock(mb_monitor *monitor) { AcquireSRWLockExclusive(&monitor->mutex); }
static void mb_unlock(mb_monitor *monitor) { ReleaseSRWLockExclusive(&monitor->mutex); }
static void mb_wait(mb_monitor *monitor) { SleepConditionVariableSRW(&monitor->condition, &monitor->mutex, INFINITE, 0); }
static void mb_wake_all(mb_monitor *monitor) { WakeAllConditionVariable(&monitor->condition); }

static uint64_t mb_microseconds(void) {
  LARGE_INTEGER now, rate;
  QueryPerformanceCounter(&now);
  QueryPerformanceFrequency(&rate);
  return (uint64_t)((double)now.QuadPart * 1e6 / (double)rate.QuadPart);
}

static int mb_usable_cores(void) {
  DWORD_PTR allowed, all;
  return GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all) && allowed ? __builtin_popcountll(allowed) : 1;
}

/* ---- The file of parameters ---- */

#if MB_SEPARATE
/* Writes the library's folder, with its final backslash, and returns its length. */
static int mb_own_folder(wchar_t *path) {
  static const wchar_t here = 0;
  const DWORD flags = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT;
  HMODULE library;
  if (MB_STATIC || !GetModuleHandleExW(flags, &here, &library)) return 0;
  int length = (int)GetModuleFileNameW(library, path, MB_LONGEST_PATH - 1);
  while (length && path[length - 1] != L'\\') length--;
  return length;
}

/* Maps the file at `path`, or else the one of this `name` that belongs with the library. */
static int mb_map(const char *path, const char *name, const void **data, size_t *bytes) {
  wchar_t wide[MB_LONGEST_PATH];
  int start = path ? 0 : mb_own_folder(wide);
  if (!MultiByteToWideChar(CP_UTF8, 0, path ? path : name, -1, wide + start, MB_LONGEST_PATH - start)) return 0;
  HANDLE file = CreateFileW(wide, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, NULL, OPEN_EXISTING, 0, NULL);
  if (file == INVALID_HANDLE_VALUE) return 0;
  LARGE_INTEGER size;
  int is_sized = GetFileSizeEx(file, &size);
  HANDLE mapping = is_sized && size.QuadPart ? CreateFileMappingW(file, NULL, PAGE_READONLY, 0, 0, NULL) : NULL;
  const void *mapped = mapping ? MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, 0) : NULL;
  if (mapping) CloseHandle(mapping);
  CloseHandle(file);
  if (!is_sized || (size.QuadPart && !mapped)) return 0;
  *data = mapped, *bytes = (size_t)size.QuadPart;
  return 1;
}

/* Unlocking pages that are not locked takes them out of the working set. */
static void mb_evict(const void *data, size_t bytes) { VirtualUnlock((void *)data, bytes); }
static void mb_unmap(const void *data, size_t bytes) { (void)bytes, UnmapViewOfFile(data); }
#endif
