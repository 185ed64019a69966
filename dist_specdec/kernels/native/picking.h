// From one row of scores to its winner: the argmax, with or without noise and truncation.
//
// Nothing is sorted. Top-k, top-p and min-p each keep the tokens from some key up, so the noisy
// argmax above a trial key is the answer if top-p keeps it, and otherwise gives a higher trial key.
// That takes 1 + ln(1 / top_p) trials on average.
#pragma once
#include "noise.h"

#define TILE 64  // columns that are passed over together if none of them can matter
#define TOP_K_SLACK 256  // keys that top-k collects, beyond twice its count, before it selects
#define ROUGHNESS 1.08  // the most by which two sums of `rough_exponential` can be out of proportion

typedef struct {
  const float *scores;
  const int64_t *ids;
  int64_t width;
} Row;

// As `sort_keys` in interface.py: keys order by score, and then by lowest index.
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

// The scores from column `i` on, with -inf past the row's end.
INLINE Floats scores_at(Row row, int64_t i) {
  if (i + LANES <= row.width) return load(row.scores + i);
  Floats scores = splat(-INFINITY);
  if (i < row.width) memcpy(&scores, row.scores + i, 4 * (row.width - i));
  return scores;
}

// Each lane's greatest score in the tile that starts at `first`. NaNs are passed over.
INLINE Floats tile_peaks(Row row, int64_t first) {
  Floats peaks = splat(-INFINITY);
  if (first + TILE <= row.width) {
    UNROLL for (int i = 0; i < TILE; i += LANES)
      peaks = maximum(load(row.scores + first + i), peaks);
  } else {
    for (int64_t i = first; i < row.width; i += LANES) peaks = maximum(scores_at(row, i), peaks);
  }
  return peaks;
}

// The key of the greatest score.
static int64_t argmax(Row row) {
  float peak = -INFINITY;
  int64_t column = 0;
  for (int64_t first = 0; first < row.width; first += TILE) {
    const Floats peaks = tile_peaks(row, first);
    if (any_lane(peaks > peak)) peak = lane_max(peaks), column = first;
  }
  while (peak > -INFINITY && row.scores[column] != peak) column++;
  return sort_key(peak, column);
}

