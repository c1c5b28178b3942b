// Timing.
#pragma once

#include <stddef.h>

// Seconds on a monotonic clock.
double fk_now(void);

// Sorts the samples.
double fk_median(double* samples, size_t count);
