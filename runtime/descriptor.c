// Parses a launch descriptor, with one function for each statement, and checks its requirements.
#include "descriptor.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

typedef struct parser {
  fk_descriptor* descriptor;
  fk_scope scope;
  fk_text line;
  bool has_format;
} parser;

static fk_status expect(parser* p, const char* token) {
  return fk_text_take(&p->line, token) ? FK_OK : FK_FAIL(FK_INVALID, "'%s' is missing", token);
}

static fk_status read_expression(parser* p, fk_slot* slot) { return fk_expression_parse(&p->scope, &p->line, slot); }

static fk_status read_plan_expression(parser* p, fk_slot* slot) {
  FK_TRY(read_expression(p, slot));
  if (p->scope.stage_of[*slot] == FK_AT_PLAN) return FK_OK;
  return FK_FAIL(FK_INVALID, "this value is needed by the plan, so it cannot depend on args or on a region");
}

static fk_status read_three(parser* p, fk_slot* first, fk_slot* second, fk_slot* third) {
  FK_TRY(read_expression(p, first));
  FK_TRY(expect(p, ","));
  FK_TRY(read_expression(p, second));
  FK_TRY(expect(p, ","));
  return read_expression(p, third);
}

static fk_status read_constant(parser* p, int64_t* value) {
  fk_slot slot = 0;
  FK_TRY(read_expression(p, &slot));
  const fk_program* program = p->scope.program;
  for (size_t i = 0; i < program->constant_count; i++) {
    *value = program->constants[i].value;
    if (program->constants[i].slot == slot) return FK_OK;
  }
  return FK_FAIL(FK_INVALID, "a constant is needed here");
}

static fk_status read_quoted(parser* p, fk_text* quoted) {
  FK_TRY(expect(p, "\""));
  *quoted = (fk_text){p->line.at, memchr(p->line.at, '"', (size_t)fk_text_length(p->line))};
  if (!quoted->end) return FK_FAIL(FK_INVALID, "the closing '\"' is missing");
  p->line.at = quoted->end + 1;
  return FK_OK;
}

static fk_status copy_name(fk_text name, char to[FK_NAME_BYTES]) {
  const int length = fk_text_length(name);
  if (length == 0 || length >= FK_NAME_BYTES) {
    return FK_FAIL(FK_INVALID, "a name must have 1 to %d characters", FK_NAME_BYTES - 1);
  }
  memcpy(to, name.at, (size_t)length);
  to[length] = '\0';
  return FK_OK;
}

// Reads a name, which is words joined by hyphens.
static fk_status read_name(parser* p, char to[FK_NAME_BYTES]) {
  fk_text name = fk_text_word(&p->line);
  while (p->line.at < p->line.end && *p->line.at == '-') {
    p->line.at++;
    name.end = fk_text_word(&p->line).end;
  }
  return copy_name(name, to);
}

static fk_status read_plan_fact(parser* p, int* fact) {
  const fk_text name = fk_text_word(&p->line);
  *fact = fk_fact_find(name.at, (size_t)fk_text_length(name));
  if (*fact < 0 || *fact >= FK_PLAN_FACT_COUNT) {
    return FK_FAIL(FK_INVALID, "'%.*s' is not a fact of the problem or the device", FK_TEXT_ARGUMENTS(name));
  }
  p->scope.program->named_facts |= UINT64_C(1) << *fact;
  return FK_OK;
}

// ---- Lines about the variant

static fk_status parse_format(parser* p) {
  int64_t format = 0;
  FK_TRY(read_constant(p, &format));
  p->has_format = format == FK_DESCRIPTOR_FORMAT;
  if (p->has_format) return FK_OK;
  return FK_FAIL(FK_INVALID, "format is %" PRId64 "; flashkiln " FK_VERSION " reads %d", format, FK_DESCRIPTOR_FORMAT);
}

