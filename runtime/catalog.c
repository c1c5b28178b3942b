// Keeps the loaded variants and tuning rows sorted, so that both can be found by binary search.
#include "catalog.h"

#include <stdlib.h>

#include "hash.h"

static fk_key key_of(uint64_t facts, const int64_t* values) {
  int64_t matched[FK_PLAN_FACT_COUNT];
  for (int fact = 0; fact < FK_PLAN_FACT_COUNT; fact++) matched[fact] = facts >> fact & 1 ? values[fact] : 0;
  return (fk_key){facts, XXH64(matched, sizeof matched, 0)};
}

static fk_key key_of_descriptor(const fk_descriptor* descriptor) {
  int64_t values[FK_PLAN_FACT_COUNT] = {0};
  uint64_t facts = 0;
  for (const fk_match* match = descriptor->matches; match < descriptor->matches + descriptor->match_count; match++) {
    facts |= UINT64_C(1) << match->fact;
    values[match->fact] = match->value;
  }
  return key_of(facts, values);
}

static int compare_numbers(uint64_t a, uint64_t b) { return (a > b) - (a < b); }

static int compare_keys(fk_key a, fk_key b) {
  return a.facts != b.facts ? compare_numbers(a.facts, b.facts) : compare_numbers(a.hash, b.hash);
}

static int compare_orders(const void* a, const void* b) {
  return compare_numbers(((const fk_listing*)a)->order, ((const fk_listing*)b)->order);
}

// A variant is known by its name and the values that it matches. Which facts it matches at 0 does not count, since each
// feature that is added puts one more such line into every descriptor.
static int compare_identities(const fk_listing* a, const fk_listing* b) {
  const int by_values = compare_numbers(a->key.hash, b->key.hash);
  return by_values ? by_values : strcmp(a->variant->descriptor.name, b->variant->descriptor.name);
}

static int compare_identities_then_orders(const void* a, const void* b) {
  const int by_identity = compare_identities(a, b);
  return by_identity ? by_identity : compare_orders(a, b);
}

static int compare_keys_then_orders(const void* a, const void* b) {
  const int by_key = compare_keys(((const fk_listing*)a)->key, ((const fk_listing*)b)->key);
  return by_key ? by_key : compare_orders(a, b);
}

static int compare_rows(const void* a, const void* b) {
  return strcmp(((const fk_table_row*)a)->variant, ((const fk_table_row*)b)->variant);
}

static bool reserve(void* array_pointer, size_t bytes) {
  void* items;
  memcpy(&items, array_pointer, sizeof items);
  items = realloc(items, bytes + 1);
  if (items) memcpy(array_pointer, &items, sizeof items);
  return items != NULL;
}

// Moves the added variants into the catalog, and sorts it again. The caller has reserved room, so this cannot fail.
static void list_variants(fk_catalog* catalog, fk_variants* added) {
  fk_listing* listings = catalog->listings;
  size_t count = catalog->variants.count, kept = 0;
  for (size_t i = 0; i < added->count; i++, count++) {
    listings[count] = (fk_listing){key_of_descriptor(&added->items[i]->descriptor), count, added->items[i]};
  }
  added->count = 0;

  qsort(listings, count, sizeof *listings, compare_identities_then_orders);
  for (size_t i = 0; i < count; i++) {
    if (i + 1 < count && compare_identities(&listings[i], &listings[i + 1]) == 0) {
      catalog->replaced.items[catalog->replaced.count++] = listings[i].variant;
    } else {
      listings[kept++] = listings[i];
    }
  }
  qsort(listings, kept, sizeof *listings, compare_orders);
  for (size_t i = 0; i < kept; i++) listings[i].order = i, catalog->variants.items[i] = listings[i].variant;
  catalog->variants.count = kept;
  qsort(listings, kept, sizeof *listings, compare_keys_then_orders);
}

static fk_status add(fk_catalog* catalog, fk_bundle* bundle) {
  const size_t more = bundle->variants.count, count = catalog->variants.count + more;
  if (!reserve(&catalog->variants.items, count * sizeof(fk_variant*)) ||
      !reserve(&catalog->replaced.items, (catalog->replaced.count + more) * sizeof(fk_variant*)) ||
      !reserve(&catalog->listings, count * sizeof(fk_listing))) {
    return FK_NO_MEMORY();
  }
  FK_TRY(fk_table_join(&catalog->tuning, &bundle->tuning));
  if (bundle->tuning.count) qsort(catalog->tuning.rows, catalog->tuning.count, sizeof(fk_table_row), compare_rows);
  list_variants(catalog, &bundle->variants);
  return FK_OK;
}

fk_status fk_catalog_add(fk_catalog* catalog, fk_bundle* bundle) {
  const fk_status status = add(catalog, bundle);
  fk_bundle_free(bundle);
  return status;
}

void fk_catalog_free(fk_catalog* catalog) {
  fk_variants_free(&catalog->variants);
  fk_variants_free(&catalog->replaced);
  fk_table_free(&catalog->tuning);
  free(catalog->listings);
  catalog->listings = NULL;
}

// Returns the index of the first listing whose key is not below `key`.
static size_t find_key(const fk_catalog* catalog, fk_key key) {
  size_t low = 0;
  for (size_t high = catalog->variants.count; low < high;) {
    const size_t middle = (low + high) / 2;
    if (compare_keys(catalog->listings[middle].key, key) < 0) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

bool fk_catalog_has(const fk_catalog* catalog, const fk_descriptor* descriptor) {
  fk_key key = key_of_descriptor(descriptor);
  for (size_t set = 0; set < catalog->variants.count; set = find_key(catalog, (fk_key){key.facts + 1, 0})) {
    key.facts = catalog->listings[set].key.facts;
    for (size_t i = find_key(catalog, key); i < catalog->variants.count; i++) {
      if (compare_keys(catalog->listings[i].key, key)) break;
      if (strcmp(catalog->listings[i].variant->descriptor.name, descriptor->name) == 0) return true;
    }
  }
  return false;
}

// Variants that match on the same set of facts are adjacent, and there are few such sets, so each set costs one or two
// binary searches.
fk_variant* fk_catalog_next(const fk_catalog* catalog, const fk_facts* facts, size_t* cursor) {
  while (*cursor < catalog->variants.count) {
    const fk_listing* listing = &catalog->listings[*cursor];
    const fk_key wanted = key_of(listing->key.facts, facts->value);
    const int order = compare_keys(listing->key, wanted);
    if (order == 0) return ++*cursor, listing->variant;
    *cursor = find_key(catalog, order < 0 ? wanted : (fk_key){wanted.facts + 1, 0});
  }
  return NULL;
}

fk_rows fk_catalog_rows(const fk_catalog* catalog, const char* variant) {
  const fk_table* all = &catalog->tuning;
  fk_table_row wanted;
  snprintf(wanted.variant, sizeof wanted.variant, "%s", variant);
  fk_rows found = {all->count ? bsearch(&wanted, all->rows, all->count, sizeof wanted, compare_rows) : NULL, 0};
  if (!found.rows) return found;
  while (found.rows > all->rows && compare_rows(found.rows - 1, &wanted) == 0) found.rows--;
  while (found.rows + found.count < all->rows + all->count && compare_rows(found.rows + found.count, &wanted) == 0) {
    found.count++;
  }
  return found;
}
