// A plan: a variant, loaded into a context, with all of its descriptor that is known before a run.
#pragma once

#include "select.h"

struct fk_plan {
  const fk_driver* driver;
  cu_context context;
  const fk_descriptor* descriptor;
  fk_layout layout;
  cu_function* functions;  // one for each step
  int64_t slots[];
};
