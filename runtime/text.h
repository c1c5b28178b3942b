// Stretches of text, and the environment. Nothing here depends on the locale.
#pragma once

#include <stdbool.h>
#include <string.h>

#include "base.h"

// Borrowed bytes, with no NUL at their end. To a parser, the text that remains to be read.
typedef struct fk_text {
  const char* at;
  const char* end;
} fk_text;

#define FK_TEXT_ARGUMENTS(text) fk_text_length(text), (text).at  // for "%.*s"

static inline fk_text fk_text_of(const char* string) { return (fk_text){string, string + strlen(string)}; }
static inline int fk_text_length(fk_text text) { return (int)(text.end - text.at); }
static inline bool fk_is_digit(char c) { return c >= '0' && c <= '9'; }
static inline char fk_lower_case(char c) { return (char)(c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c); }

// The text of a file that a person may have saved: a byte-order mark is dropped, and UTF-16 is refused by name.
fk_status fk_text_open(const char* bytes, size_t size, size_t most_mib, const char* origin, fk_text* text);

// Each skips spaces, and takes what it looks for if that is next. A word is empty if none is.
fk_text fk_text_word(fk_text* text);
bool fk_text_take(fk_text* text, const char* token);

// Each takes a part with the mark that ends it, and returns the part. A line ends in LF, CRLF or CR.
fk_text fk_text_until(fk_text* text, char separator);
fk_text fk_text_line(fk_text* text);

fk_text fk_text_trim(fk_text text);
bool fk_text_is(fk_text text, const char* word);

// Whether the whole text is a decimal integer that fits.
bool fk_text_integer(fk_text text, int64_t* value);

// An environment variable, or NULL if it is unset or empty.
const char* fk_environment(const char* name);
bool fk_environment_is_off(const char* name);  // it is "0"
