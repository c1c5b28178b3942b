// Routes a forward problem to the forward kernel, the decode kernel, or both. A forward's descriptor says how many
// queries a sequence may have for decode to be the quicker. A batch with a KV cache may mix sequences with fewer and
// with more, and then goes to both.
#pragma once

#include "descriptor.h"

typedef struct fk_route {
  bool has_forward, has_decode;
  fk_facts forward, decode;  // the facts with which to plan each
} fk_route;

// `forward` is the descriptor of the forward variant that would serve the problem alone, or NULL if there is none.
fk_route fk_route_of(const fk_facts* facts, const fk_descriptor* forward);

// Returns whether the problem could go to decode at some length.
bool fk_may_decode(const fk_facts* facts);
