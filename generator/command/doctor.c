// `flashkiln doctor` tries each thing that a first call needs, and says what to do about those that fail.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "cases.h"
#include "command.h"
#include "quirks.h"
#include "runtime.h"
#include "tuning.h"
#include "write.h"

#define TARGET_WITHOUT_GPU "sm_80"
#define UNPROVEN_KERNELS "the kernels for this GPU's own tensor cores have never run on one, so slower ones are chosen"
#define TUNE_YOUR_PROBLEMS \
  "Run `flashkiln tune` on your problems, as in `flashkiln tune --dtype bf16 --head-dim 128 --mask causal`."

enum { OLDEST_DRIVER = 12000 };

// With a warning kernels still run; with a problem they do not.
typedef enum verdict { OK, WARNING, PROBLEM, VERDICT_COUNT } verdict;

typedef struct doctor {
  const fk_options* options;
  int counts[VERDICT_COUNT];
  fk_bytes probe;                    // the bundle of a small kernel, if it compiled
  char probe_target[FK_NAME_BYTES];  // the target for which the probe was last compiled
} doctor;

// To print a finding, call begin_finding, then fk_say with what was found, and then end_finding.
static void begin_finding(doctor* d, verdict v, const char* subject) {
  static const char* const names[] = {[OK] = "ok", [WARNING] = "warning", [PROBLEM] = "problem"};
  d->counts[v]++;
  fk_open_item();
  fk_say("{status:%-8s} {subject:%-8s} ", names[v], subject);
}

static void end_finding(const char* advice) {
  fk_say("\n");
  if (advice) fk_say("%18s{advice:%s}\n", "", advice);
  fk_close();
}

static void report(doctor* d, verdict v, const char* subject, const char* message, const char* advice) {
  begin_finding(d, v, subject);
  fk_say("{message:%s}", message);
  end_finding(advice);
}

// ---- The driver

static const char* driver_advice(void) {
  if (fk_emulating()) return "Unset FLASHKILN_EMULATE; or, in a build tree, set it to a target such as sm_90a.";
  if (!strstr(fk_last_error(), "no usable GPU")) {
    return "Install NVIDIA's driver, 525 or later; start a container with --gpus all. `build` works without one.";
  }
  if (getenv("CUDA_VISIBLE_DEVICES")) return "CUDA_VISIBLE_DEVICES is set: unset it, or name a GPU of `nvidia-smi -L`.";
  return "See whether `nvidia-smi` lists a GPU. After updating the driver, reboot.";
}

// Returns the count of GPUs.
static int examine_driver(doctor* d) {
  const fk_driver* driver = NULL;
  int count = 0;
  if (fk_driver_open(&driver) || FK_DRIVER(driver, cuDeviceGetCount, &count) ||
      (!count && FK_FAIL(FK_UNAVAILABLE, "the NVIDIA driver found no usable GPU"))) {
    report(d, PROBLEM, "driver", fk_last_error(), driver_advice());
    return 0;
  }
  const int version = fk_driver_version();
  const bool is_old = version < OLDEST_DRIVER;
  begin_finding(d, is_old ? PROBLEM : OK, "driver");
  fk_say("for CUDA {cuda_major:%d}.{cuda_minor:%d}, with {gpus:%d} GPU%s", version / 1000, version % 1000 / 10, count,
         count == 1 ? "" : "s");
  end_finding(is_old ? "Update NVIDIA's driver to 525 or later." : NULL);
  return count;
}

// ---- NVRTC and the GPUs

static double first_proven(void* seen, const fk_descriptor* descriptor) {
  return descriptor->unproven.at || (*(int*)seen)++ ? -1 : 0;
}

static fk_status report_compiler(doctor* d, const fk_toolchain* toolchain) {
  fk_bundle bundle;
  fk_compiler compiler;
  FK_TRY(fk_bundle_read(d->probe.data, d->probe.size, "the test kernel", &bundle));
  const fk_descriptor* descriptor = &bundle.variants.items[0]->descriptor;
  const fk_status status = fk_nvrtc_find(toolchain, descriptor, &compiler);
  if (!status) {
    begin_finding(d, OK, "NVRTC");
    fk_say("{compiler:%s} compiles for {target:%s}, from {path:%s}", descriptor->report.compiler, descriptor->target,
           compiler.path);
    end_finding(NULL);
  }
  fk_bundle_free(&bundle);
  return status;
}

