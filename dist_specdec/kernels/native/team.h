// Every kernel is `void name(const Arguments *, Worker *)` and is entered by all threads at once.
// An Arguments struct has only 8-byte fields, in the order in which backend.py passes them.
#pragma once
#include <stdatomic.h>

#include "vector.h"

typedef struct {
  _Alignas(64) atomic_long arrivals;
  _Alignas(64) atomic_long tickets;
  _Alignas(64) atomic_long phase;
  atomic_long timed_out;
} Team;

typedef struct {
  Team *team;
  int64_t index, count;
} Worker;

void barrier(Worker *worker);

// Hands out 0, 1, 2, ... among the threads, starting again after each barrier.
INLINE int64_t next_ticket(Worker *worker) {
  return atomic_fetch_add_explicit(&worker->team->tickets, 1, memory_order_relaxed);
}

// Loops `i` over this thread's even share of [0, total).
#define FOR_MY_SHARE(i, total, worker)                                         \
  for (int64_t i = (total) * (worker)->index / (worker)->count,                \
               i##_end = (total) * ((worker)->index + 1) / (worker)->count;    \
       i < i##_end; i++)