static fk_status parse_variant(parser* p) { return read_name(p, p->descriptor->name); }
static fk_status parse_target(parser* p) { return read_name(p, p->descriptor->target); }
static fk_status parse_tags(parser* p) { return read_name(p, p->descriptor->tags); }
static fk_status parse_cost(parser* p) { return read_plan_expression(p, &p->descriptor->cost); }
static fk_status parse_overlaps(parser* p) { return read_plan_expression(p, &p->descriptor->overlaps); }

static fk_status parse_spare(parser* p) {
  p->descriptor->has_spare = true;
  return read_plan_expression(p, &p->descriptor->spare);
}

static fk_status parse_leaves(parser* p) {
  p->descriptor->has_leaves = true;
  return read_plan_expression(p, &p->descriptor->leaves);
}

static fk_status parse_notice(parser* p) { return read_quoted(p, &p->descriptor->notice); }
static fk_status parse_unproven(parser* p) { return read_quoted(p, &p->descriptor->unproven); }
static fk_status parse_advice(parser* p) { return read_quoted(p, &p->descriptor->advice); }

static fk_status parse_spill_allowance(parser* p) {
  int64_t* const bytes = &p->descriptor->report.spill_allowance;
  FK_TRY(read_constant(p, bytes));
  return *bytes < 0 || *bytes > 1 << 20 ? FK_FAIL(FK_INVALID, "spill_allowance must be from 0 to 2^20") : FK_OK;
}

static fk_status parse_toolkits(parser* p) {
  FK_TRY(read_constant(p, &p->descriptor->first_toolkit));
  FK_TRY(expect(p, ","));
  return read_constant(p, &p->descriptor->last_toolkit);
}

static fk_status parse_accept(parser* p) {
  int fact = 0;
  return read_plan_fact(p, &fact);
}

static fk_status add_match(fk_descriptor* d, fk_match match) {
  if (d->match_count == FK_MAX_MATCHES) return FK_FAIL(FK_INVALID, "more than %d matches", FK_MAX_MATCHES);
  d->matches[d->match_count++] = match;
  d->program.named_facts |= UINT64_C(1) << match.fact;
  return FK_OK;
}

static fk_status parse_match(parser* p) {
  fk_match match = {0};
  FK_TRY(read_plan_fact(p, &match.fact));
  if (match.fact == FK_FACT_functions) return FK_FAIL(FK_INVALID, "only a 'functions' line can match functions");
  FK_TRY(expect(p, "="));
  FK_TRY(read_constant(p, &match.value));
  return add_match(p->descriptor, match);
}

static fk_status parse_functions(parser* p) {
  fk_descriptor* d = p->descriptor;
  fk_text text;
  if (d->graph) return FK_FAIL(FK_INVALID, "'functions' is there twice");
  FK_TRY(read_quoted(p, &text));
  FK_TRY(fk_graph_parse(text, &d->graph));
  return add_match(d, (fk_match){FK_FACT_functions, d->graph->id});
}

// Names the slots of the graph's next input.
static fk_status parse_input(parser* p) {
  fk_descriptor* d = p->descriptor;
  if (!d->graph || d->input_count == d->graph->input_count) return FK_FAIL(FK_INVALID, "no function reads this input");
  const fk_graph_input* input = &d->graph->inputs[d->input_count];
  for (int i = 0; i <= 2 * input->axes + input->is_learned; i++) {
    fk_slot slot = 0;
    if (i) FK_TRY(expect(p, ","));
    FK_TRY(fk_scope_new_slot(&p->scope, FK_AT_RUN, &slot));
    FK_TRY(fk_scope_bind(&p->scope, fk_text_word(&p->line), slot));
    if (!i) d->input_slots[d->input_count] = slot;
  }
  d->input_count++;
  return FK_OK;
}

static fk_status parse_let(parser* p) {
  const fk_text name = fk_text_word(&p->line);
  fk_slot slot = 0;
  FK_TRY(expect(p, "="));
  FK_TRY(read_expression(p, &slot));
  return fk_scope_bind(&p->scope, name, slot);
}

