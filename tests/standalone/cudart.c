#include "cudart.h"

#include <stdlib.h>

enum { MOST_KERNELS = 4096, MOST_DEVICES = 64, INVALID_VALUE = 1, UNKNOWN_ERROR = 999 };

// These restate cudaLaunchConfig_t and the start of cudaFuncAttributes. The caller is compiled with the real ones.
typedef struct launch_config {
  unsigned grid[3], threads[3];
  size_t shared_bytes;
  void* stream;
  const cu_launch_attribute* attributes;
  unsigned attribute_count;
} launch_config;

typedef struct function_attributes {
  size_t shared_bytes, constant_bytes, local_bytes;
  int most_threads;
} function_attributes;

const fk_variants* stand_in_variants;

static struct {
  const void* host_function;
  const char* mangled_name;
  size_t shared_bytes[MOST_DEVICES];  // what the program has opted in to
} kernels[MOST_KERNELS];
static size_t kernel_count;
static int current_device;

static const fk_driver* driver(void) {
  const fk_driver* table = NULL;
  if (fk_driver_open(&table)) abort();
  return table;
}

// Takes one part of a mangled name, which is its length and then its characters.
static void take_name(const char** mangled, char name[FK_NAME_BYTES]) {
  char* start = NULL;
  const int length = (int)strtol(*mangled, &start, 10);
  snprintf(name, FK_NAME_BYTES, "%.*s", length, start);
  *mangled = start + length;
}

static bool has_symbol(const char* variant, const char* symbol) {
  while (*variant && (*variant == *symbol || (*symbol == '_' && strchr("-.", *variant)))) variant++, symbol++;
  return !*variant && !*symbol;
}

static size_t index_of(const void* host_function) {
  size_t index = 0;
  while (kernels[index].host_function != host_function) index++;
  return index;
}

// A kernel's C++ name is FOLDER_device::VARIANT::KERNEL.
static cu_kernel find_kernel(const void* host_function) {
  static fk_bundle bundle;
  if (!stand_in_variants && fk_bundle_load(getenv("STAND_IN_BUNDLE"), &bundle)) abort();
  if (!stand_in_variants) stand_in_variants = &bundle.variants;
  const char* mangled = kernels[index_of(host_function)].mangled_name + strlen("_ZN");
  char folder[FK_NAME_BYTES], symbol[FK_NAME_BYTES], name[FK_NAME_BYTES];
  take_name(&mangled, folder), take_name(&mangled, symbol), take_name(&mangled, name);

  cu_kernel kernel = NULL;
  for (size_t i = 0; i < stand_in_variants->count; i++) {
    fk_variant* v = stand_in_variants->items[i];
    if (!has_symbol(v->descriptor.name, symbol)) continue;
    if (!v->library) driver()->cuLibraryLoadData(&v->library, v->code, NULL, NULL, 0, NULL, NULL, 0);
    driver()->cuLibraryGetKernel(&kernel, v->library, name);
  }
  if (!kernel) abort();
  return kernel;
}

#pragma GCC visibility push(default)

// ---- What nvcc's code calls as a library loads

// NOLINTBEGIN(bugprone-reserved-identifier)
void* __cudaRegisterFatBinary(void* code) { return code; }
void __cudaRegisterFatBinaryEnd(void* handle) { (void)handle; }
void __cudaUnregisterFatBinary(void* handle) { (void)handle; }

void __cudaRegisterFunction(void* handle, const void* host_function, const char* mangled_name) {
  if (!handle || kernel_count == MOST_KERNELS) abort();
  kernels[kernel_count].host_function = host_function, kernels[kernel_count++].mangled_name = mangled_name;
}
// NOLINTEND(bugprone-reserved-identifier)

// ---- What the host code calls. The runtime's constants have the values of the driver's.

int cudaGetLastError(void) { return 0; }
const char* cudaGetErrorString(int error) { return error ? "an error of the stand-in" : "no error"; }
int cudaDriverGetVersion(int* version) { return driver()->cuDriverGetVersion(version); }
int cudaGetDeviceCount(int* count) { return driver()->cuDeviceGetCount(count); }
int cudaGetDevice(int* device) { return *device = current_device, 0; }

int cudaSetDevice(int device) {
  cu_context context = NULL;
  driver()->cuCtxPopCurrent_v2(&context);
  driver()->cuDevicePrimaryCtxRetain(&context, current_device = device);
  return driver()->cuCtxPushCurrent_v2(context);
}

int cudaDeviceGetAttribute(int* value, int attribute, int device) {
  return driver()->cuDeviceGetAttribute(value, attribute, device);
}

int cudaGetDriverEntryPointByVersion(const char* name, void** function) {
  *function = *(void* const*)&driver()->cuTensorMapEncodeTiled;
  return strcmp(name, "cuTensorMapEncodeTiled") == 0 ? 0 : UNKNOWN_ERROR;
}

// With STAND_IN_OTHER_TARGET set, a probe has the launch bounds that it gets when compiled for another architecture.
int cudaFuncGetAttributes(function_attributes* attributes) {
  return attributes->most_threads = getenv("STAND_IN_OTHER_TARGET") ? 32 : 64, 0;
}

int cudaFuncSetAttribute(const void* function, int attribute, int value) {
  kernels[index_of(function)].shared_bytes[current_device] = (size_t)value;
  return driver()->cuKernelSetAttribute(attribute, value, find_kernel(function), current_device);
}

int cudaMemsetAsync(void* to, int value, size_t bytes, void* stream) {
  cudaSetDevice(current_device);
  return driver()->cuMemsetD8Async(to, (unsigned char)value, bytes, stream);
}

// Now and then a kernel loses its shared memory after a launch, as it would in cudaDeviceReset.
int cudaLaunchKernelExC(const launch_config* config, const void* function, void** arguments) {
  static int launches;
  size_t* const opted_in = &kernels[index_of(function)].shared_bytes[current_device];
  if (config->shared_bytes > 48 << 10 && config->shared_bytes > *opted_in) return INVALID_VALUE;
  if (++launches % 7 == 0) *opted_in = 0;
  cu_launch launch = {.shared_bytes = (unsigned)config->shared_bytes,
                      .stream = config->stream,
                      .attributes = config->attributes,
                      .attribute_count = config->attribute_count};
  memcpy(launch.grid, config->grid, sizeof launch.grid), memcpy(launch.threads, config->threads, sizeof launch.threads);
  cudaSetDevice(current_device);
  return driver()->cuLaunchKernelEx(&launch, (cu_function)find_kernel(function), arguments, NULL);
}

#pragma GCC visibility pop
