// Matrix products and table lookups on the weights that packing.py lays out.
//
// In each leaf of the sum, an output has one accumulator that takes its panel's steps in order. So
// its value cannot depend on the rows, outputs, tiles or threads around it.
#include "panels.h"

#define BLOCK_ROWS 264  // rows whose accumulators are kept at once
#define MANY_TILES 24   // see multiply_tile
#define AHEAD 4096      // bytes by which prefetching leads; a chunk more if there are several loops
#ifdef __SSE4A__
#define LOCALITY 0  // on AMD, weights that bypass L2 stream about 5% faster
#else
#define LOCALITY 3
#endif

// Without an instruction that multiplies bf16 pairs, a step is two fp32 products, the odd input's
// first. Then x is staged as those two floats, so that no tile has to take a pair apart again.
#ifdef __AVX512BF16__
#define WORDS_A_PAIR 1
#else
#define WORDS_A_PAIR 2
#endif
#define EXPANDED -1  // a format only here: decoded weights, with as many words a step as x
const int64_t staged_words_a_pair = WORDS_A_PAIR;

INLINE int words_a_step(int format) { return format == FLOAT32 ? 1 : WORDS_A_PAIR; }
INLINE int steps_a_group(int format) { return format >= FLOAT8 ? GROUP : 1; }

// The weights, out of a step's pairs, that meet word `word` of x's step.
INLINE Floats operand(Floats pairs, int word) {
  if (WORDS_A_PAIR == 1) return pairs;
  if (word) return (Floats)((Words)pairs << 16);
  return (Floats)((Words)pairs & 0xFFFF0000);
}

// What one leaf has of one chunk of one panel, as the loops over it see it.
typedef struct {
  const char *weights;
  Bytes floors[TILE_VECTORS / 2];  // as `high_bytes`
  const uint32_t *patches, *patches_end;
  int64_t steps, skipped;  // skipped: the chunk's earlier steps, from which patches count
  // Every loop over a chunk fetches a part of a later one, so that memory never idles.
  const char *prefetch;
  int64_t prefetch_stride;  // bytes a step
} Chunk;

INLINE void prefetch_step(const Chunk *c, int64_t step) {
  const int64_t stride = c->prefetch_stride;
  const char *at = c->prefetch + step * stride;
  UNROLL for (int line = 0; line < PANEL / 16; line++)
    if (line == 0 || stride > 64 * line) __builtin_prefetch(at + 64 * line, 0, LOCALITY);
}

INLINE void set_floors(Chunk *c, const float *floors) {
  const Words *words = (const Words *)floors;
  UNROLL for (int v = 0; v < TILE_VECTORS; v += 2)
    c->floors[v / 2] = high_bytes(words[v], words[v + 1]);
}

// Step `g` of the group that starts at `step`, as floats or bf16 pairs, without its patches.
INLINE void decode(const int format, Floats out[TILE_VECTORS], const Chunk *c, int64_t step,
                   const int g) {
  const Bytes *stored = (const Bytes *)(c->weights + step * step_bytes(format));
  UNROLL for (int v = 0; v < TILE_VECTORS; v += 2) {
    const int half = (g * TILE_VECTORS + v) / 2;  // of a compressed group's four vectors
    if (format == BFLOAT12) {
      join_bytes(out + v, stored[half], unfold_high_bytes(stored[2], half) + c->floors[v / 2]);
    } else if (format == FLOAT8) {
      const Halves both = (Halves)stored[half];
      out[v] = (Floats)(((Words)(both << 8 >> 5) & 0x83F883F8) | 0x38003800);
      out[v + 1] = (Floats)(((Words)(both >> 5) & 0x83F883F8) | 0x38003800);
    } else {
      out[v] = (Floats)stored[v];
      out[v + 1] = (Floats)stored[v + 1];
    }
  }
}

// The step at which the group with this patch starts, or the chunk's end if that comes first.
INLINE int64_t patched_step(const Chunk *c, const uint32_t *patch) {
  if (patch == c->patches_end) return c->steps;
  return lesser(c->steps, (*patch >> 16) / GROUP_VALUES * GROUP - c->skipped);
}

