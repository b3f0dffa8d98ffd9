/* Finds a model's parameters in a safetensors file: 8 bytes of length, a header in JSON, then the values.
 * The format has no checksum, so this checks all but the values themselves. */
#pragma once

typedef struct {
  const char *at, *end;
  int is_damaged;
} mb_reader;

typedef struct {
  const char *start;
  size_t length;
} mb_text;

static int mb_skip(mb_reader *reader, char wanted) {
  while (reader->at < reader->end && *reader->at && strchr(" \t\r\n", *reader->at)) reader->at++;
  if (reader->is_damaged || reader->at == reader->end || *reader->at != wanted) return 0;
  reader->at++;
  return 1;
}

static void mb_expect(mb_reader *reader, char wanted) { reader->is_damaged |= !mb_skip(reader, wanted); }

/* Steps to the next item of an object or array, and gives 0 after the last. */
static int mb_has_item(mb_reader *reader, const char *brackets, size_t items_so_far) {
  if (!items_so_far) mb_expect(reader, brackets[0]);
  if (mb_skip(reader, brackets[1])) return 0;
  if (items_so_far) mb_expect(reader, ',');
  return !reader->is_damaged;
}

/* With its escapes as they are. */
static mb_text mb_string(mb_reader *reader) {
  mb_expect(reader, '"');
  mb_text text = {reader->at, 0};
  while (reader->at < reader->end && *reader->at != '"')
    reader->at += *reader->at == '\\' && reader->end - reader->at > 1 ? 2 : 1;
  text.length = (size_t)(reader->at - text.start);
  mb_expect(reader, '"');
  return text;
}

static mb_text mb_key(mb_reader *reader) {
  mb_text key = mb_string(reader);
  mb_expect(reader, ':');
  return key;
}

static uint64_t mb_number(mb_reader *reader) {
  uint64_t value = 0;
  int digits = mb_skip(reader, '0');
  for (; reader->at < reader->end && *reader->at >= '0' && *reader->at <= '9'; digits++)
    value = value * 10 + (uint64_t)(*reader->at++ - '0');
  reader->is_damaged |= !digits || digits > 18;
  return value;
}

static int mb_is(mb_text text, const char *wanted) {
  return text.length == strlen(wanted) && !memcmp(text.start, wanted, text.length);
}

/* Reads one tensor's description into `span`, and tells whether it has the type and shape that are wanted. */
static int mb_describes(mb_reader *reader, const mb_parameter *wanted, uint64_t span[2]) {
  int has_dtype = 0, has_shape = 0;
  size_t fields = 0, offsets = 0;
  for (; mb_has_item(reader, "{}", fields); fields++) {
    mb_text key = mb_key(reader);
    if (mb_is(key, "dtype")) {
      has_dtype = mb_is(mb_string(reader), wanted->dtype);
    } else if (mb_is(key, "shape")) {
      size_t axis = 0;
      for (has_shape = 1; mb_has_item(reader, "[]", axis); axis++) {
        uint64_t extent = mb_number(reader);
        has_shape &= axis < wanted->rank && extent == (uint64_t)wanted->shape[axis];
      }
      has_shape &= axis == wanted->rank;
    } else {
      reader->is_damaged |= !mb_is(key, "data_offsets");
      for (; mb_has_item(reader, "[]", offsets); offsets++) span[offsets % 2] = mb_number(reader);
    }
  }
  reader->is_damaged |= fields != 3 || offsets != 2;
  return has_dtype && has_shape;
}

static int mb_are_apart(const void *const *found) {
  for (size_t i = 0; mb_parameters[i].name; i++)
    for (size_t j = 0; j < i; j++)
      if (mb_overlap(found[i], mb_parameters[i].bytes, found[j], mb_parameters[j].bytes)) return 0;
  return 1;
}

/* Sets the address of each of `mb_parameters` in `found`, which starts as NULLs. */
static int mb_find_parameters(const char *file, size_t bytes, const void **found) {
  static const mb_parameter unknown = {NULL, "", NULL, 0, 0, 1};
  uint64_t length, covered = 0;
  if (bytes < sizeof length) return MB_CODE(ERROR_PARAMS_DAMAGED);
  memcpy(&length, file, sizeof length);
  if (length > bytes - sizeof length) return MB_CODE(ERROR_PARAMS_DAMAGED);
  mb_reader reader = {file + sizeof length, file + sizeof length + length, 0};
  size_t room = bytes - sizeof length - (size_t)length;
  int is_foreign = 0, is_misaligned = 0;

  for (size_t items = 0; mb_has_item(&reader, "{}", items); items++) {
    mb_text name = mb_key(&reader);
    if (mb_is(name, "__metadata__")) {
      for (size_t pairs = 0; mb_has_item(&reader, "{}", pairs); pairs++) mb_key(&reader), mb_string(&reader);
      continue;
    }
    size_t i = 0;
    while (mb_parameters[i].name && !mb_is(name, mb_parameters[i].name)) i++;
    const mb_parameter *wanted = mb_parameters[i].name ? &mb_parameters[i] : &unknown;
    uint64_t span[2] = {0, 0};
    int matches = mb_describes(&reader, wanted, span) && wanted->name;
    reader.is_damaged |= span[0] > span[1] || span[1] > room;
    reader.is_damaged |= matches && (found[i] || span[1] - span[0] != wanted->bytes);
    covered += span[1] - span[0];
    is_foreign |= !matches;
    if (!matches || reader.is_damaged) continue;
    found[i] = reader.end + span[0];
    is_misaligned |= (uintptr_t)found[i] % wanted->alignment != 0;
  }
  if (reader.is_damaged || mb_skip(&reader, ',') || reader.at != reader.end || covered != room)
    return MB_CODE(ERROR_PARAMS_DAMAGED);
  for (size_t i = 0; mb_parameters[i].name; i++) is_foreign |= !found[i];
  if (is_foreign) return MB_CODE(ERROR_PARAMS_FOREIGN);
  if (!mb_are_apart(found)) return MB_CODE(ERROR_PARAMS_DAMAGED);
  return is_misaligned ? MB_CODE(ERROR_ALIGNMENT) : 0;
}
