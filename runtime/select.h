// Selection: of the variants that fit a problem and a device, the best ranked. It never times anything.
#pragma once

#include "bundle.h"

enum { FK_REGION_ALIGNMENT = 256 };

// Scratch regions come first in the workspace, and the zeroed ones follow unless the caller keeps them as state.
typedef struct fk_layout {
  size_t scratch_bytes, zeroed_bytes;
} fk_layout;

// Leaves each region's offset, within those of its kind, in its address slot.
fk_layout fk_lay_out_regions(const fk_descriptor* descriptor, int64_t* slots);

// Gives the cost of a variant that fits, and else fails with the reason.
fk_status fk_judge(const fk_descriptor* descriptor, const fk_facts* facts, int64_t* cost);

// If no variant fits, the message says why the closest was refused. Of equal variants, the latest wins.
fk_status fk_select(const fk_variants* variants, const fk_facts* facts, fk_variant** chosen);
