/* A plugin for QEMU 7 and 8, which counts what a guest's one thread executes between two calls of getppid.
 *
 * It writes tally.txt, with a line for each block that ran: how often, its address, and its instructions. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* Debian does not ship the header that declares these. */
typedef void translated(uint64_t id, void *block);
typedef void executed(unsigned cpu, void *data);
typedef void called(uint64_t id, unsigned cpu, int64_t number);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, translated *);
void qemu_plugin_register_vcpu_tb_exec_cb(void *block, executed *, int flags, void *data);
void qemu_plugin_register_vcpu_syscall_cb(uint64_t id, called *);
size_t qemu_plugin_tb_n_insns(const void *block);
uint64_t qemu_plugin_tb_vaddr(const void *block);
void *qemu_plugin_tb_get_insn(const void *block, size_t position);
const void *qemu_plugin_insn_data(const void *instruction);

int qemu_plugin_version = 1;

enum { GETPPID = 173 };

static struct block {
  struct block *next;
  uint64_t count, address;
  size_t length;
  uint32_t words[];
} *blocks;

static void count(unsigned cpu, void *block) { ((struct block *)block)->count++; }

static void note(uint64_t id, void *theirs) {
  size_t length = qemu_plugin_tb_n_insns(theirs);
  struct block *block = malloc(sizeof *block + length * sizeof(uint32_t));
  *block = (struct block){blocks, 0, qemu_plugin_tb_vaddr(theirs), length};
  for (size_t i = 0; i < length; i++)
    block->words[i] = *(const uint32_t *)qemu_plugin_insn_data(qemu_plugin_tb_get_insn(theirs, i));
  blocks = block;
  qemu_plugin_register_vcpu_tb_exec_cb(theirs, count, 0, block);
}

static void mark(uint64_t id, unsigned cpu, int64_t number) {
  if (number != GETPPID) return;
  FILE *file = fopen("tally.txt", "w");
  for (struct block *block = blocks; block; block->count = 0, block = block->next) {
    if (!block->count) continue;
    fprintf(file, "%" PRIx64 " %" PRIx64, block->count, block->address);
    for (size_t i = 0; i < block->length; i++) fprintf(file, " %" PRIx32, block->words[i]);
    fprintf(file, "\n");
  }
  fclose(file);
}

int qemu_plugin_install(uint64_t id, const void *info, int argc, char **argv) {
  qemu_plugin_register_vcpu_tb_trans_cb(id, note);
  qemu_plugin_register_vcpu_syscall_cb(id, mark);
  return 0;
}
