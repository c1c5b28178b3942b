// cmocka, and what the unit tests share.
#pragma once

// clang-format off
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <cmocka.h>
// clang-format on

#include <stdio.h>
#include <string.h>

#include "base.h"

#define TEST(name) static void name(void** state __attribute__((unused)))

#define assert_ok(call)                                   \
  do {                                                    \
    if ((call) != FK_OK) fail_msg("%s", fk_last_error()); \
  } while (0)

#define assert_fails(call, status, words)                                                     \
  do {                                                                                        \
    assert_int_equal(call, status);                                                           \
    if (!strstr(fk_last_error(), words)) fail_msg("'%s' lacks '%s'", fk_last_error(), words); \
  } while (0)

static inline uint64_t next_random(uint64_t* state) {
  *state = *state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
  return *state >> 24;
}

// The start of a descriptor.
#define HEAD(name) "format 1\nvariant " name "\ntarget sm_90a\n"