// The compressed group that starts at `step`, with every bit restored. Moves on past its patches.
INLINE void decode_and_patch(const int format, Floats out[GROUP][TILE_VECTORS], const Chunk *c,
                             int64_t step, const uint32_t **patch) {
  UNROLL for (int g = 0; g < GROUP; g++) decode(format, out[g], c, step, g);
  for (; format == BFLOAT12 && patched_step(c, *patch) == step; ++*patch)
    memcpy((Bf16 *)out + (**patch >> 16) % GROUP_VALUES, *patch, sizeof(Bf16));
}

// What becomes of the sums over some steps. They go on from the totals on top of the stack, unless
// they are a leaf's first. If they are its last, they take in `additions` levels beneath.
typedef struct {
  int64_t first, additions, level_floats;
} Stacking;

// sum + a x b, in the register that `sum` has. Left to choose, GCC moves sums from one of AVX2's 16
// registers to another, and runs out of them.
INLINE Floats fused_in_place(Floats a, Floats b, Floats sum) {
#ifdef __AVX512F__
  return fused(a, b, sum);
#else
  __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
#endif
}

// Adds one step's products to a tile's sums. `w` is what `decode` gave, unless it is EXPANDED.
INLINE void multiply_step(const int format, const int rows, Floats sums[][TILE_VECTORS],
                          const Floats *w, const float *x) {
  const int words = words_a_step(format), in_pairs = format != FLOAT32 && WORDS_A_PAIR == 1;
  UNROLL for (int word = 0; word < words; word++) {
    Floats own[TILE_VECTORS];
    UNROLL for (int v = 0; v < TILE_VECTORS; v++)
      own[v] = format == EXPANDED  ? w[word * TILE_VECTORS + v]
               : format == FLOAT32 ? w[v]
                                   : operand(w[v], word);
    UNROLL for (int r = 0; r < rows; r++) {
      const Floats input = splat(x[r * CHUNK * words + word]);
      UNROLL for (int v = 0; v < TILE_VECTORS; v++)
        sums[r][v] = in_pairs ? dot_pairs(sums[r][v], own[v], input)
                              : fused_in_place(own[v], input, sums[r][v]);
    }
  }
}

// Adds one chunk's products to the totals of a tile of rows.
// `x` is [rows, CHUNK] steps and `totals` is [rows, PANEL]. A tile that is one of `many` has
// little to prefetch, and does that at once, which leaves its loop to the arithmetic.
INLINE void multiply_tile(const int format, const int rows, const int many, Chunk *c,
                          const float *x, float *totals, const Stacking *stacking) {
  const int group = steps_a_group(format), words = words_a_step(format);
  const float *next_x = x + rows * CHUNK * words;  // the next tile's
  const uint32_t *patch = c->patches;
  Floats sums[TILE_ROWS][TILE_VECTORS];
  UNROLL for (int r = 0; r < rows; r++)
    UNROLL for (int v = 0; v < TILE_VECTORS; v++)
      sums[r][v] = stacking->first ? splat(0) : load(totals + r * PANEL + v * LANES);
  for (int64_t at = 0; many && at < c->steps * c->prefetch_stride; at += 64)
    __builtin_prefetch(c->prefetch + at, 0, LOCALITY);
  for (int64_t step = 0; step < c->steps; step += group) {
    // Patches are rare, and the loop between them is faster for knowing nothing of them.
    const int64_t stop = format == BFLOAT12 ? patched_step(c, patch) : c->steps;
    ROLLED for (; step < stop; step += group) {
      Floats w[GROUP][TILE_VECTORS];  // all decoded first, or the products would wait for each
      if (format != EXPANDED) UNROLL for (int g = 0; g < group; g++) {
        decode(format, w[g], c, step, g);
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) w[g][v] = settled(w[g][v]);
      }
      const Floats *expanded = (const Floats *)c->weights + step * words * TILE_VECTORS;
      UNROLL for (int g = 0; g < group; g++) {
        if (many) __builtin_prefetch(next_x + step * rows * words, 0, 3);
        else prefetch_step(c, step + g);
        multiply_step(format, rows, sums, format == EXPANDED ? expanded : w[g],
                      x + (step + g) * words);
      }
    }
    if (format == BFLOAT12 && step < c->steps) {
      Floats w[GROUP][TILE_VECTORS];
      decode_and_patch(format, w, c, step, &patch);
      ROLLED for (int g = 0; g < GROUP; g++) {
        prefetch_step(c, step + g);
        multiply_step(format, rows, sums, w[g], x + (step + g) * words);
      }
    }
  }
  for (int64_t n = stacking->additions; n; n--) {
    totals -= stacking->level_floats;
    UNROLL for (int r = 0; r < rows; r++)
      UNROLL for (int v = 0; v < TILE_VECTORS; v++)
        sums[r][v] += load(totals + r * PANEL + v * LANES);
  }
  UNROLL for (int r = 0; r < rows; r++)
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) store(totals + r * PANEL + v * LANES, sums[r][v]);
  c->prefetch += c->steps * c->prefetch_stride;
}

