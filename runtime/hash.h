// xxHash, compiled into each file that uses it, so that the libraries depend on libc alone.
#pragma once

#ifndef __clang_analyzer__  // it need not look inside
#define XXH_INLINE_ALL
#endif
#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>
