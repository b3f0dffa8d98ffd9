/* Checks that the model in this program's folder is intact and gives its golden outputs on this machine.
 * The exit code is 0 if so, and 1 otherwise. */
#define _GNU_SOURCE
#include <err.h>
#include <libgen.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "golden/expected.h"
#include "model.h"

/* Loading a damaged library could crash, and a damaged weight need not show on one input. */
static void require_intact(const char *path, uint32_t expected) {
  uint32_t table[256], crc = ~0u;
  for (uint32_t byte = 0; byte < 256; byte++) {
    table[byte] = byte;
    for (int bit = 0; bit < 8; bit++) table[byte] = table[byte] >> 1 ^ (table[byte] & 1 ? 0xEDB88320 : 0);
  }
  FILE *file = fopen(path, "rb");
  if (!file) err(1, "FAILED: %s", path);
  for (int byte; (byte = getc_unlocked(file)) != EOF;) crc = table[(crc ^ byte) & 255] ^ crc >> 8;
  fclose(file);
  if (~crc != expected) errx(1, "FAILED: %s is damaged or was replaced", path);
}

static void *read_golden(const char *role, int index, size_t bytes) {
  char path[64];
  snprintf(path, sizeof path, "golden/%s%d.bin", role, index);
  FILE *file = fopen(path, "rb");
  void *values = malloc(bytes + 1);
  if (!file || !values) err(1, "FAILED: %s", path);
  if (fread(values, 1, bytes + 1, file) != bytes) errx(1, "FAILED: %s is not %zu bytes long", path, bytes);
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

static int matches(const mb_tensor *tensor, const char *found, const char *golden) {
  size_t count = 1, differing = 0;
  for (int axis = 0; axis < tensor->rank; axis++) count *= tensor->shape[axis];
  size_t width = count ? tensor->bytes / count : 0;
  if (!strncmp(tensor->dtype, "float", 5)) {
    double error = relative_error(found, golden, width, count);
    printf("%s: relative error %.3g, at most %.3g allowed\n", tensor->name, error, GOLDEN_RELATIVE_ERROR);
    return error <= GOLDEN_RELATIVE_ERROR;
  }
  for (size_t i = 0; i < count; i++) differing += memcmp(found + i * width, golden + i * width, width) != 0;
  printf("%s: %zu of %zu values differ\n", tensor->name, differing, count);
  return differing <= floor(GOLDEN_FLIPS * count);
}

int main(void) {
  char *program = realpath("/proc/self/exe", NULL);
  if (!program || chdir(dirname(program))) err(1, "FAILED: finding this program's folder");
  free(program);
  for (size_t i = 0; i < sizeof golden_files / sizeof *golden_files; i++)
    require_intact(golden_files[i].path, golden_files[i].crc32);

  void *inputs[MODEL_NUM_INPUTS + 1], *outputs[MODEL_NUM_OUTPUTS];
  for (int i = 0; i < MODEL_NUM_INPUTS; i++) inputs[i] = read_golden("input", i, model_inputs[i].bytes);
  for (int i = 0; i < MODEL_NUM_OUTPUTS; i++)
    if (!(outputs[i] = malloc(model_outputs[i].bytes + 1))) err(1, "FAILED");
  mb_model *model = mb_open(&model_signature, ".");
  if (!model || mb_run(model, (const void *const *)inputs, outputs)) errx(1, "FAILED: %s", mb_error());
  mb_close(model);

  int passed = 1;
  for (int i = 0; i < MODEL_NUM_OUTPUTS; i++) {
    void *golden = read_golden("output", i, model_outputs[i].bytes);
    passed &= matches(&model_outputs[i], outputs[i], golden);
    free(golden);
    free(outputs[i]);
  }
  for (int i = 0; i < MODEL_NUM_INPUTS; i++) free(inputs[i]);
  if (!passed) errx(1, "FAILED: the outputs are not the golden ones");
  puts("self-test passed");
  return 0;
}
