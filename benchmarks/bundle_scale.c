// Time and memory to open a bundle and to plan from it, from 200 variants to 2,000, each with a tuning row.
// It needs a GPU, or FLASHKILN_EMULATE=sm_90a. The descriptors are real; all share the code of the one that is planned.
#include <malloc.h>

#include "build.h"
#include "bundle_writer.h"
#include "measure.h"

enum { OPENINGS = 5, PLANS = 2001, KINDS_FOR_A_V_SIZE = 100 };

static fk_sources generate(const char* dtypes, const char* masks, int sizes, int v_sizes) {
  char text[512];
  snprintf(text, sizeof text,
           "for d = 1, %d do for v = 1, %d do attention { dtype = { %s }, mask = { %s }, head_dim = 8 * d, "
           "v_head_dim = 8 * v, tile = { q = 64, kv = 32 } } end end",
           sizes, v_sizes, dtypes, masks);
  fk_sources sources = {0};
  require_ok(
      fk_sources_from_spec(&(fk_generator){.target = "native"}, &(fk_bytes){text, strlen(text)}, "spec", &sources));
  return sources;
}

static fk_bytes assemble(int count, const fk_variant* compiled) {
  fk_sources sources = generate("'bf16', 'fp16'", "'none', 'causal'", 25, count / KINDS_FOR_A_V_SIZE);
  fk_buffer bundle, rows = {0};
  fk_bundle_begin(&bundle);
  fk_buffer_print(&rows, "dtype\thead_dim\theads\tbatch\tq_len\tkv_len\tvariant\n");
  for (const fk_entry* file = sources.files.entries; file < sources.files.entries + sources.files.count; file++) {
    if (!fk_is_descriptor(file)) continue;
    fk_bundle_add_section(&bundle, FK_SECTION_DESCRIPTOR, &file->bytes);
    fk_bundle_add_section(&bundle, compiled->code_kind, &(fk_bytes){compiled->code, compiled->code_bytes});
    fk_buffer_print(&rows, "bf16\t8\t16\t4\t2048\t2048\t%.*s\n", (int)(strlen(file->path) - strlen(".launch")),
                    file->path);
  }
  fk_bundle_add_section(&bundle, FK_SECTION_TUNING, &rows.bytes);
  fk_bytes bytes;
  require_ok(fk_bundle_finish(&bundle, &bytes));
  fk_bytes_free(&rows.bytes);
  fk_sources_free(&sources);
  return bytes;
}

static double heap_mebibytes(void) { return (double)(mallinfo2().uordblks + mallinfo2().hblkhd) / (1 << 20); }

static void measure(int count, const fk_variant* compiled) {
  fk_bytes bundle = assemble(count, compiled);
  fk_runtime* runtime = NULL;
  double openings[OPENINGS], plans[PLANS];
  const double before = heap_mebibytes();
  for (int i = 0; i < OPENINGS; i++) {
    fk_runtime_destroy(runtime);
    require_ok(fk_runtime_create(&runtime));
    openings[i] = -fk_now();
    require_ok(fk_load_bundle_memory(runtime, bundle.data, bundle.size));
    openings[i] += fk_now();
  }
  const double held = heap_mebibytes() - before, opening = fk_median(openings, OPENINGS);
  for (int i = 0; i < PLANS; i++) {
    const fk_problem problem = {sizeof problem, .dtype = FK_DTYPE_BF16, .head_dim = 8,     .heads = 16,
                                .batch = 4,     .q_len = 1000 + i,      .kv_len = 1000 + i};
    fk_plan* plan = NULL;
    plans[i] = -fk_now();
    require_ok(fk_plan_create(runtime, &problem, &plan));
    plans[i] += fk_now();
    fk_plan_destroy(plan);
  }
  printf("%4d variants: open %5.1f ms (%.0f us each) | %5.1f MiB (%.0f KiB each) | plan %.1f us\n", count,
         1e3 * opening, 1e6 * opening / count, held, 1024 * held / count, 1e6 * fk_median(plans, PLANS));
  fk_runtime_destroy(runtime);
  fk_bytes_free(&bundle);
}

int main(void) {
  fk_sources one = generate("'bf16'", "'none'", 1, 1);
  const fk_toolchain toolchain = {fk_nvrtc_find, .driver_version = fk_driver_version()};
  fk_bytes bytes;
  fk_bundle compiled;
  require_ok(fk_build(&one, &(fk_build_options){.toolchain = &toolchain}, &bytes));
  require_ok(fk_bundle_read(bytes.data, bytes.size, "the first variant", &compiled));
  static const int counts[] = {200, 600, 2000};
  for (size_t i = 0; i < FK_COUNT(counts); i++) measure(counts[i], compiled.variants.items[0]);
  fk_bundle_free(&compiled);
  fk_bytes_free(&bytes);
  fk_sources_free(&one);
  return 0;
}
