// The sampler's Gumbel noise, as `gumbel_noise` in torch_sampling.py defines it.
#pragma once
#include <math.h>

#include "vector.h"

#define MAX_NOISE 37  // the greatest uniform value, 1 - 2^-53, gives 36.74

// Output id + 1 of SplitMix64, but for its last step, which leaves the top 31 bits as they are.
INLINE uint64_t mixed(uint64_t stream, int64_t id) {
  uint64_t z = stream + (id + 1) * 0x9E3779B97F4A7C15;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
  return (z ^ z >> 27) * 0x94D049BB133111EB;
}

INLINE float gumbel_noise(uint64_t stream, int64_t id) {
  const uint64_t z = mixed(stream, id);
  return -log(-log(((int64_t)((z ^ z >> 31) >> 12) + 0.5) * 0x1p-52));
}

// A bound on the noise that takes no logarithm, so that few tokens need the noise itself.
//
// -log(-log(u)) <= -log(1 - u), and a float's bits, read as a fixed-point number less the
// exponent's bias of 127, are at most its log2. The last term covers the rounding.
INLINE float noise_ceiling(uint64_t stream, int64_t id) {
  const float rest = (int32_t)(~mixed(stream, id) >> 33);  // at most (1 - u) x 2^31
  int32_t bits;
  memcpy(&bits, &rest, 4);
  return (31 + 127 - bits * 0x1p-23f) * (float)M_LN2 + 1e-3f;
}
