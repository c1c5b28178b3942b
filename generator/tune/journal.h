// The tuner's measurements, kept as they are made. A search that is run again, after an interrupt or with more
// candidates, repeats none of them.
#pragma once

#include <stdio.h>

#include "files.h"

enum { FK_FAILURE_BYTES = 256 };

typedef struct fk_measurement {
  double seconds;                  // of a run; or, after a failure, the timeout that applied
  char failure[FK_FAILURE_BYTES];  // empty if all went well
} fk_measurement;

typedef struct fk_journal {
  FILE* file;      // NULL if it is only in memory
  fk_files lines;  // by key
} fk_journal;

// A file that is damaged, or cannot be written, costs only time. The path may be empty.
void fk_journal_open(fk_journal* journal, const char* path, bool fresh);
void fk_journal_close(fk_journal* journal);

bool fk_journal_find(const fk_journal* journal, uint64_t key, fk_measurement* measurement);
void fk_journal_add(fk_journal* journal, uint64_t key, const fk_measurement* measurement);