static fk_status parse_require(parser* p) {
  fk_requirement* requirement = FK_PUSH(p->descriptor->requirements, p->descriptor->requirement_count);
  if (!requirement) return FK_NO_MEMORY();
  fk_text subject = p->line;
  requirement->subject_name = fk_text_word(&subject);
  FK_TRY(read_expression(p, &requirement->subject));
  FK_TRY(expect(p, ","));
  FK_TRY(read_expression(p, &requirement->holds));
  requirement->stage = p->scope.stage_of[requirement->subject] | p->scope.stage_of[requirement->holds];
  FK_TRY(expect(p, ","));
  return read_quoted(p, &requirement->rule);
}

static fk_status parse_region(parser* p) {
  fk_region* region = FK_PUSH(p->descriptor->regions, p->descriptor->region_count);
  if (!region) return FK_NO_MEMORY();
  const fk_text name = fk_text_word(&p->line);
  region->zeroed = fk_text_take(&p->line, "zeroed");
  if (!region->zeroed) FK_TRY(expect(p, "scratch"));
  FK_TRY(expect(p, "="));
  FK_TRY(read_plan_expression(p, &region->bytes));
  FK_TRY(fk_scope_new_slot(&p->scope, FK_AT_RUN, &region->address));
  return fk_scope_bind(&p->scope, name, region->address);
}

static fk_status parse_report(parser* p) {
  fk_report* report = &p->descriptor->report;
  int64_t* const numbers[] = {&report->registers, &report->spill_bytes, &report->serialised};
  for (size_t i = 0; i < FK_COUNT(numbers); i++) {
    FK_TRY(read_constant(p, numbers[i]));
    FK_TRY(expect(p, ","));
  }
  fk_text compiler;
  FK_TRY(read_quoted(p, &compiler));
  return copy_name(compiler, report->compiler);
}

static fk_status parse_step(parser* p) {
  fk_step* step = FK_PUSH(p->descriptor->steps, p->descriptor->step_count);
  if (!step) return FK_NO_MEMORY();
  FK_TRY(fk_scope_constant(&p->scope, 0, &step->shared_bytes));
  FK_TRY(fk_scope_constant(&p->scope, 1, &step->when));
  step->grid = step->cluster = step->threads = step->when;
  return read_name(p, step->kernel);
}

// ---- Lines about the latest step

static fk_step* latest_step(const parser* p) { return &p->descriptor->steps[p->descriptor->step_count - 1]; }

static fk_status parse_when(parser* p) { return read_expression(p, &latest_step(p)->when); }
static fk_status parse_grid(parser* p) { return read_expression(p, &latest_step(p)->grid); }
static fk_status parse_threads(parser* p) { return read_plan_expression(p, &latest_step(p)->threads); }

static fk_status parse_cluster(parser* p) {
  latest_step(p)->may_cluster = true;
  return read_plan_expression(p, &latest_step(p)->cluster);
}

static fk_status parse_shared(parser* p) {
  int64_t bytes = 0;  // a constant, because all plans of a kernel share its shared-memory limit
  FK_TRY(read_constant(p, &bytes));
  return fk_scope_constant(&p->scope, bytes, &latest_step(p)->shared_bytes);
}

// Reads "NAME =", and places the field as C would: each is aligned to its size.
static fk_status begin_field(parser* p, size_t bytes, uint16_t* offset) {
  fk_step* step = latest_step(p);
  const size_t start = (step->argument_bytes + bytes - 1) / bytes * bytes;
  step->argument_bytes = start + bytes;
  if (step->argument_bytes > FK_MAX_ARGUMENT_BYTES) {
    return FK_FAIL(FK_INVALID, "the arguments take more than %d bytes", FK_MAX_ARGUMENT_BYTES);
  }
  *offset = (uint16_t)start;
  fk_text_word(&p->line);
  return expect(p, "=");
}

static fk_status parse_scalar(parser* p, uint16_t bytes) {
  fk_step* step = latest_step(p);
  fk_scalar* scalar = FK_PUSH(step->scalars, step->scalar_count);
  if (!scalar) return FK_NO_MEMORY();
  scalar->bytes = fk_text_take(&p->line, "*") ? 8 : bytes;
  FK_TRY(begin_field(p, scalar->bytes, &scalar->offset));
  return read_expression(p, &scalar->value);
}

