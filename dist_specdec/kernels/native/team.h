// The calling convention between the thread team and the kernels.
//
// Every kernel is `void name(const Arguments *, Part *)` and does one part of its work. Parts may
// run in any order, on any thread. An Arguments struct has only 8-byte fields, in the order in
// which Python passes them.
#pragma once
#include <stdatomic.h>

#include "vector.h"

// Marks what one file uses of another's, so that no other library's symbol can take its place.
#define OURS __attribute__((visibility("protected")))

typedef struct {
  int64_t index, count;
  atomic_int *timed_out;
} Part;

// Loops `i` over this part's even share of [0, total).
#define FOR_MY_SHARE(i, total, part)                                     \
  for (int64_t i = (total) * (part)->index / (part)->count,              \
               i##_end = (total) * ((part)->index + 1) / (part)->count;  \
       i < i##_end; i++)
