/* A generator's calls: what its cache holds, and the loop over tokens. */
#pragma once

/* `mb_weigh` leaves in `logits` what the next token is chosen from. */
#if MB_SCREENS
#include "screening.h"
#else
static void mb_weigh(MB_NAME(model) * model) { mb_constrain(&model->sequence); }
#endif

static int mb_are_tokens(const int64_t *tokens, size_t count) {
  for (size_t i = 0; i < count; i++)
    if (tokens[i] < 0 || tokens[i] >= MB_VOCABULARY) return 0;
  return 1;
}

static void mb_forget(mb_sequence *self) { self->length = self->cached = self->reused = 0, self->is_going = 0; }

/* Runs the encoder and empties the cache, unless this source is the last one again. */
static int mb_encode(MB_NAME(model) * model, const void *source, int64_t length) {
#if MB_HAS_SOURCE
  mb_sequence *self = &model->sequence;
  void *copy = (void *)model->bases[MB_NEXT];
  size_t bytes = mb_tensors[0].bytes;
  if (!source) return MB_CODE(ERROR_NULL);
#if MB_SOURCE >= 0
  if (!mb_is_in(&mb_ranges[MB_SOURCE], length)) return MB_CODE(ERROR_DIM);
  model->sizes[MB_SOURCE] = length;
  bytes = bytes / (size_t)mb_ranges[MB_SOURCE].max * (size_t)length;
#else
  length = 0;
#endif
  model->bases[MB_INPUTS] = copy;
  if (self->encoded == 1 + length && !memcmp(copy, source, bytes)) return 0;
  mb_forget(self);
  self->encoded = 0;
  memcpy(copy, source, bytes);
#if MB_ENCODES
  int code = mb_perform(model, &mb_encode_entry);
  if (code) return code;
#endif
  self->encoded = 1 + length;
#endif
  return (void)model, (void)source, (void)length, 0;
}

/* Computes the tokens that are not in the cache yet, as many at a time as the arena has room for.
 * A library that screens its logits leaves them out unless they are `wanted`. */
static int mb_catch_up(MB_NAME(model) * model, void *logits, int wanted) {
  mb_sequence *self = &model->sequence;
  int64_t given = model->sizes[MB_TOKENS];
  int code = 0;
  model->bases[MB_OUTPUTS] = logits;
  while (self->cached < self->length && !code) {
    model->sizes[MB_PAST] = (int64_t)self->cached;
    model->sizes[MB_TOKENS] = mb_smaller((int64_t)(self->length - self->cached), mb_ranges[MB_TOKENS].max);
    model->bases[MB_INPUTS + MB_HAS_SOURCE] = self->tokens + self->cached;
#if MB_SCREENS
    int is_last = self->cached + (size_t)model->sizes[MB_TOKENS] == self->length;
    model->sizes[MB_FIRST_LOGIT] = 0, model->sizes[MB_LOGITS] = wanted && is_last ? MB_VOCABULARY : 0;
#endif
    if (!(code = mb_perform(model, &mb_run_entry))) self->cached += (size_t)model->sizes[MB_TOKENS];
  }
  model->sizes[MB_TOKENS] = given;
  if (code) mb_forget(self);
  return (void)wanted, code;
}

static int mb_call_once(MB_NAME(model) * model) {
  mb_sequence *self = &model->sequence;
  const int64_t *tokens = model->bases[MB_INPUTS + MB_HAS_SOURCE];
  size_t count = (size_t)model->sizes[MB_TOKENS];
  if (!mb_are_tokens(tokens, count)) return MB_CODE(ERROR_REQUEST);
  int code = mb_encode(model, model->bases[MB_INPUTS], model->sizes[MB_SOURCE < 0 ? 0 : MB_SOURCE]);
  if (code) return code;
  if (count > MB_CONTEXT - self->length) return MB_CODE(ERROR_CONTEXT);
  memcpy(self->tokens + self->length, tokens, count * sizeof *tokens);
  self->length += count, self->is_going = 0;
  return mb_catch_up(model, (void *)model->bases[MB_OUTPUTS], 1);
}

/* Starts a decoder by the model's own settings. Each position has a list of the tokens that it may have. */
static int mb_start_decoder(MB_NAME(model) * model) {
  mb_sequence *self = &model->sequence;
  mb_forget(self);
  for (const int32_t *choice = mb_start_tokens; *choice >= 0; choice++) {
    int code = choice[1] < 0 ? 0 : mb_catch_up(model, self->logits, 1), best = *choice;
    if (code) return code;
    while (*++choice >= 0) best = self->logits[*choice] > self->logits[best] ? *choice : best;
    self->tokens[self->length++] = best;
  }
  return 0;
}

