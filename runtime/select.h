// Selects among the variants that fit a problem and a device: the one that the nearest tuning row names, or else the
// best ranked by flaws and estimated cost. Selection never times anything. An unproven variant is not ranked,
// because a wrong kernel or a hang is worse than a slow one.
#pragma once

#include "catalog.h"

enum {
  FK_REGION_ALIGNMENT = 256,
  FK_MOST_SPARE_BYTES = 32 << 20,
  FK_SPARE_CEILING_BYTES = 40 << 20,  // spare bytes never make a workspace larger than this
};

// Scratch regions come first in the workspace, and the zeroed ones follow unless the caller keeps them as state. The
// spare bytes come last. They only add speed, so a run may go without them.
typedef struct fk_layout {
  size_t scratch_bytes, zeroed_bytes, spare_bytes;
} fk_layout;

// Returns the size of the whole workspace, with as many of the spare bytes as the limit leaves room for.
size_t fk_layout_bytes(fk_layout layout, int64_t workspace_limit);

// Returns the regions' total sizes. Each region's address slot gets its offset among the scratch or the zeroed regions.
fk_layout fk_lay_out_regions(const fk_descriptor* descriptor, int64_t* slots);

fk_layout fk_layout_for_both(fk_layout a, fk_layout b);

// Gives the variant's estimated cost if it fits the facts, and otherwise fails with the reason.
fk_status fk_judge(const fk_descriptor* descriptor, const fk_facts* facts, int64_t* cost);

// Returns whether only a tuning row can select the variant: it is unproven, and the problem does not name it.
bool fk_needs_row(const fk_descriptor* descriptor, const fk_facts* facts);

typedef enum fk_reason { FK_BY_RANK, FK_BY_NEAR_ROW, FK_BY_OWN_ROW } fk_reason;

typedef struct fk_choice {
  fk_variant* variant;
  fk_reason reason;
  size_t fitting;      // how many variants fit, and need no row
  bool is_tuned;       // whether any tuning row is for this kind of problem, even if it did not decide
  fk_facts tuned_for;  // the problem of the tuning row that decided, if one did
} fk_choice;

// If no variant fits, the message says why the closest was refused. Among equals, the variant loaded last wins.
fk_status fk_select(const fk_catalog* catalog, const fk_facts* facts, fk_choice* choice);

// Grows `most` to the workspace of any variant that fits, at these sizes or smaller ones. Fails as fk_select does.
fk_status fk_survey(const fk_catalog* catalog, const fk_facts* facts, fk_layout* most);

// Returns the chosen variant's advice if the problem could be tuned but has not been, and else an empty text.
fk_text fk_choice_advice(const fk_choice* choice, const fk_facts* facts);

// fk_reason_text says why the variant was chosen, such as "a tuning row names it for this problem".
enum { FK_REASON_TEXT_BYTES = FK_PROBLEM_TEXT_BYTES + 64 };
const char* fk_reason_text(const fk_choice* choice, const fk_facts* facts, char text[FK_REASON_TEXT_BYTES]);
