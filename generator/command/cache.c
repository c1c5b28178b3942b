// flashkiln cache.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "command.h"
#include "names.h"

static double mebibytes(int64_t bytes) { return (double)bytes / (1 << 20); }

static void print_listing(const fk_cache* cache, const fk_cache_listing* listing) {
  if (listing->count) printf("%-16s  %7s  %s\n", "last used", "KiB", "holds");
  for (size_t i = 0; i < listing->count; i++) {
    const fk_cache_file* file = &listing->files[i];
    char used[32] = "";
    struct tm local;
    if (localtime_r(&file->used.tv_sec, &local)) strftime(used, sizeof used, "%Y-%m-%d %H:%M", &local);
    printf("%-16s  %7" PRId64 "  %.*s\n", used, (file->bytes + 1023) / 1024, file->name_length, file->name);
  }
  printf("%s holds %zu files: %.1f MiB, of at most %.1f\n", cache->folder, listing->count, mebibytes(listing->bytes),
         mebibytes(cache->limit));
}

fk_status fk_command_cache(const fk_options* options) {
  enum { LIST, CLEAR };
  static const char* const actions[] = {[LIST] = "list", [CLEAR] = "clear"};
  size_t action = LIST;
  if (options->input)
    FK_TRY(fk_name_find(&(fk_names){"action", actions, FK_COUNT(actions), 0}, fk_text_of(options->input), &action));
  fk_cache cache;
  FK_TRY(fk_cache_open(NULL, 0, &cache));
  if (!*cache.folder) return printf("There is no cache: neither HOME nor FLASHKILN_CACHE_DIR is set.\n"), FK_OK;

  fk_cache_listing listing;
  fk_status status = fk_cache_list(&cache, &listing);
  if (!status && action == LIST) print_listing(&cache, &listing);
  if (!status && action == CLEAR) status = fk_cache_trim(&cache, 0);
  if (!status && action == CLEAR)
    printf("removed %zu files, %.1f MiB, from %s\n", listing.count, mebibytes(listing.bytes), cache.folder);
  free(listing.files);
  return status;
}