// `multiply_tile` on expanded weights. Inlined for each format, some copies run 20% slower.
static __attribute__((noinline)) void multiply_expanded(int64_t rows, int many, Chunk *c,
                                                        const float *x, float *totals,
                                                        const Stacking *stacking) {
  if (many && rows == TILE_ROWS) multiply_tile(EXPANDED, TILE_ROWS, 1, c, x, totals, stacking);
  else WITH_ROWS(rows, multiply_tile(EXPANDED, ROWS, 0, c, x, totals, stacking))
}

// For few rows, weights are decoded straight into registers, while those suffice.
INLINE int pays_to_expand(const int format, int64_t rows) {
  if (format == BFLOAT12) return rows > (LANES == 8 ? 6 : 5);
  return (format == FLOAT8 || (format == BFLOAT16 && WORDS_A_PAIR == 2)) && rows > 12;
}

// Decodes the chunk into `to` once, for many tiles to use.
INLINE void expand(const int format, Chunk *c, float *to) {
  const int group = steps_a_group(format);
  for (int64_t step = 0; step < c->steps; step += group)
    UNROLL for (int g = 0; g < group; g++) {
      Floats w[TILE_VECTORS];
      decode(format, w, c, step, g);
      prefetch_step(c, step + g);
      UNROLL for (int word = 0; word < WORDS_A_PAIR; word++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++)
          store(to + ((step + g) * WORDS_A_PAIR + word) * PANEL + v * LANES, operand(w[v], word));
    }
  for (const uint32_t *patch = c->patches; patched_step(c, patch) < c->steps; patch++) {
    const int64_t place = (*patch >> 16) - c->skipped * 2 * PANEL;
    const int64_t step = place / (2 * PANEL), output = place / 2 % PANEL, odd = place % 2;
    if (WORDS_A_PAIR == 1) memcpy((Bf16 *)to + place, patch, sizeof(Bf16));
    else to[(2 * step + !odd) * PANEL + output] = from_bf16(*patch);
  }
  c->weights = (const char *)to;
  c->prefetch += c->steps * c->prefetch_stride;
}

// The steps `from` to `to` of a panel, which lie in one chunk, to be read in so many `loops`.
INLINE Chunk open_chunk(const int format, const Linear *a, int64_t panel, int64_t from, int64_t to,
                        int64_t loops) {
  const int64_t bytes = step_bytes(format), chunk = from / CHUNK;
  Chunk c = {.weights = a->weights + (panel * a->steps + from) * bytes,
             .skipped = from - chunk * CHUNK,
             .steps = to - from,
             .prefetch_stride = (bytes + loops - 1) / loops};
  c.prefetch = c.weights + AHEAD + (loops > 1) * CHUNK * bytes;
  if (format == BFLOAT12) {
    const int64_t *starts = a->patch_starts + panel * ((a->steps + CHUNK - 1) / CHUNK) + chunk;
    set_floors(&c, a->per_output + panel * PANEL);
    c.patches = a->patches + starts[0], c.patches_end = a->patches + starts[1];
    while (c.patches < c.patches_end && *c.patches >> 16 < c.skipped * 2 * PANEL) c.patches++;
  }
  return c;
}

