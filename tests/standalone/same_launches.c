// Gives seeded random problems and arguments both to the runtime and to a standalone folder's host code, and requires
// the same sizes, refusals, memsets and launches from both, with the same bytes in each kernel's argument. No kernel is
// compiled or run: the driver's functions for that are replaced here.
//
//   FLASHKILN_EMULATE=sm_90a:132,sm_80:108 test_same_launches GENERATED_FOLDER STANDALONE_LIBRARY CALLS
//
// It prints the name of each step that was launched, and then the counts of accepted and refused calls.
#include <inttypes.h>

#include "cases.h"
#include "cudart.h"
#include "measure.h"
#include "runtime.h"
#include "sources.h"
#include "standalone.h"

// ---- A driver that only writes down what it is asked to do. A library is a descriptor, and a kernel one of its steps.

static fk_buffer transcript;
static fk_files launched;  // only the paths are used
static const fk_runtime* runtime;

static cu_result get_kernel(cu_kernel* kernel, cu_library library, const char* name) {
  const fk_step* step = ((const fk_descriptor*)library)->steps;
  while (strcmp(step->kernel, name) != 0) step++;
  return *kernel = (cu_kernel)step, 0;
}

static cu_result get_function(cu_function* function, cu_kernel kernel) { return *function = (cu_function)kernel, 0; }

static cu_result set_attribute(int attribute, int value, cu_kernel kernel, int device) {
  return (void)attribute, (void)value, (void)kernel, (void)device, 0;
}

static cu_result note_memset(void* to, unsigned char value, size_t bytes, void* stream) {
  return fk_buffer_print(&transcript, "memset %p %d %zu on %p\n", to, value, bytes, stream), 0;
}

static void note_bytes(const unsigned char* argument, size_t offset, size_t bytes) {
  fk_buffer_print(&transcript, " %zu:", offset);
  for (size_t i = 0; i < bytes; i++) fk_buffer_print(&transcript, "%02x", argument[offset + i]);
}

static const fk_descriptor* owner_of(const fk_step* step) {
  fk_variant* const* variant = runtime->catalog.variants.items;
  while ((uintptr_t)step - (uintptr_t)(*variant)->descriptor.steps >=
         (*variant)->descriptor.step_count * sizeof *step) {
    variant++;
  }
  return &(*variant)->descriptor;
}

// The padding between fields, and what the emulator leaves unwritten of a tensor map, may hold anything.
static cu_result note_launch(const cu_launch* launch, cu_function function, void** arguments, void** extra) {
  enum { MAP_HEAD_BYTES = 20, MAP_BODY_OFFSET = 24, MAP_BODY_BYTES = 98 };  // see emulator/tensor_map.h
  const fk_step* step = (const fk_step*)function;
  char name[FK_PATH_BYTES];
  int device = -1;
  const fk_driver* driver = NULL;
  require_ok(fk_driver_open(&driver));
  driver->cuCtxGetDevice(&device);
  require_ok(fk_path(name, "%s %s", owner_of(step)->name, step->kernel));
  require_ok(fk_files_add(&launched, name, "", 0));
  fk_buffer_print(
      &transcript, "%s <<<%u, %u, %u, %p>>> on device %d", name, launch->grid[0] * launch->grid[1] * launch->grid[2],
      launch->threads[0] * launch->threads[1] * launch->threads[2], launch->shared_bytes, launch->stream, device);
  for (const cu_launch_attribute* a = launch->attributes; a < launch->attributes + launch->attribute_count; a++) {
    fk_buffer_print(&transcript, " %d=(%d %d %d)", a->id, a->value[0], a->value[1], a->value[2]);
  }
  for (size_t i = 0; i < step->scalar_count; i++)
    note_bytes(*arguments, step->scalars[i].offset, step->scalars[i].bytes);
  for (size_t i = 0; i < step->map_count; i++) {
    note_bytes(*arguments, step->maps[i].offset, MAP_HEAD_BYTES);
    note_bytes(*arguments, step->maps[i].offset + MAP_BODY_OFFSET, MAP_BODY_BYTES);
  }
  return fk_buffer_print(&transcript, "\n"), extra != NULL;
}

