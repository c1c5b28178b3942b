// Programmatic dependent launch: a kernel may begin while the one ahead of it in the stream is still running.
#pragma once

#include "base.cuh"

// Returns once the earlier kernel has ended, and all that it wrote can be seen.
DEVICE void await_earlier_launch() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Once every CTA has called this or ended, the later kernel's CTAs may take the SMs that come free.
DEVICE void allow_later_launch() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }
