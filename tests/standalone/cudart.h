// Stands in for the CUDA runtime library, so that a standalone folder's real host code can run without a GPU. Each call
// goes to flashkiln's table of driver functions, which under FLASHKILN_EMULATE is the emulator's.
#pragma once

#include "bundle.h"

// The variants whose kernels stand for the folder's. Unless a program sets this, they are those of the bundle that the
// environment variable STAND_IN_BUNDLE names.
extern const fk_variants* stand_in_variants;
