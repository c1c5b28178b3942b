// Reads a tuning table. What is accepted must be written, and read back as the same rows.
#include "fuzz.h"
#include "tuning.h"

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  fk_table table = {0}, again = {0};
  fk_bytes text = {0};
  if (fk_table_parse(&table, (const char*)data, size, "input", FK_USERS_OWN) == FK_OK) {
    REQUIRE(fk_tuning_text(&table, &text) == FK_OK);
    REQUIRE(fk_table_parse(&again, text.data, text.size, "output", FK_USERS_OWN) == FK_OK);
    REQUIRE(again.count == table.count);
  }
  for (size_t i = 0; i < table.count && i < again.count; i++) {
    REQUIRE(fk_row_compare(&table.rows[i], &again.rows[i]) == 0);
    REQUIRE(strcmp(table.rows[i].variant, again.rows[i].variant) == 0);
  }
  fk_bytes_free(&text);
  fk_table_free(&table);
  fk_table_free(&again);
  return 0;
}
