#include "route.h"

enum {
  FEW_ROWS = 64,    // a KV head's queries times its query heads
  FEWEST = 4,       // queries that are few under any head ratio
  MANY_KEYS = 512,  // below this there is nothing to split, so one more compile would not pay
};

static int64_t few_queries(const fk_facts* facts) {
  const int64_t count = FEW_ROWS / (facts->value[FK_FACT_heads] / facts->value[FK_FACT_kv_heads]);
  return count > FEWEST ? count : FEWEST;
}

bool fk_may_decode(const fk_facts* facts) {
  const int64_t* fact = facts->value;
  if (fact[FK_FACT_pass] != FK_PASS_FORWARD || facts->variant) return false;
  if (fact[FK_FACT_precision] || fact[FK_FACT_v_precision] || fact[FK_FACT_dtype] == FK_DTYPE_INT8) return false;
  // Without a cache the route depends on what is loaded, which a batch-invariant result must not.
  return fact[FK_FACT_cached] || !(fact[FK_FACT_packed] || fact[FK_FACT_batch_invariant]);
}

fk_route fk_route_of(const fk_facts* facts) {
  const int64_t* fact = facts->value;
  if (!fk_may_decode(facts)) return FK_AS_ASKED;
  const bool are_few = fact[FK_FACT_q_len] <= few_queries(facts);
  if (fact[FK_FACT_cached]) return are_few ? FK_TO_DECODE : FK_TO_BOTH;
  return are_few && fact[FK_FACT_kv_len] >= MANY_KEYS ? FK_TO_DECODE : FK_AS_ASKED;
}

fk_facts fk_routed(const fk_facts* facts, fk_route route, fk_pass pass) {
  fk_facts routed = *facts;
  routed.value[FK_FACT_pass] = pass;
  routed.value[FK_FACT_few_queries] = route == FK_TO_BOTH ? few_queries(facts) : 0;
  return routed;
}