// Compiles without the disk cache, which would hide a broken compiler. `target` is "native" for the GPU's own.
static void examine_compiler(doctor* d, const char* target, int ordinal) {
  static char spec[] = "attention { dtype = 'fp16', head_dim = 16 }";
  const fk_generator generator = {.overrides = d->options->overrides, .target = target, .device = ordinal};
  const fk_toolchain toolchain = {.find = fk_nvrtc_find, .driver_version = fk_driver_version()};
  int seen = 0;
  const fk_build_options build = {.toolchain = &toolchain, .rank = first_proven, .user = &seen};
  fk_sources sources = {0};
  fk_bytes_free(&d->probe);
  if (fk_sources_from_spec(&generator, &(fk_bytes){spec, strlen(spec)}, "the test kernel", &sources)) {
    report(d, PROBLEM, "settings", fk_last_error(), "Mend or unset FLASHKILN_TARGET and FLASHKILN_OVERRIDES.");
  } else if (fk_build(&sources, &build, &d->probe) || report_compiler(d, &toolchain)) {
    report(d, PROBLEM, "NVRTC", fk_last_error(),
           fk_environment("FLASHKILN_NVRTC")
               ? "Unset FLASHKILN_NVRTC, or set it to the path of a libnvrtc.so that suits the driver and the GPU."
               : "Install NVRTC with pip or NVIDIA's toolkit. Until then, only bundles that were built elsewhere run.");
  }
  fk_sources_free(&sources);
}

static fk_status run_probe(doctor* d, const fk_device* device, fk_runtime* runtime) {
  FK_TRY(fk_load_bundle_memory(runtime, d->probe.data, d->probe.size));
  const fk_descriptor* descriptor = &runtime->catalog.variants.items[0]->descriptor;
  for (const fk_case* c = fk_cases; c < fk_cases + fk_case_count; c++) {
    fk_accuracy accuracy;
    if (!(c->flags & FK_CASE_QUICK) || !fk_case_applies(c, descriptor)) continue;
    FK_TRY(fk_case_run(c, runtime, device, descriptor, &accuracy));
  }
  const bool is_slow = fk_text_length(descriptor->notice) > 0;
  begin_finding(d, is_slow ? WARNING : OK, "kernel");
  fk_say("{variant:%s} matches FP64 on GPU {device:%d}", descriptor->name, device->ordinal);
  if (is_slow) fk_say(", but: {message:%.*s}", FK_TEXT_ARGUMENTS(descriptor->notice));
  end_finding(is_slow ? "Results are right. For faster kernels, start a record with `flashkiln draft`." : NULL);
  if (descriptor->advice.at) report(d, WARNING, "kernel", UNPROVEN_KERNELS, TUNE_YOUR_PROBLEMS);
  return FK_OK;
}

// Returns whether the GPU has a target.
static bool examine_gpu(doctor* d, int ordinal) {
  fk_options options = *d->options;
  options.problem.device = ordinal;
  fk_device device;
  fk_target target;
  if (fk_device_open(ordinal, &device) || fk_target_find(&options, "native", &target)) {
    begin_finding(d, PROBLEM, "GPU");
    fk_say("{device:%d}: {message:%s}", ordinal, fk_last_error());
    end_finding(fk_environment("FLASHKILN_TARGET") || options.overrides
                    ? "Mend or unset FLASHKILN_TARGET and FLASHKILN_OVERRIDES."
                    : "Use a working GPU from Pascal on; CUDA_VISIBLE_DEVICES can hide this one.");
    return false;
  }
  char name[FK_NAME_BYTES];
  fk_device_name(&device, name);
  begin_finding(d, OK, "GPU");
  fk_say("{device:%d}: {name:%s}, {sm_count:%" PRId64 "} SMs{capability=%" PRId64
         "}; target {target:%s} ({verified:%s})",
         ordinal, name, device.sm_count, device.capability, target.name, target.evidence);
  fk_say("{flops_per_cycle=%" PRId64 "}", fk_flops_per_cycle(&target, &device));
  end_finding(NULL);
  if (fk_lacks_tensor_cores(&device)) report(d, WARNING, "GPU", FK_NO_TENSOR_CORES, NULL);

  char compiled_for[FK_NAME_BYTES];
  snprintf(compiled_for, sizeof compiled_for, "%.80s on %" PRId64, target.name, device.capability);
  if (strcmp(compiled_for, d->probe_target) != 0) examine_compiler(d, "native", ordinal);
  memcpy(d->probe_target, compiled_for, sizeof compiled_for);
  fk_runtime* runtime = NULL;
  if (d->probe.data && (fk_runtime_create(&runtime) || run_probe(d, &device, runtime))) {
    begin_finding(d, PROBLEM, "kernel");
    fk_say("on GPU {device:%d}: {message:%s}", ordinal, fk_last_error());
    end_finding(
        "See in `nvidia-smi` that the GPU has free memory and may be shared. If so, add this report to a bug report.");
  }
  fk_runtime_destroy(runtime);
  return true;
}

