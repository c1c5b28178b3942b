// Decides from the numbers of queries and keys whether a forward problem goes to the decode kernel.
#include "route.h"

enum {
  FEW_ROWS = 64,    // unless a descriptor says otherwise, decode takes this many queries times the GQA group size,
  FEWEST = 4,       // and this many queries at any group size
  MANY_KEYS = 512,  // with fewer keys there is nothing to split
};

static int64_t few_queries(const fk_facts* facts, const fk_descriptor* forward) {
  const int64_t* fact = facts->value;
  // A batch-invariant token has the same bits in a prefill and in a decode, so one kernel must compute both.
  if (!fk_may_decode(facts) || (forward && fact[FK_FACT_batch_invariant])) return 0;
  if (forward && forward->has_leaves) {
    int64_t slots[FK_MAX_SLOTS];
    fk_program_plan(&forward->program, facts, slots);
    return slots[forward->leaves];
  }
  const int64_t count = FEW_ROWS / (fact[FK_FACT_heads] / fact[FK_FACT_kv_heads]);
  return count > FEWEST ? count : FEWEST;
}

bool fk_may_decode(const fk_facts* facts) {
  const int64_t* fact = facts->value;
  if (fact[FK_FACT_pass] != FK_PASS_FORWARD || facts->variant || fact[FK_FACT_latent]) return false;
  if (fact[FK_FACT_precision] || fact[FK_FACT_v_precision] || fk_is_integer(fact[FK_FACT_dtype])) return false;
  return fact[FK_FACT_cached] || !(fact[FK_FACT_packed] || fact[FK_FACT_batch_invariant]);
}

fk_route fk_route_of(const fk_facts* facts, const fk_descriptor* forward) {
  const int64_t *fact = facts->value, few = few_queries(facts, forward);
  const bool are_few = fact[FK_FACT_q_len] <= few;
  fk_route route = {.forward = *facts, .decode = *facts};
  route.has_decode = few > 0 && (fact[FK_FACT_cached] || (are_few && fact[FK_FACT_kv_len] >= MANY_KEYS));
  route.has_forward = !(route.has_decode && are_few);
  route.decode.value[FK_FACT_pass] = FK_PASS_DECODE;
  if (route.has_forward && route.has_decode) {
    route.forward.value[FK_FACT_few_queries] = route.decode.value[FK_FACT_few_queries] = few;
  }
  return route;
}
