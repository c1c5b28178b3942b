// Implements both ends of the socket between the tuner and the child process that runs its candidates.
#include "worker.h"

#include <errno.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cases.h"
#include "clock.h"
#include "runtime.h"
#include "timer.h"

// The parent sends a greeting with its bundle, and then tasks. Each gets a reply.
typedef struct greeting {
  int64_t device;
  size_t bundle_bytes;
} greeting;

typedef struct reply {
  int64_t status;
  fk_measurement measurement;
} reply;

static bool send_all(int socket, const void* bytes, size_t size) {
  for (size_t done = 0; done < size;) {
    const ssize_t sent = send(socket, (const char*)bytes + done, size - done, MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return false;
    done += sent > 0 ? (size_t)sent : 0;
  }
  return true;
}

static bool receive_all(int socket, void* bytes, size_t size) {
  for (size_t done = 0; done < size;) {
    const ssize_t received = recv(socket, (char*)bytes + done, size - done, 0);
    if (received == 0 || (received < 0 && errno != EINTR)) return false;
    done += received > 0 ? (size_t)received : 0;
  }
  return true;
}

// ---- The child

typedef struct server {
  fk_device device;
  fk_runtime* runtime;
  fk_trial trial;
} server;

static fk_status check(server* s, const char* name, bool quick) {
  const fk_descriptor* descriptor = NULL;
  for (size_t i = 0; i < s->runtime->catalog.variants.count; i++) {
    const fk_descriptor* loaded = &s->runtime->catalog.variants.items[i]->descriptor;
    if (strcmp(loaded->name, name) == 0 && fk_variant_suits(loaded, &s->device) == FK_OK) descriptor = loaded;
  }
  if (!descriptor) return FK_FAIL(FK_UNSUPPORTED, "the variant %s is not loaded", name);
  for (const fk_case* c = fk_cases; c < fk_cases + fk_case_count; c++) {
    if (!fk_case_applies(c, descriptor) || (quick && !(c->flags & FK_CASE_QUICK))) continue;
    fk_accuracy accuracy;
    fk_case tried = *c;
    tried.flags |= FK_CASE_BRIEF;
    const fk_status status = fk_case_run(&tried, s->runtime, &s->device, descriptor, &accuracy);
    if (status) return FK_FAIL(status, "case '%s': %s", c->name, fk_last_error());
  }
  return FK_OK;
}

static fk_status perform(server* s, const fk_task* task, double* seconds) {
  *seconds = 0;
  if (task->kind < FK_TASK_PREPARE) return check(s, task->variant, task->kind == FK_TASK_QUICK_CHECK);
  fk_facts facts = {.variant = task->variant};
  memcpy(facts.value, task->problem, sizeof facts.value);
  fk_problem problem = fk_problem_of(&facts);
  problem.device = s->device.ordinal;
  if (task->kind == FK_TASK_PREPARE) {
    fk_trial_destroy(&s->trial);
    problem.variant = NULL;
    const fk_graph* graph = fk_runtime_graph(s->runtime, problem.functions);
    return fk_trial_create(&(fk_trial_setup){problem, FK_INPUT_random, .scale_factor = 1, .graph = graph}, &s->trial);
  }
  fk_plan* plan = NULL;
  fk_accuracy accuracy;
  FK_TRY(fk_plan_create(s->runtime, &problem, &plan));
  const fk_status status =
      task->kind == FK_TASK_TIME ? fk_time_plan(&s->trial, plan, seconds) : fk_trial_verify(&s->trial, plan, &accuracy);
  fk_plan_destroy(plan);
  return status;
}

static fk_status take_greeting(server* s) {
  greeting hello;
  fk_context_scope scope;
  if (!receive_all(STDIN_FILENO, &hello, sizeof hello)) return FK_FAIL(FK_INVALID, "only `flashkiln tune` runs this");
  void* bundle = malloc(hello.bundle_bytes);
  fk_status status = bundle && receive_all(STDIN_FILENO, bundle, hello.bundle_bytes) ? FK_OK : FK_NO_MEMORY();
  if (!status) status = fk_runtime_create(&s->runtime);
  if (!status) status = fk_load_bundle_memory(s->runtime, bundle, hello.bundle_bytes);
  free(bundle);
  FK_TRY(status);
  FK_TRY(fk_device_open(hello.device, &s->device));
  return fk_device_enter(hello.device, &scope);
}

static bool answer(fk_status status, double seconds) {
  reply r = {status, {.seconds = seconds}};
  snprintf(r.measurement.failure, FK_FAILURE_BYTES, "%.*s", FK_FAILURE_BYTES - 1, status ? fk_last_error() : "");
  return send_all(STDIN_FILENO, &r, sizeof r) && !status;
}

fk_status fk_worker_serve(void) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);  // otherwise a child with a hung kernel would outlive the tuner
  unsetenv("FLASHKILN_TUNING");
  unsetenv("FLASHKILN_RECORD");
  static server s;  // lives until the process is killed
  double seconds = 0;
  fk_task task;
  fk_status status = take_greeting(&s);
  while (answer(status, seconds) && receive_all(STDIN_FILENO, &task, sizeof task))
    status = perform(&s, &task, &seconds);
  return s.runtime ? FK_OK : status;
}

