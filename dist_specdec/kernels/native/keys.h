// Sort keys, which hold a score and an index in one integer, and ways to find the greatest.
#pragma once
#include "vector.h"

// As `sort_keys` in kernels/keys.py: keys order by score, and then by lowest index.
INLINE int64_t sort_key(float score, int64_t index) {
  int32_t bits;
  score += 0.0f;  // -0 ties with +0
  memcpy(&bits, &score, 4);
  return (uint64_t)(bits ^ (bits >> 31 & INT32_MAX)) << 32 | (UINT32_MAX - index);
}
INLINE int64_t key_index(int64_t key) { return UINT32_MAX - (uint32_t)key; }
INLINE float key_score(int64_t key) {
  const int32_t bits = key >> 32 ^ (key >> 63 & INT32_MAX);
  float score;
  memcpy(&score, &bits, 4);
  return score;
}
// A key below that of any column with this score.
INLINE int64_t least_key(float score) { return sort_key(score, UINT32_MAX); }

// The `count` greatest keys that have been offered so far, greatest first. `count` is at least 1.
typedef struct {
  int64_t *keys;
  int64_t count;
} Leaders;

// Fills every place with a key that newcomers must beat.
INLINE void start_leaders(Leaders leaders, int64_t key) {
  for (int64_t place = 0; place < leaders.count; place++) leaders.keys[place] = key;
}

INLINE float score_to_beat(Leaders leaders) { return key_score(leaders.keys[leaders.count - 1]); }

INLINE void offer(Leaders leaders, int64_t key) {
  int64_t place = leaders.count - 1;
  if (key <= leaders.keys[place]) return;
  for (; place > 0 && leaders.keys[place - 1] < key; place--)
    leaders.keys[place] = leaders.keys[place - 1];
  leaders.keys[place] = key;
}

// Quickselect: moves the `k` greatest of distinct keys to the front, and returns the least of them.
static int64_t keep_greatest(int64_t *keys, int64_t count, int64_t k) {
  for (int64_t low = 0, high = count - 1; low < high;) {
    const int64_t pivot = keys[(low + high) / 2];
    int64_t i = low, j = high;
    while (i <= j) {
      while (keys[i] > pivot) i++;
      while (keys[j] < pivot) j--;
      if (i > j) break;
      const int64_t moved = keys[i];
      keys[i++] = keys[j];
      keys[j--] = moved;
    }
    if (j < k - 1) low = i;
    if (i > k - 1) high = j;
  }
  return keys[k - 1];
}
