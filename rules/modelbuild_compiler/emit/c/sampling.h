/* The tokens of one generation, and the choice of the next from the logits. */
#pragma once

enum { MB_VOCABULARY = MB_CODE(VOCABULARY), MB_CONTEXT = MB_CODE(CONTEXT) };
#define MB_NEVER (-__builtin_inff())

typedef struct {
  /* The first `cached` have been computed. The first `prompt` were not generated. */
  int64_t tokens[MB_CONTEXT];
  size_t length, cached, prompt, reused;
  /* 1 + the length of the source that is encoded, or 0. */
  int64_t encoded;
  int is_going;
  size_t max_new_tokens;
  float temperature, top_p;
  int32_t top_k;
  uint64_t random;
  float logits[MB_VOCABULARY];
  int32_t heap[MB_VOCABULARY];
  unsigned char stops[MB_VOCABULARY];
} mb_sequence;

static void mb_suppress(float *logits, const int32_t *tokens) {
  for (; *tokens >= 0; tokens++) logits[*tokens] = MB_NEVER;
}

static float mb_penalized(float logit) { return logit < 0 ? logit * MB_REPETITION_PENALTY : logit / MB_REPETITION_PENALTY; }

/* The model's own settings, in the order in which `transformers` applies them. */
static void mb_constrain(mb_sequence *self) {
  const int64_t *tokens = self->tokens;
  size_t length = self->length, generated = length - self->prompt;
  float *logits = self->logits;
  if (MB_REPETITION_PENALTY != 1) {
    /* A token is marked in the heap's room, so that it is penalized once. */
    for (size_t i = 0; i < length; i++) self->heap[tokens[i]] = 1;
    for (size_t i = 0; i < length; i++) {
      if (self->heap[tokens[i]]) logits[tokens[i]] = mb_penalized(logits[tokens[i]]);
      self->heap[tokens[i]] = 0;
    }
  }
#if MB_NO_REPEAT
  size_t before = MB_NO_REPEAT - 1;
  for (size_t i = 0; i + before < length; i++)
    if (!memcmp(tokens + i, tokens + length - before, before * sizeof *tokens)) logits[tokens[i + before]] = MB_NEVER;
#endif
  if ((int64_t)length < MB_MIN_LENGTH || (int64_t)generated < MB_MIN_NEW_TOKENS)
    for (int32_t token = 0; token < MB_VOCABULARY; token++)
      if (self->stops[token]) logits[token] = MB_NEVER;
  mb_suppress(logits, mb_suppressed);
  if (!generated) mb_suppress(logits, mb_suppressed_first);
}

static int32_t mb_likeliest(const float *logits) {
  int32_t best = 0;
  float most = MB_NEVER;
  for (int32_t token = 0; token < MB_VOCABULARY; token++)
    if (__builtin_expect(logits[token] > most, 0)) most = logits[best = token];
  return best;
}

/* In [0, 1), by SplitMix64. */
static double mb_uniform(uint64_t *state) {
  uint64_t bits = *state += UINT64_C(0x9E3779B97F4A7C15);
  bits = (bits ^ bits >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
  bits = (bits ^ bits >> 27) * UINT64_C(0x94D049BB133111EB);
  return (double)(uint32_t)((bits ^ bits >> 31) >> 32) / 4294967296.0;
}

static void mb_sift(int32_t *heap, int32_t size, int32_t at, const float *weights) {
  int32_t token = heap[at];
  for (int32_t child; (child = 2 * at + 1) < size; at = child) {
    child += child + 1 < size && weights[heap[child + 1]] > weights[heap[child]];
    if (weights[heap[child]] <= weights[token]) break;
    heap[at] = heap[child];
  }
  heap[at] = token;
}

/* Moves the likeliest of a heap to its end, and returns its weight. */
static float mb_pop(int32_t *heap, int32_t *size, const float *weights) {
  int32_t token = heap[0];
  heap[0] = heap[--*size];
  mb_sift(heap, *size, 0, weights);
  return weights[heap[*size] = token];
}

static int32_t mb_draw(mb_sequence *self, int32_t best) {
  float *weights = self->logits, most = weights[best];
  int32_t *heap = self->heap, count = 0;
  double total = 0;
  for (int32_t token = 0; token < MB_VOCABULARY; token++) {
    float power = (weights[token] - most) / self->temperature;
    /* A draw has 32 bits, so it could not tell a smaller weight from 0. */
    if (power > -24) total += weights[token] = __builtin_expf(power), heap[count++] = token;
  }
  /* Those from `first` on can be drawn. If they had to be ranked, the last is the likeliest. */
  int32_t first = 0, has_k = self->top_k && self->top_k < count, has_p = self->top_p > 0 && self->top_p < 1;
  if (has_k || has_p) {
    int32_t size = count;
    for (int32_t at = count / 2; at--;) mb_sift(heap, count, at, weights);
    if (has_k)
      for (total = 0; count - size < self->top_k;) total += mb_pop(heap, &size, weights);
    double kept = 0;
    for (first = count; first > (has_k ? size : 0) && (!has_p || kept < self->top_p * total); first--)
      kept += has_k ? weights[heap[first - 1]] : mb_pop(heap, &size, weights);
    total = kept;
  }
  double left = mb_uniform(&self->random) * total;
  for (int32_t at = count; at-- > first;)
    if ((left -= weights[heap[at]]) < 0) return heap[at];
  return best;
}

/* The token that the model's settings put next, or -1. */
static int64_t mb_forced(const mb_sequence *self) {
  if (MB_FORCED_LAST >= 0 && self->length - self->prompt + 1 == self->max_new_tokens) return MB_FORCED_LAST;
  return self->length == 1 ? MB_FORCED_FIRST : -1;
}

static int64_t mb_choose(mb_sequence *self) {
  int32_t best = mb_likeliest(self->logits);
  return self->temperature > 0 && self->top_k != 1 ? mb_draw(self, best) : best;
}
