// Binds the inputs of users' functions by name, checks them, and stores them in the slots that the descriptor names.
#include <inttypes.h>

#include "reader.h"

static const fk_input* find_named(const fk_args* args, const char* name, int64_t likely) {
  for (int64_t n = 0; n < args->input_count; n++) {
    const fk_input* input = &args->inputs[(likely + n) % args->input_count];
    if (input->name && strcmp(input->name, name) == 0) return input;
  }
  return NULL;
}

static fk_status read_scalar(const fk_graph_input* wanted, double value, int64_t* slot) {
  const bool is_int32 = value >= INT32_MIN && value <= INT32_MAX && value == (double)(int32_t)value;
  if (wanted->dtype == FK_ITEM_int32 && !is_int32) {
    return FK_FAIL(FK_INVALID, "its value is %.17g, which is no int32", value);
  }
  *slot = wanted->dtype == FK_ITEM_int32 ? (int64_t)value : fk_float_bits(value);
  return FK_OK;
}

// Kernels find an element with 32-bit arithmetic, so no element may lie 2^31 or more from the first.
static fk_status read_tensor(const fk_graph_input* wanted, const fk_input* given, bool is_backward, int64_t* slots) {
  const size_t item_bytes = fk_input_item_bytes(wanted->dtype);
  if (!given->data || (uintptr_t)given->data % item_bytes) {
    return FK_FAIL(FK_INVALID, "its data is %p; it must be a nonzero multiple of %zu", given->data, item_bytes);
  }
  *slots++ = (int64_t)(uintptr_t)given->data;
  double reach = 0, count = 1;
  for (int axis = 0; axis < wanted->axes; axis++) {
    const int64_t size = given->sizes[axis], stride = size == 1 ? 0 : given->strides[axis];
    if (size < 1 || size > INT32_MAX || stride < 0) {
      return FK_FAIL(FK_INVALID,
                     "axis %d has the size %" PRId64 " and the stride %" PRId64
                     "; a size must be from 1 to below 2^31, and a stride not negative",
                     axis, size, stride);
    }
    *slots++ = size, *slots++ = stride;
    reach += (double)(size - 1) * (double)stride, count *= (double)size;
  }
  if (wanted->is_learned && is_backward) {
    if (!given->gradient || (uintptr_t)given->gradient % sizeof(float)) {
      return FK_FAIL(FK_INVALID, "its gradient is %p; it must be a nonzero multiple of 4", (void*)given->gradient);
    }
    *slots = (int64_t)(uintptr_t)given->gradient, reach = reach > count - 1 ? reach : count - 1;
  }
  return reach <= INT32_MAX ? FK_OK : FK_FAIL(FK_INVALID, "it spans %.0f elements; the most is 2^31", reach + 1);
}

fk_status fk_read_inputs(const fk_descriptor* descriptor, const fk_args* args, int64_t* slots) {
  const fk_graph* graph = descriptor->graph;
  if (!graph)
    return args->input_count ? FK_FAIL(FK_INVALID, "args.inputs is set, but the plan has no functions") : FK_OK;
  if (!args->batch || !args->q_len || !args->kv_len) return FK_OK;
  if (args->input_count && !args->inputs)
    return FK_FAIL(FK_INVALID, "args.input_count is set, but args.inputs is NULL");
  const bool is_backward = slots[FK_FACT_pass] == FK_PASS_BACKWARD;
  for (int i = 0; i < graph->input_count; i++) {
    const fk_graph_input* wanted = &graph->inputs[i];
    const fk_input* given = find_named(args, wanted->name, i);
    if (!given) return FK_FAIL(FK_INVALID, "the functions read '%s', which args.inputs lacks", wanted->name);
    int64_t* const first = &slots[descriptor->input_slots[i]];
    if (wanted->is_scalar ? read_scalar(wanted, given->value, first) : read_tensor(wanted, given, is_backward, first)) {
      return FK_FAIL(FK_INVALID, "the input '%s': %s", wanted->name, fk_last_error());
    }
  }
  return FK_OK;
}
