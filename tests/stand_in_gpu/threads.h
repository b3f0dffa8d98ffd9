#pragma once

#include <cstdint>

struct Kernel;

/* Runs one block of `count` threads to its end. `backwards` reverses the order in which they take turns. */
void run_block(const Kernel *kernel, const uint64_t *arguments, unsigned block, unsigned blocks, unsigned count,
               bool backwards);
