// A caller's problem: its checks, its defaults, and how it reads in a message.
#pragma once

#include "facts.h"

// Checks a caller's problem, and fills in its defaults. Needs no driver.
fk_status fk_problem_read(const fk_problem* given, fk_problem* problem);

// The facts of such a problem, on its device, which it opens.
fk_status fk_facts_read(const fk_problem* given, fk_device* device, fk_facts* facts);

// Such as "bf16, head size 128/128, mask causal, batch 4, 4096 queries, 4096 keys, heads 32/8".
enum { FK_PROBLEM_TEXT_BYTES = 400 };
const char* fk_problem_text(const fk_facts* facts, char text[FK_PROBLEM_TEXT_BYTES]);