// ---- Files and settings

static fk_status try_writing(const fk_cache* cache) {
  char path[FK_PATH_BYTES], byte = 0;
  if (!*cache->folder) return FK_FAIL(FK_UNAVAILABLE, "there is none: neither HOME nor FLASHKILN_CACHE_DIR is set");
  FK_TRY(fk_path(path, "%s/doctor-%d", cache->folder, getpid()));
  FK_TRY(fk_write_own_file(path, &(fk_bytes){&byte, 1}));
  unlink(path);
  return FK_OK;
}

static void examine_cache(doctor* d) {
  fk_cache cache;
  fk_cache_listing listing = {0};
  if (fk_cache_open(NULL, 0, &cache)) {
    report(d, PROBLEM, "cache", fk_last_error(), "Mend or unset FLASHKILN_CACHE_LIMIT and FLASHKILN_CACHE_DIR.");
  } else if (try_writing(&cache) || fk_cache_list(&cache, &listing)) {
    report(d, WARNING, "cache", fk_last_error(),
           "Set FLASHKILN_CACHE_DIR to a writable folder with room, or each process will compile again.");
  } else {
    begin_finding(d, OK, "cache");
    fk_say_cache_use(&cache, &listing);
    end_finding(NULL);
  }
  free(listing.files);
}

static void examine_settings(doctor* d) {
  fk_table tuning = {0};
  if (fk_tuning_load_all(d->options->overrides, &tuning)) {
    report(d, PROBLEM, "tuning", fk_last_error(), "Mend or remove the table; FLASHKILN_TUNING=0 uses none.");
  } else if (*tuning.warning) {
    report(d, WARNING, "tuning", tuning.warning, "The table's rows are used all the same.");
  }
  fk_table_free(&tuning);
  if (fk_emulating()) {
    report(d, WARNING, "settings", "kernels run in the CPU emulator", "Unset FLASHKILN_EMULATE to use a GPU.");
  }
  if (fk_environment_is_off("FLASHKILN_JIT")) {
    report(d, WARNING, "settings", "programs run only the bundles that they load", "Unset FLASHKILN_JIT to compile.");
  }
}

fk_status fk_command_doctor(const fk_options* options) {
  doctor d = {.options = options};
  fk_say("flashkiln {version:%s}\n", fk_version());
  fk_open_list("findings");
  int usable = 0;
  for (int ordinal = 0, count = examine_driver(&d); ordinal < count; ordinal++) usable += examine_gpu(&d, ordinal);
  if (!usable && !fk_emulating()) examine_compiler(&d, TARGET_WITHOUT_GPU, 0);
  examine_cache(&d);
  examine_settings(&d);
  fk_close();
  fk_bytes_free(&d.probe);
  const int problems = d.counts[PROBLEM], warnings = d.counts[WARNING];
  fk_say("{problems:%d} problem%s, {warnings:%d} warning%s\n", problems, problems == 1 ? "" : "s", warnings,
         warnings == 1 ? "" : "s");
  return problems ? FK_FAIL(FK_UNAVAILABLE, "this machine is not ready; each problem says what to do") : FK_OK;
}
