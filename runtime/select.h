// Selection: of the variants that fit a problem and a device, the nearest tuning row's, else the best ranked.
// It never times anything.
#pragma once

#include "catalog.h"

enum { FK_REGION_ALIGNMENT = 256 };

// Scratch regions come first in the workspace, and the zeroed ones follow unless the caller keeps them as state.
typedef struct fk_layout {
  size_t scratch_bytes, zeroed_bytes;
} fk_layout;

// Leaves each region's offset, within those of its kind, in its address slot.
fk_layout fk_lay_out_regions(const fk_descriptor* descriptor, int64_t* slots);

fk_layout fk_layout_for_both(fk_layout a, fk_layout b);

// Gives the cost of a variant that fits, and else fails with the reason.
fk_status fk_judge(const fk_descriptor* descriptor, const fk_facts* facts, int64_t* cost);

typedef enum fk_reason { FK_BY_RANK, FK_BY_NEAR_ROW, FK_BY_OWN_ROW } fk_reason;

typedef struct fk_choice {
  fk_variant* variant;
  fk_reason reason;
  size_t fitting;      // how many variants fit
  fk_facts tuned_for;  // the row's problem
} fk_choice;

// If no variant fits, the message says why the closest was refused. Of equal variants, the latest wins.
fk_status fk_select(const fk_catalog* catalog, const fk_facts* facts, fk_choice* choice);

// Fails as fk_select does; and else widens `most` to hold any variant that fits, at these sizes or smaller ones.
fk_status fk_survey(const fk_catalog* catalog, const fk_facts* facts, fk_layout* most);

// Why the variant was chosen, such as "it was tuned for this problem".
enum { FK_REASON_TEXT_BYTES = FK_PROBLEM_TEXT_BYTES + 64 };
const char* fk_reason_text(const fk_choice* choice, const fk_facts* facts, char text[FK_REASON_TEXT_BYTES]);
