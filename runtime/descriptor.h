// A launch descriptor: which problems a variant serves, what it costs and how to launch it, as data.
// docs/formats.md defines the text.
#pragma once

#include "expression.h"

enum {
  FK_DESCRIPTOR_FORMAT = 1,
  FK_MAX_MATCHES = 32,
  FK_MAX_AXES = 5,
  FK_MAX_ARGUMENT_BYTES = 4096,
  FK_TENSOR_MAP_BYTES = 128,
  FK_NAME_BYTES = 160,
  FK_HARMLESS_SPILL_BYTES = 64,
};

typedef struct fk_match {
  int fact;
  int64_t value;
} fk_match;

typedef struct fk_requirement {
  fk_stage stage;
  fk_slot subject, holds;
  fk_text subject_name, rule;
} fk_requirement;

typedef struct fk_region {
  bool zeroed;
  fk_slot bytes, address;
} fk_region;

typedef struct fk_scalar {
  uint16_t offset, bytes;
  fk_slot value;
} fk_scalar;

typedef struct fk_tensor_map {
  uint16_t offset, rank;
  fk_slot address, element_bytes, swizzle_bytes;
  fk_slot extent[FK_MAX_AXES], stride[FK_MAX_AXES], box[FK_MAX_AXES];
} fk_tensor_map;

// One launch. Its scalars and tensor maps are the fields of the kernel's one argument, a struct.
typedef struct fk_step {
  char kernel[FK_NAME_BYTES];
  fk_slot when, grid, cluster, threads, shared_bytes;
  bool may_cluster;
  size_t argument_bytes;
  fk_scalar* scalars;
  size_t scalar_count;
  fk_tensor_map* maps;
  size_t map_count;
} fk_step;

// What the compiler said of the code. The worst of the steps counts.
typedef struct fk_report {
  int64_t registers, spill_bytes, serialised;
  char compiler[FK_NAME_BYTES];
} fk_report;

typedef struct fk_descriptor {
  fk_match matches[FK_MAX_MATCHES];
  size_t match_count;
  char name[FK_NAME_BYTES], target[FK_NAME_BYTES];
  char tags[FK_NAME_BYTES];             // words joined by hyphens, by which a problem may force the variant
  char* text;                           // our copy, which the notice and requirements point into
  int64_t first_toolkit, last_toolkit;  // the major versions of CUDA that know the target; 0 if unsaid
  fk_text notice;                       // why it is slower than it might be, if it is
  fk_program program;
  fk_slot cost, overlaps;
  fk_requirement* requirements;
  size_t requirement_count;
  fk_region* regions;
  size_t region_count;
  fk_step* steps;
  size_t step_count;
  fk_report report;
} fk_descriptor;

// `origin` names the text in messages. On failure there is nothing to free.
fk_status fk_descriptor_parse(const char* bytes, size_t size, const char* origin, fk_descriptor* descriptor);
void fk_descriptor_free(fk_descriptor* descriptor);

// Fails with `status`, naming the first requirement of the stage that does not hold.
fk_status fk_descriptor_require(const fk_descriptor* descriptor, fk_stage stage, const int64_t* slots,
                                fk_status status);

// Whether a problem's `variant` is the descriptor's name, or some of its tags.
bool fk_descriptor_answers_to(const fk_descriptor* descriptor, const char* wanted);

// Serialised, or spilling more than is harmless.
static inline bool fk_report_is_poor(const fk_report* report) {
  return report->serialised || report->spill_bytes > FK_HARMLESS_SPILL_BYTES;
}

// Why a variant is right but slow, or an empty text. Such a variant is ranked last.
fk_text fk_descriptor_flaw(const fk_descriptor* descriptor);
