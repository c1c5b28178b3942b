// Implements the string views and the environment lookups of text.h.
#include "text.h"

#include <stdlib.h>

static bool in_word(char c) {
  return fk_is_digit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || c == '.';
}

static bool is_space(char c) { return c == ' ' || c == '\t' || c == '\r'; }

static void skip_spaces(fk_text* text) {
  while (text->at < text->end && is_space(*text->at)) text->at++;
}

fk_text fk_text_word(fk_text* text) {
  skip_spaces(text);
  const char* start = text->at;
  while (text->at < text->end && in_word(*text->at)) text->at++;
  return (fk_text){start, text->at};
}

bool fk_text_take(fk_text* text, const char* token) {
  skip_spaces(text);
  const char* at = text->at;
  for (; *token; token++, at++) {
    if (at == text->end || *at != *token) return false;
  }
  if (at < text->end && in_word(at[-1]) && in_word(*at)) return false;  // "order" does not begin with "or"
  text->at = at;
  return true;
}

bool fk_text_is(fk_text text, const char* word) { return fk_text_take(&text, word) && text.at == text.end; }

fk_text fk_text_trim(fk_text text) {
  skip_spaces(&text);
  while (text.at < text.end && is_space(text.end[-1])) text.end--;
  return text;
}

fk_text fk_text_until(fk_text* text, char separator) {
  const char* found = (const char*)memchr(text->at, separator, (size_t)fk_text_length(*text));
  const fk_text part = {text->at, found ? found : text->end};
  text->at = found ? found + 1 : text->end;
  return part;
}

fk_text fk_text_line(fk_text* text) {
  fk_text line = {text->at, text->at};
  while (line.end < text->end && *line.end != '\n' && *line.end != '\r') line.end++;
  text->at = line.end;
  if (text->at < text->end && *text->at == '\r') text->at++;
  if (text->at < text->end && *text->at == '\n') text->at++;
  return line;
}

bool fk_text_integer(fk_text text, int64_t* value) {
  const int sign = text.at < text.end && *text.at == '-' ? -1 : 1;
  text.at += sign < 0;
  *value = 0;
  for (const char* at = text.at; at < text.end; at++) {
    if (!fk_is_digit(*at) || __builtin_mul_overflow(*value, 10, value) ||
        __builtin_add_overflow(*value, sign * (*at - '0'), value)) {
      return false;
    }
  }
  return text.at < text.end;
}

static bool begins_with(const char* bytes, size_t size, const char* mark) {
  return size >= strlen(mark) && memcmp(bytes, mark, strlen(mark)) == 0;
}

fk_status fk_text_open(const char* bytes, size_t size, size_t most_mib, const char* origin, fk_text* text) {
  if (size > most_mib << 20) return FK_FAIL(FK_INVALID, "%s: it must have at most %zu MiB", origin, most_mib);
  const bool has_wide_letters = size >= 4 && (bytes[0] ? !bytes[1] && bytes[2] && !bytes[3] : bytes[1] && !bytes[2]);
  if (has_wide_letters || begins_with(bytes, size, "\xff\xfe") || begins_with(bytes, size, "\xfe\xff")) {
    return FK_FAIL(FK_INVALID, "%s: it is UTF-16; save it as UTF-8", origin);
  }
  if (memchr(bytes, '\0', size)) return FK_FAIL(FK_INVALID, "%s: it is not text, for it holds a NUL byte", origin);
  *text = (fk_text){bytes + (begins_with(bytes, size, "\xef\xbb\xbf") ? 3 : 0), bytes + size};
  return FK_OK;
}

const char* fk_environment(const char* name) {
  const char* value = getenv(name);
  return value && *value ? value : NULL;
}

bool fk_environment_is_off(const char* name) {
  const char* value = fk_environment(name);
  return value && strcmp(value, "0") == 0;
}