static fk_status parse_1_byte(parser* p) { return parse_scalar(p, 1); }
static fk_status parse_2_bytes(parser* p) { return parse_scalar(p, 2); }
static fk_status parse_4_bytes(parser* p) { return parse_scalar(p, 4); }
static fk_status parse_8_bytes(parser* p) { return parse_scalar(p, 8); }

static fk_status parse_tensor_map(parser* p) {
  fk_step* step = latest_step(p);
  fk_tensor_map* map = FK_PUSH(step->maps, step->map_count);
  if (!map) return FK_NO_MEMORY();
  FK_TRY(begin_field(p, FK_TENSOR_MAP_BYTES, &map->offset));
  return read_three(p, &map->address, &map->element_bytes, &map->swizzle_bytes);
}

static fk_status parse_axis(parser* p) {
  const fk_step* step = latest_step(p);
  fk_tensor_map* map = step->map_count ? &step->maps[step->map_count - 1] : NULL;
  if (!map || map->rank == FK_MAX_AXES) return FK_FAIL(FK_INVALID, "a TensorMap takes 1 to %d axes", FK_MAX_AXES);
  const int axis = map->rank++;
  return read_three(p, &map->extent[axis], &map->stride[axis], &map->box[axis]);
}

// clang-format off
static const struct {
  const char* keyword;
  fk_status (*parse)(parser*);
  bool in_step;
} statements[] = {
  {"format", parse_format, false}, {"variant", parse_variant, false}, {"target", parse_target, false},
  {"match", parse_match, false},   {"accept", parse_accept, false},   {"require", parse_require, false},
  {"let", parse_let, false},       {"region", parse_region, false},   {"cost", parse_cost, false},
  {"report", parse_report, false}, {"notice", parse_notice, false},   {"toolkits", parse_toolkits, false},
  {"tags", parse_tags, false},     {"step", parse_step, false},       {"overlaps", parse_overlaps, false},
  {"spare", parse_spare, false},   {"leaves", parse_leaves, false},   {"input", parse_input, false},
  {"functions", parse_functions, false}, {"spill_allowance", parse_spill_allowance, false},
  {"unproven", parse_unproven, false}, {"advice", parse_advice, false},

  {"when", parse_when, true},      {"grid", parse_grid, true},        {"threads", parse_threads, true},
  {"shared", parse_shared, true},  {"axis", parse_axis, true},        {"TensorMap", parse_tensor_map, true},
  {"u16", parse_2_bytes, true},    {"int", parse_4_bytes, true},      {"u32", parse_4_bytes, true},
  {"float", parse_4_bytes, true},  {"i64", parse_8_bytes, true},      {"u64", parse_8_bytes, true},
  {"u8", parse_1_byte, true},      {"cluster", parse_cluster, true},
};
// clang-format on

static bool at_end_of_line(parser* p) { return fk_text_take(&p->line, "#") || p->line.at == p->line.end; }

static fk_status parse_line(parser* p) {
  if (at_end_of_line(p)) return FK_OK;
  const fk_text keyword = fk_text_word(&p->line);
  if (!p->has_format && !fk_text_is(keyword, "format")) return FK_FAIL(FK_INVALID, "the first line must be 'format'");
  for (size_t i = 0; i < FK_COUNT(statements); i++) {
    if (!fk_text_is(keyword, statements[i].keyword)) continue;
    if (statements[i].in_step && !p->descriptor->step_count) {
      return FK_FAIL(FK_INVALID, "'%s' must follow a step", statements[i].keyword);
    }
    FK_TRY(statements[i].parse(p));
    return at_end_of_line(p) ? FK_OK : FK_FAIL(FK_INVALID, "unexpected '%.*s'", FK_TEXT_ARGUMENTS(p->line));
  }
  return FK_FAIL(FK_INVALID, "unknown keyword '%.*s'", FK_TEXT_ARGUMENTS(keyword));
}

