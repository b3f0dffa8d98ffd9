/* Finds the likeliest token from a bound on every logit, and the exact values of a few. */
#pragma once

/* Past this many, computing them one by one is slower than computing all. */
enum { MB_MOST_CANDIDATES = MB_VOCABULARY / 8 };

static void mb_score(MB_NAME(model) * model, int32_t first, int32_t count) {
  model->sizes[MB_FIRST_LOGIT] = first, model->sizes[MB_LOGITS] = count;
  mb_perform(model, &mb_score_entry);
}

/* Puts a token's logit in the place of its bound, unless it is suppressed. */
static float mb_sharpen(MB_NAME(model) * model, int32_t token) {
  mb_sequence *self = &model->sequence;
  float *logit = &self->logits[token];
  if (*logit == MB_NEVER) return MB_NEVER;
  mb_score(model, token, 1);
  for (size_t i = 0; MB_REPETITION_PENALTY != 1 && i < self->length; i++)
    if (self->tokens[i] == token) return *logit = mb_penalized(*logit);
  return *logit;
}

/* Returns whether the greatest of `logits` is now exact. The constraints keep a bound above its logit. */
static int mb_screen(MB_NAME(model) * model) {
  mb_sequence *self = &model->sequence;
  mb_perform(model, &mb_bound_entry);
  mb_constrain(self);
  int32_t first = mb_likeliest(self->logits), count = 0;
  float reached = mb_sharpen(model, first);
  for (int32_t token = 0; token < MB_VOCABULARY; token++)
    if (token != first && !(self->logits[token] < reached)) self->heap[count++] = token;
  if (count > MB_MOST_CANDIDATES) return 0;
  while (count--) mb_sharpen(model, self->heap[count]);
  return 1;
}

static void mb_weigh(MB_NAME(model) * model) {
  model->bases[MB_OUTPUTS] = model->sequence.logits;
  if (!model->sequence.temperature && mb_screen(model)) return;
  mb_score(model, 0, MB_VOCABULARY);
  mb_constrain(&model->sequence);
}
