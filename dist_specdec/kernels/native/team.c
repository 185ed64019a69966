// Runs a list of kernel calls on one team of threads, with a barrier after each.
#include "team.h"

#include <omp.h>
#include <sched.h>

typedef struct {
  void (*kernel)(const void *, Worker *);
  int64_t arguments[23];
} Call;

// OpenMP's barrier makes a system call each time, and a pass has hundreds of barriers.
void barrier(Worker *worker) {
  Team *team = worker->team;
  long phase = atomic_load(&team->phase);
  if (atomic_fetch_add(&team->arrivals, 1) + 1 == worker->count) {
    atomic_store_explicit(&team->arrivals, 0, memory_order_relaxed);
    atomic_store_explicit(&team->tickets, 0, memory_order_relaxed);
    atomic_store_explicit(&team->phase, phase + 1, memory_order_release);
    return;
  }
  for (int64_t spins = 0; atomic_load(&team->phase) == phase; spins++) {
    if (spins < 1000) _mm_pause();
    else sched_yield();
  }
}

// Returns nonzero if a collective timed out.
int run(const Call *calls, int count, int threads) {
  Team team = {0};
#pragma omp parallel num_threads(threads)
  {
    Worker worker = {&team, omp_get_thread_num(), omp_get_num_threads()};
    for (int i = 0; i < count; i++) {
      calls[i].kernel(calls[i].arguments, &worker);
      barrier(&worker);
    }
  }
  return team.timed_out;
}