static fk_status parse_lines(parser* p, fk_text text, const char* origin) {
  FK_TRY(fk_scope_constant(&p->scope, 0, &p->descriptor->cost));
  p->descriptor->overlaps = p->descriptor->cost;
  for (int number = 1; text.at < text.end; number++) {
    p->line = fk_text_line(&text);
    const fk_status status = parse_line(p);
    if (status) return FK_FAIL(status, "%s:%d: %s", origin, number, fk_last_error());
  }
  const fk_descriptor* d = p->descriptor;
  if (d->graph && d->input_count < d->graph->input_count) {
    return FK_FAIL(FK_INVALID, "%s: each input of the functions needs an 'input' line", origin);
  }
  if (*d->name && *d->target && d->step_count) return FK_OK;
  return FK_FAIL(FK_INVALID, "%s: a descriptor needs a variant, a target and a step", origin);
}

fk_status fk_descriptor_parse(const char* bytes, size_t size, const char* origin, fk_descriptor* descriptor) {
  fk_text text;
  FK_TRY(fk_text_open(bytes, size, 1, origin, &text));
  *descriptor = (fk_descriptor){.text = strndup(text.at, (size_t)fk_text_length(text))};
  if (!descriptor->text) return FK_NO_MEMORY();

  parser p = {.descriptor = descriptor};
  fk_scope_begin(&p.scope, &descriptor->program);
  const fk_status status = parse_lines(&p, fk_text_of(descriptor->text), origin);
  fk_scope_end(&p.scope);
  if (status) fk_descriptor_free(descriptor);
  return status;
}

void fk_descriptor_free(fk_descriptor* descriptor) {
  for (size_t i = 0; i < descriptor->step_count; i++) {
    free(descriptor->steps[i].scalars);
    free(descriptor->steps[i].maps);
  }
  free(descriptor->steps);
  free(descriptor->regions);
  free(descriptor->requirements);
  fk_program_free(&descriptor->program);
  free(descriptor->graph);
  free(descriptor->text);
  *descriptor = (fk_descriptor){0};
}

fk_status fk_descriptor_require(const fk_descriptor* descriptor, fk_stage stage, const int64_t* slots,
                                fk_status status) {
  for (size_t i = 0; i < descriptor->requirement_count; i++) {
    const fk_requirement* r = &descriptor->requirements[i];
    if (r->stage != stage || slots[r->holds]) continue;
    return FK_FAIL(status, "%.*s is %" PRId64 "; %.*s", FK_TEXT_ARGUMENTS(r->subject_name), slots[r->subject],
                   FK_TEXT_ARGUMENTS(r->rule));
  }
  return FK_OK;
}

static bool has_tag(const char* all, fk_text wanted) {
  for (fk_text tags = fk_text_of(all); tags.at < tags.end;) {
    const fk_text tag = fk_text_until(&tags, '-');
    const int length = fk_text_length(tag);
    if (length == fk_text_length(wanted) && memcmp(tag.at, wanted.at, (size_t)length) == 0) return true;
  }
  return false;
}

bool fk_descriptor_answers_to(const fk_descriptor* descriptor, const char* wanted) {
  if (strcmp(wanted, descriptor->name) == 0) return true;
  for (fk_text tags = fk_text_of(wanted); tags.at < tags.end;) {
    if (!has_tag(descriptor->tags, fk_text_until(&tags, '-'))) return false;
  }
  return true;
}

bool fk_descriptor_is_named_by(const fk_descriptor* descriptor, const char* wanted) {
  fk_text tags = fk_text_of(descriptor->tags);
  return wanted && (strcmp(wanted, descriptor->name) == 0 || has_tag(wanted, fk_text_until(&tags, '-')));
}

fk_text fk_descriptor_flaw(const fk_descriptor* descriptor) {
  const fk_report* report = &descriptor->report;
  const char* flaw = report->serialised          ? "its wgmma is serialised"
                     : fk_report_is_poor(report) ? "it spills registers"
                                                 : NULL;
  return flaw && !descriptor->notice.at ? fk_text_of(flaw) : descriptor->notice;
}
