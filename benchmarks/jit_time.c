// Time from a new runtime to loaded kernels, with an empty cache and with a warm one. Every sample is a new process.
// With a GPU it plans a problem, once the context exists; without one it loads spec text.
#include <sys/wait.h>
#include <unistd.h>

#include "measure.h"
#include "write.h"

enum { COLD_SAMPLES = 3, CACHED_SAMPLES = 11 };

typedef struct subject {
  const char* name;
  const char* spec;  // or NULL for the problem
  int64_t head_dim;
} subject;

#define SPEC(fields) "attention { target = 'sm_90a', dtype = 'bf16', mask = 'causal', " fields " }"

static const subject subjects[] = {
    {"one variant, head size 64", SPEC("head_dim = 64, tile = { q = 192, kv = 128 }"), 0},
    {"one variant, head size 128, tile 192x64", SPEC("head_dim = 128, tile = { q = 192, kv = 64 }"), 0},
    {"one variant, head size 128, tile 128x128", SPEC("head_dim = 128, tile = { q = 128, kv = 128 }"), 0},
    {"one variant, head size 256", SPEC("head_dim = 256, tile = { q = 128, kv = 64 }"), 0},
    {"a swept backward, head size 256", SPEC("head_dim = 256, pass = 'backward'"), 0},
    {"a backward with many features",
     SPEC("head_dim = 64, pass = 'backward', dq = 'swept', packed = true, holes = true, alibi = true, dropout = true"),
     0},
    {"all default variants, head size 128", SPEC("head_dim = 128"), 0},
    {"a first plan, head size 64", NULL, 64},
    {"a first plan, head size 128", NULL, 128},
};

// Negative if the subject needs a GPU and there is none.
static double milliseconds_here(const subject* s, const char* cache) {
  void* memory = NULL;
  if (!s->spec && fk_device_alloc(0, 1, &memory)) return -1;
  const fk_problem problem = {sizeof problem, .dtype = FK_DTYPE_BF16, .head_dim = s->head_dim, .heads = 16,
                              .batch = 4,     .q_len = 4096,          .kv_len = 4096,          .mask = FK_MASK_CAUSAL};
  fk_runtime* runtime = NULL;
  fk_plan* plan = NULL;
  const double start = fk_now();
  require_ok(fk_runtime_create(&runtime));
  require_ok(fk_jit_enable(runtime, &(fk_jit_options){sizeof(fk_jit_options), .cache_dir = cache}));
  require_ok(s->spec ? fk_jit_load_spec(runtime, s->spec, NULL, NULL) : fk_plan_create(runtime, &problem, &plan));
  return 1e3 * (fk_now() - start);
}

static double milliseconds(const subject* s, const char* cache) {
  int channel[2];
  double taken = 0;
  if (pipe(channel) != 0) exit(1);
  if (fork() == 0) {
    taken = milliseconds_here(s, cache);
    _exit(write(channel[1], &taken, sizeof taken) != sizeof taken);
  }
  close(channel[1]);
  if (read(channel[0], &taken, sizeof taken) != sizeof taken) exit(1);
  close(channel[0]);
  wait(NULL);
  return taken;
}

int main(void) {
  char cache[] = "/tmp/flashkiln-XXXXXX";
  if (!mkdtemp(cache)) return 1;
  for (const subject* s = subjects; s < subjects + FK_COUNT(subjects); s++) {
    double cold[COLD_SAMPLES], cached[CACHED_SAMPLES];
    for (int i = 0; i < COLD_SAMPLES; i++) fk_remove_tree(cache), cold[i] = milliseconds(s, cache);
    for (int i = 0; i < CACHED_SAMPLES; i++) cached[i] = milliseconds(s, cache);
    if (cold[0] < 0) {
      printf("%-42s skipped: no GPU\n", s->name);
    } else {
      printf("%-42s cold %5.0f ms | cached %4.1f ms\n", s->name, fk_median(cold, COLD_SAMPLES),
             fk_median(cached, CACHED_SAMPLES));
    }
    fflush(stdout);
  }
  fk_remove_tree(cache);
  return 0;
}
