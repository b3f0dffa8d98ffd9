/* Checks that the model in this program's folder is intact and gives its golden outputs on this machine.
 * The exit code is 0 if so, and 1 otherwise. */
#define _GNU_SOURCE
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef _WIN32
#include <direct.h>
#include <windows.h>
#else
#include <libgen.h>
#include <unistd.h>
#endif

#include "golden/expected.h"

#define LENGTH(array) (sizeof array / sizeof *array)

static void require(int condition, const char *subject, const char *problem) {
  if (condition) return;
  fprintf(stderr, "FAILED: %s%s\n", subject, problem);
  exit(1);
}

static void enter_own_folder(const char *started_as) {
#ifdef _WIN32
  static wchar_t program[32768];
  wchar_t *last = GetModuleFileNameW(NULL, program, LENGTH(program)) ? wcsrchr(program, '\\') : NULL;
  if (last) last[1] = 0;
  require(last && !_wchdir(program), started_as, " cannot find its own folder");
#else
  char *program = realpath("/proc/self/exe", NULL);
  if (!program) program = realpath(started_as, NULL);
  require(program && !chdir(dirname(program)), started_as, " cannot find its own folder");
  free(program);
#endif
}

/* Loading a damaged library could crash, and a damaged weight need not show on one input. */
static void require_intact(const char *path, uint32_t expected) {
  uint32_t table[256], crc = ~0u;
  for (uint32_t byte = 0; byte < 256; byte++) {
    table[byte] = byte;
    for (int bit = 0; bit < 8; bit++) table[byte] = table[byte] >> 1 ^ (table[byte] & 1 ? 0xEDB88320 : 0);
  }
  FILE *file = fopen(path, "rb");
  require(file != NULL, path, " cannot be read");
  static unsigned char block[65536];
  for (size_t count; (count = fread(block, 1, sizeof block, file));)
    for (size_t i = 0; i < count; i++) crc = table[(crc ^ block[i]) & 255] ^ crc >> 8;
  fclose(file);
  require(~crc == expected, path, " is damaged or was replaced");
}

static void *read_golden(const char *role, int index, size_t bytes) {
  char path[64];
  snprintf(path, sizeof path, "golden/%s%d.bin", role, index);
  FILE *file = fopen(path, "rb");
  void *values = malloc(bytes + 1);
  require(file && values, path, " cannot be read");
  require(fread(values, 1, bytes + 1, file) == bytes, path, " has the wrong length");
  fclose(file);
  return values;
}

static double from_half(uint16_t bits) {
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                : exponent     ? ldexp(1024 + fraction, exponent - 25)
                               : ldexp(fraction, -24);
  return bits >> 15 ? -size : size;
}

static double float_at(const void *values, size_t width, size_t index) {
  if (width == 2) return from_half(((const uint16_t *)values)[index]);
  return width == 4 ? ((const float *)values)[index] : ((const double *)values)[index];
}

/* |found - golden| / |golden|. Equal infinities and the huge negative fills of masks are left out. */
static double relative_error(const void *found, const void *golden, size_t width, size_t count) {
  double error = 0, length = 0;
  for (size_t i = 0; i < count; i++) {
    double is = float_at(found, width, i), should = float_at(golden, width, i);
    if ((isinf(should) && is == should) || (should <= -1e9 && is <= -1e9)) continue;
    error += (is - should) * (is - should);
    length += should * should;
  }
  return error == 0 ? 0 : sqrt(error / length);
}

static int matches(const struct golden_layout *tensor, const char *found, const char *golden) {
  size_t count = tensor->count, differing = 0;
  size_t width = count ? tensor->bytes / count : 0;
  if (!strncmp(tensor->dtype, "float", 5)) {
    double error = relative_error(found, golden, width, count);
    printf("%s: relative error %.3g, at most %.3g allowed\n", tensor->name, error, GOLDEN_RELATIVE_ERROR);
    return error <= GOLDEN_RELATIVE_ERROR;
  }
  for (size_t i = 0; i < count; i++) differing += memcmp(found + i * width, golden + i * width, width) != 0;
  printf("%s: %lu of %lu values differ\n", tensor->name, (unsigned long)differing, (unsigned long)count);
  return differing <= floor(GOLDEN_FLIPS * count);
}

int main(int argc, char **argv) {
  enter_own_folder(argc ? argv[0] : "selftest");
  for (size_t i = 0; i < LENGTH(golden_files); i++) require_intact(golden_files[i].path, golden_files[i].crc32);

  void *inputs[LENGTH(golden_inputs)] = {0}, *outputs[LENGTH(golden_outputs)] = {0};
  for (int i = 0; golden_inputs[i].name; i++) inputs[i] = read_golden("input", i, golden_inputs[i].bytes);
  for (int i = 0; golden_outputs[i].name; i++) {
    outputs[i] = malloc(golden_outputs[i].room + 1);
    require(outputs[i] != NULL, "", "there is not enough memory");
  }
  const char *problem = run_golden((const void *const *)inputs, outputs);
  require(!problem, "", problem);

  int passed = 1;
  for (int i = 0; golden_outputs[i].name; i++) {
    void *golden = read_golden("output", i, golden_outputs[i].bytes);
    passed &= matches(&golden_outputs[i], outputs[i], golden);
    free(golden);
    free(outputs[i]);
  }
  for (int i = 0; golden_inputs[i].name; i++) free(inputs[i]);
  require(passed, "", "the outputs are not the golden ones");
  puts("self-test passed");
  return 0;
}
