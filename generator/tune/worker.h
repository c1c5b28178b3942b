// Candidates run in a child process: one that faults spoils its CUDA context for good, and one that hangs can only be
// killed. The child is this same program, started again as it is needed.
#pragma once

#include <sys/types.h>

#include "descriptor.h"
#include "journal.h"

#define FK_WORKER_COMMAND "tune-worker"

typedef enum fk_task_kind {
  FK_TASK_QUICK_CHECK,  // a few of `check`'s cases
  FK_TASK_FULL_CHECK,   // all of them
  FK_TASK_PREPARE,      // the problem's tensors; sent whenever the child lacks them
  FK_TASK_TIME,         // one sample on them
  FK_TASK_VERIFY,       // the results on them
} fk_task_kind;

typedef struct fk_task {
  int64_t kind;                         // an fk_task_kind
  int64_t problem[FK_PLAN_FACT_COUNT];  // its facts; all 0 for a check
  char variant[FK_NAME_BYTES];
} fk_task;

typedef struct fk_worker {
  const fk_bytes* bundle;  // of the candidates
  int64_t device;
  double timeout;  // in seconds, for a candidate's task

  pid_t child;  // 0 if there is none
  int socket;
  fk_task prepared;
} fk_worker;

// A candidate that is wrong, faults or hangs gives a measurement with a failure. A failed status means that the
// candidate is not to blame.
fk_status fk_worker_do(fk_worker* worker, const fk_task* task, fk_measurement* measurement);
void fk_worker_stop(fk_worker* worker);

// The child's main function. Its standard input is the socket.
fk_status fk_worker_serve(void);
