/* Whether this processor has the instructions that the kernels use. This file's own code uses none of them.
 *
 * Each row of `mb_required` is a word of the processor's description and a bit that must be set in it. */
#pragma once

#if defined(__x86_64__)
#include <cpuid.h>

/* The words are EAX to EDX of leaves 1, 7, 7.1 and 0x80000001, then the registers that the system saves. */
static unsigned long mb_processor_word(int word) {
  static const unsigned leaves[][2] = {{1, 0}, {7, 0}, {7, 1}, {0x80000001, 0}};
  unsigned registers[4] = {0};
  if (word < 16) {
    const unsigned *leaf = leaves[word / 4];
    __get_cpuid_count(leaf[0], leaf[1], registers, registers + 1, registers + 2, registers + 3);
    return registers[word % 4];
  }
  if (mb_processor_word(2) & bit_OSXSAVE) __asm__("xgetbv" : "=a"(registers[0]), "=d"(registers[3]) : "c"(0));
  return registers[0];
}
#elif defined(__linux__)
#include <sys/auxv.h>

static unsigned long mb_processor_word(int word) { return getauxval(word ? AT_HWCAP2 : AT_HWCAP); }
#else
/* macOS and WebAssembly engines refuse for themselves what they cannot run. */
static unsigned long mb_processor_word(int word) { return (void)word, ~0ul; }
#endif

static int mb_processor_is_able(void) {
  /* Asking is slow in a virtual machine, and the rows are sorted. */
  unsigned long value = 0;
  for (int i = 0; mb_required[i].word >= 0; i++) {
    if (!i || mb_required[i].word != mb_required[i - 1].word) value = mb_processor_word(mb_required[i].word);
    if (!(value >> mb_required[i].bit & 1)) return 0;
  }
  return 1;
}
