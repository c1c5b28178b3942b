// Progress bars and bar charts.
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "command.h"

bool fk_logs(void) { return fk_environment("FLASHKILN_LOG") && !fk_environment_is_off("FLASHKILN_LOG"); }

static const char* bar_cell(void) {
  const char* locale = fk_environment("LC_ALL");
  if (!locale) locale = fk_environment("LC_CTYPE");
  if (!locale) locale = fk_environment("LANG");
  return locale && (strcasestr(locale, "utf-8") || strcasestr(locale, "utf8")) ? "\u2588" : "#";
}

static void print_bar(FILE* to, double fraction, int width) {
  for (int i = 0; i < width; i++) fputs(i + 0.5 < fraction * width ? bar_cell() : " ", to);
}

void fk_progress_clear(void) {
  if (isatty(STDERR_FILENO)) fputs("\r\033[K", stderr);
}

void fk_progress_show(double fraction, const char* format, ...) {
  enum { BAR = 20, BESIDE_LABEL = BAR + 9 };
  if (!isatty(STDERR_FILENO)) return;
  char label[256];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(label, sizeof label, format, arguments);
  va_end(arguments);
  struct winsize window = {0};
  const int columns = ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col ? window.ws_col : 80;
  fputs("\r[", stderr);
  print_bar(stderr, fraction, BAR);
  fprintf(stderr, "] %3.0f%% %.*s\033[K", 100 * fraction, columns > BESIDE_LABEL ? columns - BESIDE_LABEL : 0, label);
}

static const char* tiling_of(const fk_entrant* entrant) {
  const char *name = entrant->variant->descriptor.name, *dot = strrchr(name, '.');
  return dot ? dot + 1 : name;
}

void fk_print_chart(const fk_race* race, const fk_entrant* winner, double flops) {
  enum { SHOWN = 8, BAR = 24 };
  int width = 0;
  for (size_t i = 0; i < race->count; i++) width = (int)fmax(width, (double)strlen(tiling_of(&race->entrants[i])));
  for (size_t i = 0; i < race->count && isfinite(race->entrants[i].median); i++) {
    const fk_entrant* e = &race->entrants[i];
    if (i >= SHOWN && !e->is_default && e != winner) continue;
    double low = INFINITY, high = 0;
    for (int round = 0; round < e->rounds; round++)
      low = fmin(low, e->samples[round]), high = fmax(high, e->samples[round]);
    printf("%c %-*s ", e == winner ? '*' : ' ', width, tiling_of(e));
    print_bar(stdout, race->entrants[0].median / e->median, BAR);
    printf(" %9.1f us %6.1f TFLOP/s  spread %.1f%% in %d%s\n", 1e6 * e->median, flops / e->median / 1e12,
           100 * (high - low) / e->median, e->rounds, e->is_default ? "  (default)" : "");
  }
}
