// `flashkiln build` compiles a bundle, and `flashkiln inspect` lists the variants of one.
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>

#include "command.h"
#include "write.h"

static int64_t most_shared_bytes(const fk_descriptor* descriptor) {
  int64_t slots[FK_MAX_SLOTS], most = 0;
  fk_program_plan(&descriptor->program, &(fk_facts){0}, slots);
  for (size_t i = 0; i < descriptor->step_count; i++) {
    if (slots[descriptor->steps[i].shared_bytes] > most) most = slots[descriptor->steps[i].shared_bytes];
  }
  return most;
}

int fk_name_width(const fk_variants* variants) {
  size_t width = strlen("variant");
  for (size_t i = 0; i < variants->count; i++) {
    const size_t length = strlen(variants->items[i]->descriptor.name);
    if (length > width) width = length;
  }
  return (int)width;
}

static void print_variants(const fk_variants* variants) {
  const int width = fk_name_width(variants);
  fk_say("%-*s  registers  shared bytes  spill bytes  compiler\n", width, "variant");
  fk_open_list("variants");
  for (size_t i = 0; i < variants->count; i++) {
    const fk_descriptor* d = &variants->items[i]->descriptor;
    const char* flaw = d->report.serialised            ? "  wgmma is serialised: ranked last"
                       : fk_report_is_poor(&d->report) ? "  spills: ranked last"
                                                       : "";
    fk_open_item();
    fk_say("{variant:%-*s}{target=%s}  {registers:%9" PRId64 "}  {shared_bytes:%12" PRId64 "}", width, d->name,
           d->target, d->report.registers, most_shared_bytes(d));
    fk_say("  {spill_bytes:%11" PRId64 "}  {compiler:%s}%s{serialised?%d}\n", d->report.spill_bytes, d->report.compiler,
           flaw, d->report.serialised != 0);
    fk_close();
  }
  fk_close();
}

static fk_status require_fast(const fk_variants* variants) {
  for (size_t i = 0; i < variants->count; i++) {
    const fk_descriptor* d = &variants->items[i]->descriptor;
    if (d->report.serialised) return FK_FAIL(FK_COMPILE_FAILED, "--strict: the wgmma of %s is serialised", d->name);
    if (d->report.spill_bytes <= fk_report_spill_limit(&d->report)) continue;
    return FK_FAIL(FK_COMPILE_FAILED, "--strict: %s spills %" PRId64 " bytes; the limit is %" PRId64, d->name,
                   d->report.spill_bytes, fk_report_spill_limit(&d->report));
  }
  return FK_OK;
}

static fk_status list_bundle(const fk_bytes* bytes, const char* origin, bool strict) {
  fk_bundle bundle;
  FK_TRY(fk_bundle_read(bytes->data, bytes->size, origin, &bundle));
  print_variants(&bundle.variants);
  fk_say("{tuning_rows=%zu}", bundle.tuning.count);
  if (bundle.tuning.count) fk_say("and %zu tuning row%s\n", bundle.tuning.count, bundle.tuning.count == 1 ? "" : "s");
  const fk_status status = strict ? require_fast(&bundle.variants) : FK_OK;
  fk_bundle_free(&bundle);
  return status;
}

static fk_status check_paths(const fk_options* options) {
  struct stat input, output;
  if (stat(options->input, &input) != 0) return FK_OK;  // reading the input will report the error
  if (S_ISDIR(input.st_mode) && (options->target || options->candidates)) {
    return FK_FAIL(FK_INVALID, "%s applies to a spec; the source in %s is generated already",
                   options->target ? "--target" : "--candidates", options->input);
  }
  if (stat(options->output, &output) == 0 && output.st_dev == input.st_dev && output.st_ino == input.st_ino) {
    return FK_FAIL(FK_INVALID, "the bundle would overwrite its input, %s", options->input);
  }
  return FK_OK;
}

fk_status fk_command_build(const fk_options* options) {
  FK_TRY(check_paths(options));
  fk_sources sources;
  fk_bytes bundle = {0};
  fk_status status = fk_input_sources(options, NULL, &sources);
  if (!status) status = fk_input_compile(options, &sources, false, NULL, &bundle);
  if (!status) status = list_bundle(&bundle, options->output, options->strict);
  if (!status) status = fk_write_file(options->output, &bundle);
  if (!status)
    fk_say("wrote {output:%s} (%zu KiB){bytes=%zu}\n", options->output, (bundle.size + 1023) / 1024, bundle.size);
  fk_bytes_free(&bundle);
  fk_sources_free(&sources);
  return status;
}

fk_status fk_command_inspect(const fk_options* options) {
  fk_bytes bundle;
  FK_TRY(fk_file_read(options->input, FK_MAX_FILE_MIB, &bundle));
  const fk_status status = list_bundle(&bundle, options->input, false);
  fk_bytes_free(&bundle);
  return status;
}
