// xxHash, compiled into each file that uses it, so that the libraries depend on libc alone.
#pragma once

#define XXH_INLINE_ALL
#include <xxhash.h>