// One panel's outputs, for `rows` rows from `first` on.
INLINE void multiply_panel(const int format, const Linear *a, int64_t panel, int64_t first,
                           int64_t rows) {
  _Alignas(64) float stack[a->order.depth][rows * PANEL], expanded[CHUNK * WORDS_A_PAIR * PANEL];
  const int64_t tiles = (rows + TILE_ROWS - 1) / TILE_ROWS, column = panel * PANEL;
  const int expands = pays_to_expand(format, rows);
  const Leaf *leaf = a->order.leaves;
  Stacking stacking = {.first = 1, .level_floats = rows * PANEL};
  for (int64_t from = 0, to, top = 0; from < a->steps; from = to) {
    const int64_t chunk = from / CHUNK;
    const int64_t leaf_stop = format == FLOAT32 ? leaf->stop : (leaf->stop + 1) / 2;
    to = lesser(leaf_stop, (chunk + 1) * CHUNK);
    stacking.additions = to == leaf_stop ? leaf->additions : 0;
    Chunk c = open_chunk(format, a, panel, from, to, tiles + expands);
    if (expands) expand(format, &c, expanded);
    for (int64_t row = 0, count; row < rows; row += count) {
      // Tiles of one or two rows would wait on their own accumulators.
      count = rows - row == 7 || rows - row == 8 ? 4 : lesser(TILE_ROWS, rows - row);
      const int64_t x_step = (chunk * a->rows + first + row) * CHUNK + c.skipped;
      const float *x = a->staged + x_step * words_a_step(format);
      float *totals = stack[top] + row * PANEL;
      if (expands) multiply_expanded(count, tiles >= MANY_TILES, &c, x, totals, &stacking);
      else WITH_ROWS(count, multiply_tile(format, ROWS, 0, &c, x, totals, &stacking))
    }
    stacking.first = to == leaf_stop;
    if (to == leaf_stop) top += 1 - leaf++->additions;
  }
  const int64_t width = lesser(PANEL, a->outputs - column);
  for (int64_t part = 0; part < a->order.parts; part++)
    for (int64_t row = 0; row < rows; row++) {
      float *y = a->y + (part * a->rows + first + row) * a->outputs + column;
      for (int64_t i = 0; i < width; i += LANES) {
        Floats sum = load(stack[part] + row * PANEL + i);
        if (format == FLOAT8) sum *= load(a->per_output + column + i);
        store_up_to(y + i, sum, width - i);
      }
    }
}

// Makes `whole`, a row of inputs, row `row` of the staged ones.
void stage_plain_row(const Linear *a, int64_t row, const float *whole) {
  const int64_t span = a->format == FLOAT32 ? CHUNK : 2 * CHUNK;
  for (int64_t start = 0; start < a->inputs; start += span) {
    const float *x = whole + start;
    const int64_t count = lesser(span, a->inputs - start);
    float *staged = a->staged + (start / span * a->rows + row) * CHUNK * words_a_step(a->format);
    if (a->format == FLOAT32) {
      memcpy(staged, x, 4 * count);
    } else if (WORDS_A_PAIR == 1) {
      for (int64_t i = 0; i < count; i++) ((Bf16 *)staged)[i] = to_bf16(x[i]);
      if (count % 2) ((Bf16 *)staged)[count] = 0;
    } else {
      for (int64_t i = 0; i + 1 < count; i += 2) {
        staged[i] = from_bf16(to_bf16(x[i + 1]));
        staged[i + 1] = from_bf16(to_bf16(x[i]));
      }
      if (count % 2) staged[count - 1] = 0, staged[count] = from_bf16(to_bf16(x[count - 1]));
    }
  }
}

// A product's first call: rounds x to the weights' precision and lays it out chunk by chunk.
void stage(const Linear *a, Part *part) {
  FOR_MY_SHARE(row, a->rows, part) stage_plain_row(a, row, a->x + row * a->inputs);
}

// This part's share of the panels, for `rows` rows from `first` on.
INLINE void multiply_block(const Linear *a, Part *part, int64_t first, int64_t rows) {
  FOR_MY_SHARE(panel, (a->outputs + PANEL - 1) / PANEL, part) {
    if (a->format == FLOAT32) multiply_panel(FLOAT32, a, panel, first, rows);
    else if (a->format == BFLOAT16) multiply_panel(BFLOAT16, a, panel, first, rows);
    else if (a->format == FLOAT8) multiply_panel(FLOAT8, a, panel, first, rows);
    else multiply_panel(BFLOAT12, a, panel, first, rows);
  }
}

