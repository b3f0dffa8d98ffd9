/* A container's CPU quota: the tightest limit of this process's control group and of those above it. */
#pragma once

#ifndef MB_SYSTEM_ROOT
#define MB_SYSTEM_ROOT ""
#endif

static int mb_read_text(const char *path, char *text, size_t room) {
  int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return 0;
  ssize_t length = read(file, text, room - 1);
  close(file);
  text[length > 0 ? length : 0] = 0;
  return length > 0;
}

/* The number at this position in a file of `folder`. It is 0 where there is none, as for "max" and "-1". */
static uint64_t mb_setting(char *folder, const char *name, int position) {
  char text[64], *end = folder + strlen(folder);
  strcpy(end, name);
  const char *digit = mb_read_text(folder, text, sizeof text) ? text : "";
  *end = 0;
  for (; position && *digit; digit++) position -= *digit == ' ';
  uint64_t value = 0;
  for (; *digit >= '0' && *digit <= '9'; digit++) value = value * 10 + (uint64_t)(*digit - '0');
  return value;
}

static int mb_within_group(int cores, const char *group, int is_version_2) {
  char folder[MB_LONGEST_PATH];
  strcpy(folder, is_version_2 ? MB_SYSTEM_ROOT "/sys/fs/cgroup" : MB_SYSTEM_ROOT "/sys/fs/cgroup/cpu");
  size_t top = strlen(folder);
  if (top + strlen(group) + 32 > sizeof folder) return cores;
  /* A container may have its own group mounted at the top, so folders that are missing are passed over. */
  for (strcat(folder, group);; *strrchr(folder, '/') = 0) {
    uint64_t quota = mb_setting(folder, is_version_2 ? "/cpu.max" : "/cpu.cfs_quota_us", 0);
    uint64_t period = mb_setting(folder, is_version_2 ? "/cpu.max" : "/cpu.cfs_period_us", is_version_2);
    while (quota && cores > 1 && (uint64_t)cores * period > quota) cores--;
    if (strlen(folder) <= top) return cores;
  }
}

static int mb_within_quota(int cores) {
  char text[MB_LONGEST_PATH];
  if (!mb_read_text(MB_SYSTEM_ROOT "/proc/self/cgroup", text, sizeof text)) return cores;
  /* Each line is NUMBER:CONTROLLERS:/GROUP. */
  for (char *line = text, *end; (end = strchr(line, '\n')); line = end + 1) {
    *end = 0;
    char *controllers = strchr(line, ':'), *group = controllers ? strchr(controllers + 1, ':') : NULL;
    if (!group || group[1] != '/') continue;
    int is_version_2 = group == controllers + 1;
    *controllers = *group = ',';
    char *cpu = strstr(controllers, ",cpu,");
    if (is_version_2 || (cpu && cpu < group)) cores = mb_within_group(cores, group + 1, is_version_2);
  }
  return cores;
}
