#include "record.h"

#include <errno.h>
#include <unistd.h>

fk_status fk_record_open(fk_record* record, const char* path) {
  *record = (fk_record){0};
  fk_status status = access(path, F_OK) == 0 ? fk_table_load(&record->written, path) : FK_OK;
  if (!status && !(record->file = fopen(path, "ae"))) {
    status = FK_FAIL(FK_IO_FAILED, "cannot write %s: %s", path, strerror(errno));
  }
  if (status) fk_record_close(record);
  return status;
}

fk_status fk_record_add(fk_record* record, const fk_facts* facts, const char* variant) {
  if (!record->file) return FK_OK;
  fk_table_row row = fk_row_of(facts, variant);
  for (size_t i = 0; i < record->written.count; i++) {
    const fk_table_row* old = &record->written.rows[i];
    if (fk_row_compare(old, &row) == 0 && strcmp(old->variant, variant) == 0) return FK_OK;
  }
  FK_TRY(fk_table_add(&record->written, &row));
  if (!record->has_header) {
    if (record->written.count > 1) fputc('\n', record->file);  // an editor may have left the last line open
    fk_table_print_header(record->file, FK_PLAIN_COLUMNS);
    record->has_header = true;
  }
  fk_table_print_row(record->file, FK_PLAIN_COLUMNS, &row);
  if (fflush(record->file) == 0) return FK_OK;
  const fk_status status = FK_FAIL(FK_IO_FAILED, "cannot add to the record: %s", strerror(errno));
  fk_record_close(record);
  return status;
}

void fk_record_close(fk_record* record) {
  if (record->file) fclose(record->file);
  fk_table_free(&record->written);
  record->file = NULL;
}