// ---- The parent

// Returns the child's wait status.
static int end_child(fk_worker* worker, bool kills) {
  int ending = 0;
  if (kills) kill(worker->child, SIGKILL);
  while (waitpid(worker->child, &ending, 0) < 0 && errno == EINTR) continue;
  close(worker->socket);
  worker->child = 0;
  worker->prepared = (fk_task){0};
  return ending;
}

void fk_worker_stop(fk_worker* worker) {
  if (worker->child) end_child(worker, true);
}

static bool becomes_readable(int socket, double timeout) {
  struct pollfd watched = {socket, POLLIN, 0};
  for (const double start = fk_now(); fk_now() - start < timeout;) {
    if (poll(&watched, 1, 100) > 0) return true;
  }
  return false;
}

// Returns FK_DRIVER_FAILED for any failure that the task's kernels may have caused. After any failure the child is
// gone.
static fk_status await_reply(fk_worker* worker, double timeout, double* seconds) {
  reply r;
  if (!becomes_readable(worker->socket, timeout)) {
    fk_worker_stop(worker);
    return FK_FAIL(FK_DRIVER_FAILED, "it did not finish in %g s; --timeout sets that limit", timeout);
  }
  if (!receive_all(worker->socket, &r, sizeof r)) {
    const int ending = end_child(worker, false), signal = WIFSIGNALED(ending) ? WTERMSIG(ending) : 0;
    const bool from_outside = signal == SIGKILL || signal == SIGTERM || signal == SIGINT || signal == SIGHUP;
    return FK_FAIL(from_outside ? FK_UNAVAILABLE : FK_DRIVER_FAILED, "the worker process ended: %s",
                   signal ? strsignal(signal) : "it exited");
  }
  *seconds = r.measurement.seconds;
  if (!r.status) return FK_OK;
  fk_worker_stop(worker);
  const bool lacks_memory = strstr(r.measurement.failure, "CUDA_ERROR_OUT_OF_MEMORY");
  return FK_FAIL(lacks_memory ? FK_OUT_OF_MEMORY : (fk_status)r.status, "%s", r.measurement.failure);
}

// A failed send is ignored: if the child is gone, the wait for its reply says why.
static fk_status ask(fk_worker* worker, const fk_task* task, double timeout, double* seconds) {
  send_all(worker->socket, task, sizeof *task);
  return await_reply(worker, timeout, seconds);
}

static fk_status start(fk_worker* worker) {
  int sockets[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets) != 0) {
    return FK_FAIL(FK_IO_FAILED, "cannot make a socket for the worker process: %s", strerror(errno));
  }
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, sockets[1], STDIN_FILENO);
  char* const arguments[] = {"flashkiln", FK_WORKER_COMMAND, NULL};
  const int error = posix_spawn(&worker->child, "/proc/self/exe", &actions, NULL, arguments, environ);
  posix_spawn_file_actions_destroy(&actions);
  close(sockets[1]);
  worker->socket = sockets[0];
  if (error) {
    close(sockets[0]);
    worker->child = 0;
    return FK_FAIL(FK_IO_FAILED, "cannot start the worker process: %s", strerror(error));
  }
  double unused = 0;
  send_all(worker->socket, &(greeting){worker->device, worker->bundle->size}, sizeof(greeting));
  send_all(worker->socket, worker->bundle->data, worker->bundle->size);
  return await_reply(worker, INFINITY, &unused);
}

fk_status fk_worker_do(fk_worker* worker, const fk_task* task, fk_measurement* measurement) {
  *measurement = (fk_measurement){0};
  if (!worker->child) FK_TRY(start(worker));
  if (task->kind > FK_TASK_PREPARE && memcmp(task->problem, worker->prepared.problem, sizeof task->problem) != 0) {
    worker->prepared = *task;
    worker->prepared.kind = FK_TASK_PREPARE;
    FK_TRY(ask(worker, &worker->prepared, INFINITY, &measurement->seconds));
  }
  const fk_status status = ask(worker, task, worker->timeout, &measurement->seconds);
  if (status != FK_DRIVER_FAILED) return status;
  measurement->seconds = worker->timeout;
  snprintf(measurement->failure, FK_FAILURE_BYTES, "%.*s", FK_FAILURE_BYTES - 1, fk_last_error());
  return FK_OK;
}