static int mb_check_request(const MB_NAME(request) * request) {
  size_t prompt = request->num_tokens ? request->num_tokens : MB_START_LENGTH;
  if ((request->num_tokens && !request->tokens) || (request->num_stop_tokens && !request->stop_tokens))
    return MB_CODE(ERROR_NULL);
  if (prompt >= MB_CONTEXT || request->max_new_tokens > MB_CONTEXT - prompt) return MB_CODE(ERROR_CONTEXT);
  int is_valid = prompt && (MB_HAS_SOURCE || !request->source) && request->top_k >= 0;
  is_valid &= request->temperature >= 0 && request->temperature < 1e30f && request->top_p >= 0 && request->top_p <= 1;
  is_valid &= mb_are_tokens(request->tokens, request->num_tokens);
  return is_valid && mb_are_tokens(request->stop_tokens, request->num_stop_tokens) ? 0 : MB_CODE(ERROR_REQUEST);
}

static int mb_begin(MB_NAME(model) * model, const MB_NAME(request) * request) {
  mb_sequence *self = &model->sequence;
  self->is_going = 0;
  int code = mb_check_request(request);
  if (code || (code = mb_encode(model, request->source, (int64_t)request->source_length))) return code;
  if (request->num_tokens) {
    /* The last token is computed in any case, for its logits. */
    size_t same = 0;
    while (same < self->cached && same + 1 < request->num_tokens && self->tokens[same] == request->tokens[same]) same++;
    self->cached = self->reused = same, self->length = request->num_tokens;
    memcpy(self->tokens, request->tokens, self->length * sizeof *self->tokens);
  } else if ((code = mb_start_decoder(model))) {
    return code;
  }
  memset(self->stops, 0, sizeof self->stops);
  for (size_t i = 0; i < request->num_stop_tokens; i++) self->stops[request->stop_tokens[i]] = 1;
  for (const int32_t *token = mb_stop_tokens; !request->stop_tokens && *token >= 0; token++) self->stops[*token] = 1;
  self->prompt = self->length, self->max_new_tokens = request->max_new_tokens, self->random = request->seed;
  self->temperature = request->temperature, self->top_k = request->top_k, self->top_p = request->top_p;
  self->is_going = 1;
  return mb_catch_up(model, self->logits, 0);
}

static int mb_advance(MB_NAME(model) * model, int64_t *token) {
  mb_sequence *self = &model->sequence;
  *token = MB_CODE(END);
  if (!self->is_going) return 0;
  int code = self->length == MB_CONTEXT ? MB_CODE(ERROR_CONTEXT) : mb_catch_up(model, self->logits, 0);
  if (code) return code;
  if ((*token = mb_forced(self)) < 0) {
    mb_weigh(model);
    *token = mb_choose(self);
  }
  self->tokens[self->length++] = *token;
  self->is_going = !self->stops[*token] && self->length - self->prompt != self->max_new_tokens;
  return 0;
}

MB_PUBLIC int MB_NAME(start)(MB_NAME(model) * model, const MB_NAME(request) * request) {
  if (!model || !request) return MB_CODE(ERROR_NULL);
  return mb_enter(model) ? mb_leave(model, mb_begin(model, request)) : MB_CODE(ERROR_BUSY);
}

MB_PUBLIC int MB_NAME(next)(MB_NAME(model) * model, int64_t *token) {
  if (!model || !token) return MB_CODE(ERROR_NULL);
  return mb_enter(model) ? mb_leave(model, mb_advance(model, token)) : MB_CODE(ERROR_BUSY);
}

MB_PUBLIC int MB_NAME(generate)(MB_NAME(model) * model, const MB_NAME(request) * request, int64_t *tokens, size_t *count) {
  if (count) *count = 0;
  if (!model || !request || !tokens || !count) return MB_CODE(ERROR_NULL);
  if (!mb_enter(model)) return MB_CODE(ERROR_BUSY);
  int code = mb_begin(model, request);
  for (int64_t token; !code && !(code = mb_advance(model, &token)) && token != MB_CODE(END);) tokens[(*count)++] = token;
  return mb_leave(model, code);
}

MB_PUBLIC size_t MB_NAME(reused_tokens)(const MB_NAME(model) * model) { return model ? model->sequence.reused : 0; }

MB_PUBLIC int MB_NAME(reset)(MB_NAME(model) * model) {
  if (!model) return MB_CODE(ERROR_NULL);
  if (!mb_enter(model)) return MB_CODE(ERROR_BUSY);
  mb_forget(&model->sequence);
  return mb_leave(model, 0);
}