static fk_runtime* load_descriptors(const char* folder) {
  fk_driver* driver = NULL;
  require_ok(fk_driver_open((const fk_driver**)&driver));
  driver->cuLibraryGetKernel = get_kernel, driver->cuKernelGetFunction = get_function;
  driver->cuKernelSetAttribute = set_attribute;
  driver->cuMemsetD8Async = note_memset, driver->cuLaunchKernelEx = note_launch;

  fk_runtime* loaded = NULL;
  fk_sources sources = {0};
  fk_bundle bundle;
  require_ok(fk_runtime_create(&loaded));
  require_ok(fk_sources_from_folder(folder, &sources));
  require_ok(fk_sources_describe(&sources, &bundle));
  fk_sources_free(&sources);
  for (size_t i = 0; i < bundle.variants.count; i++) {
    fk_variant* variant = bundle.variants.items[i];
    variant->code_kind = FK_SECTION_EMULATOR_CODE, variant->library = (cu_library)&variant->descriptor;
  }
  require_ok(fk_runtime_adopt(loaded, &bundle));
  return loaded;
}

// ---- Random calls

static int64_t below(int64_t end) {
  static uint64_t draws;
  return (int64_t)(fk_split_mix(1, draws++) % (uint64_t)end);
}

static bool one_in(int64_t count) { return below(count) == 0; }

// Small sizes are as likely as large ones, and powers of 2 are common, as they are in tuning rows.
static int64_t random_size(int most_log2) {
  const int64_t power = INT64_C(1) << below(most_log2 + 1);
  return one_in(2) ? power : 1 + below(power);
}

static void* random_address(bool is_wanted) {
  return is_wanted ? (void*)(uintptr_t)((1 + below(1 << 30)) << 8) : NULL;  // NOLINT(performance-no-int-to-ptr)
}

static fk_problem random_problem(const fk_descriptor* descriptor) {
  fk_problem p = fk_variant_kind(descriptor);
  fk_device device;
  int device_count = 0;
  require_ok(fk_device_open(0, &device));
  device.driver->cuDeviceGetCount(&device_count);
  do {  // now and then, the device is of another kind or does not exist
    p.device = below(device_count + 1);
  } while ((fk_device_open(p.device, &device) || fk_variant_suits(descriptor, &device)) && !one_in(50));
  if (!one_in(4)) p.variant = one_in(8) && p.pass != FK_PASS_DECODE ? "default" : NULL;
  if (!p.variant && p.pass == FK_PASS_DECODE && one_in(2)) p.pass = FK_PASS_FORWARD;
  if (fk_is_helper(p.pass)) p.dtype = FK_DTYPE_BF16, p.head_dim = 64, p.packed = one_in(2);
  p.kv_heads = random_size(4), p.heads = p.kv_heads * random_size(4), p.batch = random_size(6);
  p.kv_len = one_in(30) ? below(2) << 31 : random_size(15);
  p.q_len = p.indices ? 1 : one_in(3) ? p.kv_len : random_size(one_in(2) ? 3 : 14);
  if (fk_reads_diagonal(&p)) p.diagonal = below(2), p.causal_offset = one_in(4) ? below(600) - 300 : 0;
  if (p.mask == FK_MASK_WINDOW) p.window_left = one_in(8) ? INT64_MAX : random_size(12), p.window_right = below(3);
  p.deterministic = one_in(4), p.batch_invariant = one_in(10);
  p.spare_sms = one_in(6) ? below(20) : 0, p.workspace_limit = one_in(6) ? random_size(27) : 0;
  p.exact_sizes = one_in(3);
  p.accumulate = p.pass == FK_PASS_BACKWARD && p.out_dtype == FK_DTYPE_FP32 && one_in(2);
  return p;
}

static fk_tensor random_tensor(bool is_wanted) {
  return (fk_tensor){random_address(is_wanted), 32 * random_size(24), 32 * random_size(8), 32 * random_size(12)};
}

