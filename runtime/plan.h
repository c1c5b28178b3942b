// A plan: a variant, loaded into a context, with all of its descriptor that is known before a run.
#pragma once

#include "select.h"

struct fk_plan {
  const fk_driver* driver;
  cu_context context;
  const fk_descriptor* descriptor;
  fk_layout layout;
  cu_function* functions;  // one for each step
  fk_plan* partner;        // the decode plan, if one shares the sequences; it runs next, in the same workspace
  bool overlaps;           // each launch may begin before the one ahead of it has ended
  int64_t slots[];
};
