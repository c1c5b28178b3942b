// Queries devices, enters and leaves their contexts, and implements the public functions for device memory.
#include "device.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>

enum { MAX_DEVICES = 256 };

static fk_status attribute(const fk_device* device, int which, int64_t* value) {
  int narrow = 0;
  FK_TRY(FK_DRIVER(device->driver, cuDeviceGetAttribute, &narrow, which, device->handle));
  *value = narrow;
  return FK_OK;
}

fk_status fk_device_open(int64_t ordinal, fk_device* device) {
  FK_TRY(fk_driver_open(&device->driver));
  int count = 0;
  FK_TRY(FK_DRIVER(device->driver, cuDeviceGetCount, &count));
  if (ordinal < 0 || ordinal >= count || ordinal >= MAX_DEVICES) {
    return FK_FAIL(FK_INVALID, "device is %" PRId64 "; this process sees %d, numbered from 0", ordinal, count);
  }
  device->ordinal = (int)ordinal;
  FK_TRY(FK_DRIVER(device->driver, cuDeviceGet, &device->handle, device->ordinal));
  int64_t major = 0, minor = 0;
  FK_TRY(attribute(device, CU_DEVICE_MAJOR, &major));
  FK_TRY(attribute(device, CU_DEVICE_MINOR, &minor));
  device->capability = 10 * major + minor;
  FK_TRY(attribute(device, CU_DEVICE_SM_COUNT, &device->sm_count));
  FK_TRY(attribute(device, CU_DEVICE_SHARED_BYTES, &device->shared_bytes));
  return attribute(device, CU_DEVICE_L2_BYTES, &device->l2_bytes);
}

void fk_device_name(const fk_device* device, char name[FK_DEVICE_NAME_BYTES]) {
  if (!device->driver->cuDeviceGetName(name, FK_DEVICE_NAME_BYTES, device->handle)) return;
  snprintf(name, FK_DEVICE_NAME_BYTES, "a GPU");
}

// The primary context is retained for the life of the process, as the CUDA runtime does.
static fk_status primary_context(const fk_device* device, cu_context* context) {
  static _Atomic(cu_context) primary[MAX_DEVICES];
  *context = primary[device->ordinal];
  if (!*context) FK_TRY(FK_DRIVER(device->driver, cuDevicePrimaryCtxRetain, context, device->handle));
  primary[device->ordinal] = *context;
  return FK_OK;
}

// cuCtxGetDevice fails if the thread has no context, and compute-sanitizer would report that as an error.
static bool is_current(const fk_driver* driver, int device_handle) {
  cu_context context = NULL;
  int current = -1;
  return !driver->cuCtxGetCurrent(&context) && context && !driver->cuCtxGetDevice(&current) && current == device_handle;
}

fk_status fk_device_home(const fk_device* device, cu_context* context) {
  const fk_driver* driver = device->driver;
  if (!is_current(driver, device->handle)) return primary_context(device, context);
  void* green = NULL;
  if (driver->cuStreamGetGreenCtx) driver->cuStreamGetGreenCtx(NULL, &green);
  return green ? primary_context(device, context) : FK_DRIVER(driver, cuCtxGetCurrent, context);
}

fk_status fk_context_enter(const fk_driver* driver, int device_handle, cu_context home, fk_context_scope* scope) {
  *scope = (fk_context_scope){.driver = driver, .pushed = !is_current(driver, device_handle)};
  return scope->pushed ? FK_DRIVER(driver, cuCtxPushCurrent_v2, home) : FK_OK;
}

fk_status fk_device_enter(int64_t ordinal, fk_context_scope* scope) {
  fk_device device;
  cu_context home = NULL;
  FK_TRY(fk_device_open(ordinal, &device));
  FK_TRY(fk_device_home(&device, &home));
  return fk_context_enter(device.driver, device.handle, home, scope);
}

fk_status fk_context_leave(const fk_context_scope* scope, fk_status status) {
  cu_context popped = NULL;
  if (scope->pushed) scope->driver->cuCtxPopCurrent_v2(&popped);
  return status;
}

fk_status fk_device_alloc(int64_t device, size_t bytes, void** pointer) {
  if (!pointer) return FK_FAIL(FK_INVALID, "pointer is NULL");
  *pointer = NULL;
  fk_context_scope scope;
  FK_TRY(fk_device_enter(device, &scope));
  return fk_context_leave(&scope, bytes ? FK_DRIVER(scope.driver, cuMemAlloc_v2, pointer, bytes) : FK_OK);
}

fk_status fk_device_free(int64_t device, void* pointer) {
  if (!pointer) return FK_OK;
  fk_context_scope scope;
  FK_TRY(fk_device_enter(device, &scope));
  return fk_context_leave(&scope, FK_DRIVER(scope.driver, cuMemFree_v2, pointer));
}

fk_status fk_device_copy(int64_t device, void* to, const void* from, size_t bytes) {
  fk_context_scope scope;
  FK_TRY(fk_device_enter(device, &scope));
  const fk_status status = bytes ? FK_DRIVER(scope.driver, cuMemcpy, to, from, bytes) : FK_OK;
  return fk_context_leave(&scope, status ? status : FK_DRIVER(scope.driver, cuStreamSynchronize, NULL));
}
