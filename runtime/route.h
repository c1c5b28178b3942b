// Which kernels a problem goes to. A forward with few queries is bound by memory, and goes to decode; a cache may hold
// sequences of both sorts, and goes to both.
#pragma once

#include "facts.h"

typedef enum fk_route { FK_AS_ASKED, FK_TO_DECODE, FK_TO_BOTH } fk_route;

fk_route fk_route_of(const fk_facts* facts);

// Whether the problem goes to decode at some length.
bool fk_may_decode(const fk_facts* facts);

// The facts with which the route plans one of the two passes.
fk_facts fk_routed(const fk_facts* facts, fk_route route, fk_pass pass);
