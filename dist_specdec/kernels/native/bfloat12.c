// Packs a bf16 matrix in 12 bits a weight: first `survey`, then `squeeze`.
#include "panels.h"

#define EXPONENT 0x7F00  // the exponent's bits in the high byte
#define REACH 0x0700     // how far a code can lie above its floor

const int64_t panel_width = PANEL, chunk_steps = CHUNK, vector_lanes = LANES;

// The first Zen splits every AVX2 instruction in two. There, a product of two or more rows takes
// longer to decode its weights than it would to read the four bits that they save.
#ifdef __znver1__
const int64_t twelve_bits_pay = 0;
#else
const int64_t twelve_bits_pay = 1;
#endif

typedef struct {
  const Bf16 *matrix;
  Bf16 *floors;           // [outputs, 2]: the lowest exponent field that an output's codes reach
  int64_t *patch_starts;  // by panel and chunk; `survey` leaves counts, one place further on
  uint32_t *patches;
  char *data;
  int64_t outputs, inputs;
} Squeeze;

// Finds each output's exponent floor, and counts the weights below it, which need patches.
void survey(const Squeeze *a, Part *part) {
  const int64_t inputs = a->inputs, chunks = (inputs / 2 + CHUNK - 1) / CHUNK;
  FOR_MY_SHARE(panel, (a->outputs + PANEL - 1) / PANEL, part)
    for (int64_t output = panel * PANEL, end = lesser(a->outputs, output + PANEL); output < end;
         output++) {
      const Bf16 *row = a->matrix + output * inputs;
      Bf16 top = REACH;
      for (int64_t i = 0; i < inputs; i++)
        top = (row[i] & EXPONENT) > top ? row[i] & EXPONENT : top;
      const Bf16 floor = a->floors[2 * output] = a->floors[2 * output + 1] = top - REACH;
      for (int64_t chunk = 0; chunk < chunks; chunk++) {
        uint16_t misfits = 0;
        for (int64_t i = 2 * CHUNK * chunk; i < lesser(inputs, 2 * CHUNK * (chunk + 1)); i++)
          misfits += (Bf16)(row[i] & EXPONENT) < floor;
        a->patch_starts[panel * chunks + chunk + 1] += misfits;
      }
    }
}

static void squeeze_chunk(const Squeeze *a, int64_t panel, int64_t step, uint32_t *patch) {
  const int64_t steps = lesser(CHUNK, a->inputs / 2 - step);
  const Bf16 *floors = a->floors + 2 * panel * PANEL;
  Bf16 codes[CHUNK][2 * PANEL] = {0};
  for (int64_t i = 0; i < lesser(PANEL, a->outputs - panel * PANEL); i++)
    for (int64_t s = 0; s < steps; s++)
      memcpy(&codes[s][2 * i], a->matrix + (panel * PANEL + i) * a->inputs + 2 * (step + s), 4);
  for (int64_t s = 0; s < steps; s++) {
    Bf16 *own = codes[s], misfits = 0;
    for (int i = 0; i < 2 * PANEL; i++) misfits += (Bf16)(own[i] & EXPONENT) < floors[i];
    for (int i = 0; misfits && i < 2 * PANEL; i++)
      if ((own[i] & EXPONENT) < floors[i]) *patch++ = (s * 2 * PANEL + i) << 16 | own[i];
    for (int i = 0; i < 2 * PANEL; i++)
      own[i] = ((own[i] - floors[i]) & 0x07FF) | (own[i] & 0x8000);
  }
  char *to = a->data + (panel * (a->inputs / 2) + step) * step_bytes(BFLOAT12);
  for (int64_t s = 0; s < steps; s += GROUP, to += 12 * LANES) {
    Words w[4];
    memcpy(w, codes + s, sizeof w);
    const Bytes stored[3] = {low_bytes(w[0], w[1]), low_bytes(w[2], w[3]),
                             fold_high_bytes(high_bytes(w[0], w[1]), high_bytes(w[2], w[3]))};
    memcpy(to, stored, sizeof stored);
  }
}

// Writes the 12-bit codes and the patches, once the counts have been summed into starts.
void squeeze(const Squeeze *a, Part *part) {
  const int64_t chunks = (a->inputs / 2 + CHUNK - 1) / CHUNK;
  FOR_MY_SHARE(panel, (a->outputs + PANEL - 1) / PANEL, part)
    for (int64_t chunk = 0; chunk < chunks; chunk++)
      squeeze_chunk(a, panel, chunk * CHUNK, a->patches + a->patch_starts[panel * chunks + chunk]);
}
