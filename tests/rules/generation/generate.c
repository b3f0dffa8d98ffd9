/* Prints the tokens that follow a prompt, greedily and then drawn, as a user's program would. */
#include <stdio.h>

#include "model.h"

int main(void) {
  static const int64_t prompt[] = {1, 17, 42, 8, 63};
  int64_t tokens[MODEL_CONTEXT];
  model_request request = {.tokens = prompt, .num_tokens = 5, .max_new_tokens = 12, .stop_tokens = prompt};
  model_model *model;
  size_t count;
  if (model_open(&model, NULL)) return 1;
  for (int drawn = 0; drawn < 2; drawn++) {
    request.temperature = drawn * 0.8f, request.top_k = 5, request.seed = 7;
    if (model_generate(model, &request, tokens, &count)) return 2;
    for (size_t i = 0; i < count; i++) printf("%d%c", (int)tokens[i], i + 1 < count ? ' ' : '\n');
  }
  request.max_new_tokens = MODEL_CONTEXT;
  puts(model_error(model_generate(model, &request, tokens, &count)));
  model_close(model);
  return 0;
}