static void add_tensors(const fk_problem* p, fk_args* a) {
  fk_tensor* const always[] = {&a->q,   &a->k,   &a->v,     &a->o,     &a->lse,     &a->d_o,       &a->d_q,
                               &a->d_k, &a->d_v, &a->new_k, &a->new_v, &a->other_o, &a->other_lse, &a->mask_source};
  for (size_t i = 0; i < FK_COUNT(always); i++) {
    always[i]->data = random_address(true);
    if (one_in(4) || !always[i]->token_stride) *always[i] = random_tensor(true);
  }
  a->d_lse = random_tensor(one_in(2)), a->slopes = random_tensor(p->alibi);
  a->bias = random_tensor(p->bias), a->d_bias = random_tensor(p->bias && one_in(2));
  a->q_v = random_tensor(p->latent && one_in(2)), a->k_tail = random_tensor(p->scaled_rows);
  const int64_t dtypes[] = {p->dtype, fk_k_dtype(p), fk_v_dtype(p)};
  fk_tensor* const descales[] = {&a->q_descale, &a->k_descale, &a->v_descale};
  fk_tensor* const scales[] = {&a->q_scales, &a->k_scales, &a->v_scales};
  for (int i = 0; i < 3; i++) {
    *descales[i] = random_tensor(fk_is_narrow(dtypes[i]) && !p->scaled_rows && one_in(2));
    *scales[i] = random_tensor(fk_has_scales(dtypes[i]) || (p->scaled_rows && i == 1));
  }
  if (p->scaled_rows) a->tail_dim = 64, a->scale_block = 128, a->scale_bytes = 4;
}

static void add_features(const fk_problem* p, fk_args* a) {
  a->q_starts = random_address(p->packed), a->kv_starts = random_address(p->packed && !p->cached);
  a->soft_cap = p->soft_cap ? 30 : 0, a->dropout = p->dropout ? 0.25 : 0, a->dropout_seed = random_address(p->dropout);
  a->sinks = random_address(p->sinks), a->d_sinks = random_address(p->sinks && one_in(2));
  a->valid_keys = random_address(p->holes), a->positions = random_address(p->positions);
  a->tree = random_address(p->tree), a->indices = random_address(p->indices);
  a->valid_keys_stride = below(99), a->positions_stride = below(99), a->tree_stride = below(99);
  a->layout = random_tensor(p->block_sparse), a->layout_counts = random_tensor(p->list_length && one_in(2));
  a->block_lengths = random_address(p->block_sparse && one_in(2)), a->block_lengths_stride = below(99);
  if (fk_is_custom(p->mask)) {
    a->mask = random_address(true), a->mask_bytes = (size_t)1 << 60, a->mask_batch = a->mask_heads = 1;
  }
  if (!p->cached && p->pass != FK_PASS_APPEND) return;
  a->kv_lengths = random_address(!one_in(4)), a->left_pads = random_address(one_in(4));
  a->errors = random_address(one_in(2)), a->page_table = random_address(!p->indices && one_in(2));
  a->pages = random_size(12), a->page_size = random_size(8), a->page_table_stride = p->kv_len, a->kv_added = below(3);
}

static void add_inputs(const fk_graph* graph, fk_input* inputs, fk_args* a) {
  for (int i = 0; graph && i < graph->input_count; i++) {
    inputs[i] =
        (fk_input){graph->inputs[i].name, (double)below(99), random_address(true), .gradient = random_address(true)};
    for (int axis = 0; axis < FK_INPUT_AXES; axis++) {
      inputs[i].sizes[axis] = random_size(12), inputs[i].strides[axis] = below(9000);
    }
    a->inputs = inputs, a->input_count++;
  }
}

// Now and then a run has shorter lengths than its problem, less workspace, or one wrong field.
static void vary(fk_args* a) {
  if (one_in(4)) a->batch = below(a->batch + 1), a->q_len = below(a->q_len + 1), a->kv_len = below(a->kv_len + 1);
  if (one_in(6)) a->workspace_bytes /= 2;
  if (one_in(4)) a->scale = (double)(below(200) - 100) / 64;
  if (one_in(4)) a->state = NULL;
  if (!one_in(4)) return;
  const int64_t wrong[] = {0, -1, 1, 8, INT64_MAX};
  const int64_t word = 1 + below((int64_t)(offsetof(fk_args, inputs) / sizeof *wrong) - 1);
  memcpy((char*)a + word * (int64_t)sizeof *wrong, &wrong[below(FK_COUNT(wrong))], sizeof *wrong);
}

