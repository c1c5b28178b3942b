// What the C benchmarks share.
#pragma once

#include <stdio.h>
#include <stdlib.h>

#include "base.h"
#include "clock.h"

static inline void require_ok(fk_status status) {
  if (status == FK_OK) return;
  fprintf(stderr, "%s\n", fk_last_error());
  exit(1);
}