// With decoding's few rows, a chunk is so little work that the loop over tiles would add 3%. So
// each such count has a function of its own. Inlined into one, some counts run 16% slower.
#define FEW_ROWS(n)                                                                  \
  static __attribute__((noinline)) void multiply_##n(const Linear *a, Part *part) {  \
    multiply_block(a, part, 0, n);                                                   \
  }
FEW_ROWS(1) FEW_ROWS(2) FEW_ROWS(3) FEW_ROWS(4) FEW_ROWS(5) FEW_ROWS(6)

// A product's second call: y = staged x times the weights' transpose. Parts share the panels.
void multiply(const Linear *a, Part *part) {
  switch (a->rows) {
    case 1: return multiply_1(a, part);
    case 2: return multiply_2(a, part);
    case 3: return multiply_3(a, part);
    case 4: return multiply_4(a, part);
    case 5: return multiply_5(a, part);
    case 6: return multiply_6(a, part);
  }
  const int64_t blocks = (a->rows + BLOCK_ROWS - 1) / BLOCK_ROWS;
  for (int64_t block = 0; block < blocks; block++) {
    const int64_t first = a->rows * block / blocks, end = a->rows * (block + 1) / blocks;
    multiply_block(a, part, first, end - first);
  }
}

typedef struct {
  float *y;
  const int32_t *tokens;
  const char *weights;
  const float *floors;
  const uint32_t *patches;
  const int64_t *patch_starts;
  int64_t rows, width, vocab, first, steps, format;
  int64_t panel;  // outputs in a panel: PANEL, or 1 for a table that lies row after row
  double scale;
} Embed;

// Decodes one row of a 12-bit matrix, so that a tied head need not be held a second time.
static void embed_bfloat12(const Embed *a, float *y, int64_t id) {
  const int64_t panel = id / PANEL, chunks = (a->steps + CHUNK - 1) / CHUNK;
  for (int64_t chunk = 0; chunk < chunks; chunk++) {
    const int64_t *starts = a->patch_starts + panel * chunks + chunk, first = chunk * CHUNK;
    Chunk c = {.weights = a->weights + (panel * a->steps + first) * step_bytes(BFLOAT12),
               .patches_end = a->patches + starts[1],
               .steps = lesser(CHUNK, a->steps - first)};
    set_floors(&c, a->floors + panel * PANEL);
    const uint32_t *patch = a->patches + starts[0];
    for (int64_t step = 0; step < c.steps; step += GROUP) {
      Floats w[GROUP][TILE_VECTORS];
      Bf16 values[GROUP][PANEL][2];
      decode_and_patch(BFLOAT12, w, &c, step, &patch);
      memcpy(values, w, sizeof w);
      for (int i = 0; i < 2 * GROUP; i++)
        y[2 * (first + step) + i] = (float)a->scale * from_bf16(values[i / 2][id % PANEL][i % 2]);
    }
  }
}

// Embedding lookup: each token's row, scaled, or zeros if this rank's table lacks the id.
void embed(const Embed *a, Part *part) {
  const float scale = a->scale;
  FOR_MY_SHARE(row, a->rows, part) {
    float *y = a->y + row * a->width;
    int64_t id = a->tokens[row] - a->first;
    if (id < 0 || id >= a->vocab) {
      memset(y, 0, 4 * a->width);
      continue;
    }
    if (a->format == BFLOAT12) {
      embed_bfloat12(a, y, id);
      continue;
    }
    const int64_t panel = a->panel;
    const void *entry = a->weights + 4 * (id / panel * a->steps * panel + id % panel);
    for (int64_t i = 0; i < a->width; i++)
      y[i] = scale * (a->format == FLOAT32
                          ? ((const float *)entry)[i * panel]
                          : from_bf16(((const Bf16 *)entry)[i / 2 * 2 * panel + i % 2]));
  }
}
