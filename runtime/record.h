// The record of an application: a table that gains a row for each new problem that is planned.
#pragma once

#include "table.h"

typedef struct fk_record {
  FILE* file;  // NULL if nothing is recorded
  fk_table written;
  bool has_header;  // from this process
} fk_record;

// Rows are appended, each in one write, so processes may share a file. A file that is not a table is refused.
fk_status fk_record_open(fk_record* record, const char* path);
fk_status fk_record_add(fk_record* record, const fk_facts* facts, const char* variant);
void fk_record_close(fk_record* record);