// ---- The comparison

// The runtime meets a tensor map that the driver refuses only after its earlier launches, and words that differently.
static fk_bytes finish_transcript(fk_status status, const char* error) {
  if (status == FK_DRIVER_FAILED) transcript.bytes.size = 0;
  fk_buffer_print(&transcript, "status %d %s\n", status, status && status != FK_DRIVER_FAILED ? error : "");
  fk_bytes text;
  require_ok(fk_buffer_finish(&transcript, &text));
  transcript = (fk_buffer){0};
  return text;
}

static void require_same(const char* what, fk_bytes expected, fk_bytes found) {
  if (strcmp(expected.data, found.data) != 0) {
    require_ok(FK_FAIL(FK_INVALID, "%s differ.\nThe runtime:\n%.1900s\nThe standalone code:\n%.1900s", what,
                       expected.data, found.data));
  }
  fk_bytes_free(&expected), fk_bytes_free(&found);
}

static fk_bytes describe_plan(fk_status status, const char* error, size_t bytes, const fk_args* args) {
  if (!status) fk_buffer_print(&transcript, "workspace %zu, state %zu, default args", bytes, args->state_bytes);
  if (!status) note_bytes((const unsigned char*)args, 0, sizeof *args);
  return finish_transcript(status, error);
}

// Returns whether the call was accepted.
static bool compare_one_call(fk_runtime* loaded, const standalone* folder) {
  const fk_variants* variants = &loaded->catalog.variants;
  static struct {
    const fk_descriptor* descriptor;
    fk_problem problem;
  } recent[6];  // problems recur, since the standalone code remembers some
  const int64_t place = below(FK_COUNT(recent));
  if (!recent[place].descriptor || !one_in(4)) {
    recent[place].descriptor = &variants->items[below((int64_t)variants->count)]->descriptor;
    recent[place].problem = random_problem(recent[place].descriptor);
  }
  const fk_descriptor* descriptor = recent[place].descriptor;
  const fk_problem problem = recent[place].problem;
  fk_plan* plan = NULL;
  fk_args args = {.size = sizeof args}, own_args = args;
  fk_status status = fk_plan_create(loaded, &problem, &plan);
  if (!status) status = fk_default_args(plan, &args), args.state_bytes = fk_plan_state_bytes(plan);
  fk_bytes expected = describe_plan(status, fk_last_error(), plan ? fk_plan_workspace_bytes(plan) : 0, &args);
  size_t bytes = 0;
  status = folder->default_args(&problem, &own_args);
  if (!status) status = folder->workspace_bytes(&problem, &bytes, &own_args.state_bytes);
  require_same("the plans", expected, describe_plan(status, folder->last_error(), bytes, &own_args));
  if (status) return false;

  fk_input inputs[FK_MAX_INPUTS];
  args.stream = random_address(true), args.state = random_address(true);
  args.workspace = random_address(true), args.workspace_bytes = bytes;
  add_tensors(&problem, &args), add_features(&problem, &args), add_inputs(descriptor->graph, inputs, &args);
  vary(&args);
  expected = finish_transcript(fk_run(plan, &args), fk_last_error());
  fk_plan_destroy(plan);
  status = folder->launch(&problem, &args);
  require_same("the launches", expected, finish_transcript(status, folder->last_error()));
  return !status;
}

int main(int count, char** arguments) {
  if (count != 4) return fprintf(stderr, "usage: %s GENERATED_FOLDER STANDALONE_LIBRARY CALLS\n", *arguments), 2;
  standalone folder;
  fk_runtime* loaded = load_descriptors(arguments[1]);
  runtime = loaded, stand_in_variants = &loaded->catalog.variants;
  require_ok(load_standalone(arguments[2], &folder));
  const long calls = strtol(arguments[3], NULL, 10);
  long accepted = 0;
  for (long call = 0; call < calls; call++) accepted += compare_one_call(loaded, &folder);
  for (size_t i = 0; i < launched.count; i++) printf("%s\n", launched.entries[i].path);
  printf("%ld accepted, %ld refused\n", accepted, calls - accepted);
  return 0;
}
