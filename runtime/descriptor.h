// A launch descriptor says which problems a variant serves, what it costs and how to launch it. This is its parsed
// form; docs/formats.md defines the text.
#pragma once

#include "expression.h"
#include "graph.h"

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

// A `require` line. If the slot `holds` is 0, the error gives the subject's name and value, and the rule.
typedef struct fk_requirement {
  fk_stage stage;
  fk_slot subject, holds;
  fk_text subject_name, rule;
} fk_requirement;

// A part of the workspace. A zeroed region is all zeros when a run starts.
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

// A step is one kernel launch. Its scalars and tensor maps are the fields of the kernel's one argument, a struct.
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

// What ptxas reported of the code. Each number is that of the worst step; `serialised` means that ptxas serialised
// wgmma.
typedef struct fk_report {
  int64_t registers, spill_bytes, serialised;
  int64_t spill_allowance;  // the descriptor's own addition to FK_HARMLESS_SPILL_BYTES
  char compiler[FK_NAME_BYTES];
} fk_report;

typedef struct fk_descriptor {
  fk_match matches[FK_MAX_MATCHES];
  size_t match_count;
  char name[FK_NAME_BYTES], target[FK_NAME_BYTES];
  char tags[FK_NAME_BYTES];             // words joined by hyphens, by which a problem may force the variant
  char* text;                           // an owned copy, which the texts and requirements point into
  int64_t first_toolkit, last_toolkit;  // the range of major CUDA versions that know the target; 0 if not given
  fk_text notice;                       // why the variant is slow by design, or empty
  fk_text unproven;                     // why only a tuning row or its own name may select it, or empty
  fk_text advice;                       // how to get a faster variant, or empty
  fk_program program;
  fk_slot cost, overlaps;  // the estimated time; and, if positive, programmatic dependent launch
  fk_slot spare,
      leaves;  // the bytes of workspace that it can use but does not need; the queries that it leaves to decode
  bool has_spare, has_leaves;
  fk_requirement* requirements;
  size_t requirement_count;
  fk_region* regions;
  size_t region_count;
  fk_step* steps;
  size_t step_count;
  fk_report report;
  fk_graph* graph;  // the user's functions, or NULL
  // The first slot of each of the graph's inputs. A tensor's address is followed by the size and stride of each axis,
  // and by the address of its gradient if it is learned.
  fk_slot input_slots[FK_MAX_INPUTS];
  int input_count;
} fk_descriptor;

// `origin` names the text in messages. On failure there is nothing to free.
fk_status fk_descriptor_parse(const char* bytes, size_t size, const char* origin, fk_descriptor* descriptor);
void fk_descriptor_free(fk_descriptor* descriptor);

// Checks the requirements that are known at `stage`, and fails with `status`, naming the first that does not hold.
fk_status fk_descriptor_require(const fk_descriptor* descriptor, fk_stage stage, const int64_t* slots,
                                fk_status status);

// Returns whether `wanted`, a problem's `variant` field, is the descriptor's name or a subset of its tags.
bool fk_descriptor_answers_to(const fk_descriptor* descriptor, const char* wanted);

// Returns whether `wanted` holds the descriptor's name or its family, which is its first tag. `wanted` may be NULL.
bool fk_descriptor_is_named_by(const fk_descriptor* descriptor, const char* wanted);

static inline int64_t fk_report_spill_limit(const fk_report* report) {
  return FK_HARMLESS_SPILL_BYTES + report->spill_allowance;
}

// Returns whether the code has serialised wgmma, or spills enough to matter.
static inline bool fk_report_is_poor(const fk_report* report) {
  return report->serialised || report->spill_bytes > fk_report_spill_limit(report);
}

// Returns why a variant is correct but slow, or an empty text if it is not slow. A slow variant is ranked last.
fk_text fk_descriptor_flaw(const fk_descriptor* descriptor);
