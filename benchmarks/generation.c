/* Prints the tokens a second of a 128-token prompt, and of the 128 tokens after it, on two threads. */
#include <stdio.h>
#include <time.h>

#include "model.h"

enum { TOKENS = 128, ROUNDS = 3 };

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

int main(void) {
  int64_t prompt[TOKENS], token;
  for (int i = 0; i < TOKENS; i++) prompt[i] = i * 7919 % MODEL_VOCABULARY;
  model_request request = {.tokens = prompt, .num_tokens = TOKENS, .stop_tokens = prompt};
  model_model *model;
  if (model_open(&model, &(model_options){.threads = 2})) return 1;
  double reading = 0, writing = 0;
  /* The first round maps the weights. */
  for (int round = 0; round <= ROUNDS; round++) {
    model_reset(model);
    double start = now();
    if (model_start(model, &request) || model_next(model, &token)) return 1;
    double middle = now();
    for (int i = 0; i < TOKENS; i++)
      if (model_next(model, &token)) return 1;
    if (round) reading += middle - start, writing += now() - middle;
  }
  printf("[%f, %f]\n", ROUNDS * TOKENS / reading, ROUNDS * TOKENS / writing);
  model_close(model);
  return 0;
}