// The key of the greatest score plus noise, among the columns whose own keys are `least` or more.
static int64_t noisy_argmax(Row row, uint64_t stream, int64_t least) {
  const float lowest = key_score(least);
  float best = -INFINITY;
  int64_t winner = 0;
  for (int64_t first = 0; first < row.width; first += TILE) {
    const Floats peaks = tile_peaks(row, first);
    if (!any_lane((peaks >= lowest) & (peaks + MAX_NOISE > best))) continue;
    const int count = lesser(TILE, row.width - first);
    const float *scores = row.scores + first;
    const int64_t *ids = row.ids + first;
    int32_t hopeful[TILE], any = 0;
    for (int i = 0; i < count; i++) {
      hopeful[i] = (scores[i] >= lowest) & (scores[i] + noise_ceiling(stream, ids[i]) > best);
      any |= hopeful[i];
    }
    for (int i = 0; any && i < count; i++) {
      if (!hopeful[i] || sort_key(scores[i], first + i) < least) continue;
      const float noisy = scores[i] + gumbel_noise(stream, ids[i]);
      if (noisy > best) best = noisy, winner = first + i;
    }
  }
  return sort_key(best, winner);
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

// The row's `k`-th greatest key, for k below its width. `keys` has room for the whole row's.
static int64_t kth_key(Row row, int64_t k, int64_t *keys) {
  int64_t count = 0, least = least_key(-INFINITY);
  for (int64_t first = 0; first < row.width; first += TILE) {
    if (!any_lane(tile_peaks(row, first) >= key_score(least))) continue;
    for (int64_t i = first; i < lesser(first + TILE, row.width); i++) {
      keys[count] = sort_key(row.scores[i], i);
      count += keys[count] > least;
    }
    if (count >= 2 * k + TOP_K_SLACK) least = keep_greatest(keys, count, k), count = k;
  }
  return keep_greatest(keys, count, k);
}

// Which of the `scores` from column `i` on have keys that are `least` or more.
INLINE Ints at_least(Floats scores, int32_t i, int64_t least) {
  const float lowest = key_score(least);
  const int32_t last_tie = lesser(key_index(least), INT32_MAX);
  return (scores > lowest) | ((scores == lowest) & (lane_numbers() + i <= last_tie));
}

// The mass of the columns whose keys are `least` or more.
//
// A column's mass is exp(score - peak), as an integer multiple of 2^-40, so that the order of the
// sum does not show. It is held in two halves of 20 bits, since AVX2 converts to int32 only.
static int64_t mass_from(Row row, int64_t least, float peak) {
  int64_t total = 0;
  for (int64_t first = 0; first < row.width; first += TILE) {
    if (!any_lane(tile_peaks(row, first) >= key_score(least))) continue;
    Ints highs = {0}, lows = {0};
    for (int32_t i = first; i < first + TILE; i += LANES) {
      const Floats scores = scores_at(row, i);
      const Floats mass =
          choose(at_least(scores, i, least), exponential(scores - peak) * 0x1p20f, splat(0));
      const Ints high = __builtin_convertvector(mass, Ints);
      highs += high;
      lows += (Ints)SIMD(cvtps_epi32)((mass - __builtin_convertvector(high, Floats)) * 0x1p20f);
    }
    for (int lane = 0; lane < LANES; lane++) total += ((int64_t)highs[lane] << 20) + lows[lane];
  }
  return total;
}

// From 1 to 1.062 times exp(x), for x from -80 to 0: a float's bits are nearly its log2.
INLINE Floats rough_exponential(Floats x) {
  const Floats bits = maximum(x, splat(-80)) * (float)(M_LOG2E * 0x1p23);
  return (Floats)((Ints)SIMD(cvtps_epi32)(bits) + (127 << 23));
}

// Whether the columns from key `above` up have less than `top_p` of the mass from key `least` up.
//
// Rough masses settle that for about 99 rows in 100, and only ever as the exact ones would.
static int within_top_p(Row row, int64_t above, int64_t least, float peak, double top_p) {
  Floats upper_sums = {0}, lower_sums = {0};
  for (int64_t first = 0; first < row.width; first += TILE) {
    if (!any_lane(tile_peaks(row, first) >= key_score(least))) continue;
    Floats uppers = {0}, lowers = {0};  // a tile's own, so that the sums round less
    for (int32_t i = first; i < first + TILE; i += LANES) {
      const Floats scores = scores_at(row, i), mass = rough_exponential(scores - peak);
      const Ints is_upper = at_least(scores, i, above);
      uppers += (Floats)((Ints)mass & is_upper);
      lowers += (Floats)((Ints)mass & at_least(scores, i, least) & ~is_upper);
    }
    upper_sums += uppers, lower_sums += lowers;
  }
  const double upper = lane_sum(upper_sums) * (1 - top_p), lower = lane_sum(lower_sums) * top_p;
  const double rounding = row.width * 0x1p-40;  // of the exact masses
  if (ROUGHNESS * upper + rounding < lower) return 1;
  if (ROUGHNESS * lower + rounding < upper) return 0;
  return mass_from(row, above, peak) < top_p * mass_from(row, least, peak);
}

// The least score whose chance is at least `min_p` times the peak's.
static float min_p_score(float peak, double min_p) {
  const double bound = peak + log(min_p);
  return (float)bound < bound ? nextafterf(bound, INFINITY) : bound;
}

// As `noisy_argmax`, among the columns that top-k, top-p and min-p keep.
static int64_t truncated_argmax(Row row, uint64_t stream, int64_t top_k, double top_p, double min_p,
                                int64_t *scratch) {
  const int64_t top = argmax(row);
  const float peak = key_score(top);
  if (isinf(peak)) return top;
  int64_t in_top_k = least_key(-INFINITY);
  if (0 < top_k && top_k < row.width) in_top_k = kth_key(row, top_k, scratch);
  int64_t least = greater(in_top_k, least_key(min_p_score(peak, min_p)));
  for (;;) {
    const int64_t winner = noisy_argmax(row, stream, least), column = key_index(winner);
    if (top_p >= 1 || column == key_index(top)) return winner;
    least = sort_key(row.scores[column], column) + 1;
    if (within_top_p(row, least, in_top_k, peak, top_p)) return winner;
  }
}
