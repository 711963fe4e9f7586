// A panel of quantized rows times a few tokens, in integers. The same code serves every format.
#pragma once
#include "blocks.h"

constexpr i64 TOKENS = W == 16 ? 8 : 4;  // that share one reading of the weights, as many as the registers allow
constexpr i64 AHEAD = 2048;              // bytes: the hardware's prefetcher stops at the end of each page

template <class Format> constexpr i64 CELLS = (sizeof(Format) - sizeof(fp16) * Format::FACTORS) / 4;  // of a block

// One group's share of a token's inputs, as integers. Against small unsigned codes they take 8 bits. Against levels
// that fill a signed byte, which have to be widened anyway, they take 12.
template <class Format> struct Inputs {
  static constexpr i64 GROUP = Format::GROUP;
  static constexpr bool BYTES = Format::LARGEST_CODE > 0;
  static constexpr float TOP = BYTES ? 127 : 2047;
  static constexpr float WEIGHT_UNIT = BYTES ? 1 : 256;  // a signed level is moved to the top of an int16
  uint32_t cells[BYTES ? GROUP / 4 : GROUP / 2];
  float scale;
  union {
    int32_t correction;  // takes the format's ZERO out of the sum of products
    float total;         // of the rounded inputs, which the format's offset multiplies
  };

  void set(const float* x) {
    I bits = {};  // compared as integers, NaN is the largest, and so reaches the result
    UNROLL for (i64 i = 0; i < GROUP; i += W) bits = greater(bits, (I)vabs(load(x + i)));
    const int32_t largest = max_lane(bits);
    const float peak = read_bytes<float>(&largest), factor = peak > 1e-30f ? TOP / peak : 0;
    F sum = {};
    UNROLL for (i64 i = 0; i < GROUP; i += W) {
      const F shifted = fmadd(load(x + i), splat(factor), splat(ROUNDER));
      const U16 words = narrow((U)shifted & 0xFFFFu);
      const I8 bytes = __builtin_convertvector(words, I8);
      if (BYTES) memcpy(cells + i / 4, &bytes, sizeof bytes), sum += shifted - ROUNDER;
      else memcpy(cells + i / 2, &words, sizeof words);
    }
    scale = peak * (1 / (WEIGHT_UNIT * TOP));
    static_assert(!Format::HAS_OFFSET || (BYTES && Format::ZERO == 0), "An offset needs unsigned codes from 0");
    if (Format::HAS_OFFSET) total = scale * sum_lanes(sum);
    else correction = BYTES ? -(int32_t)Format::ZERO * (int32_t)sum_lanes(sum) : 0;
    if (!BYTES) pair_like_weights();
  }

 private:
  // Pairs each even input with the next even one, and each odd one likewise.
  void pair_like_weights() {
    UNROLL for (i64 i = 0; i < GROUP / 2; i += 2) {
      const uint32_t low = cells[i], high = cells[i + 1];
      cells[i] = (low & 0xFFFFu) | high << 16;
      cells[i + 1] = low >> 16 | (high & 0xFFFF0000u);
    }
  }
};

// Adds the products of four weights in each lane with inputs 4 * quad and on, for both halves of a panel.
template <i64 N, bool Dots, class Format>
INLINE void add_quad(U (&sums)[N][2], const Inputs<Format>* x, i64 quad, U left, U right) {
  constexpr bool BYTES = Inputs<Format>::BYTES;
  UNROLL for (i64 odd = 0; odd < (BYTES ? 1 : 2); odd++) {
    U weights[2] = {left, right};
    // At the top of an int16, 32 products with 12 bits just fit int32.
    if (!BYTES) UNROLL for (U& w : weights) w = odd ? w & 0xFF00FF00u : (U)((US)w << 8);
    UNROLL for (i64 r = 0; r < N; r++) {
      const U cell = broadcast(x[r].cells + (BYTES ? quad : 2 * quad + odd));
      UNROLL for (i64 half = 0; half < 2; half++) {
        U& sum = sums[r][half];
        if constexpr (Dots) BYTES ? add_byte_dots(sum, weights[half], cell) : add_pair_dots(sum, weights[half], cell);
        else if (BYTES) sum = (U)((S)sum + byte_products(weights[half], cell));
        else sum += (U)pair_products(weights[half], cell);
        KEEP(sum);
      }
    }
  }
}

// The integer dot products of one group with N tokens. A step takes a quad from each half of the group, since those
// two often share their bytes.
template <i64 N, bool Dots, class Format>
INLINE void group_products(I (&totals)[N][2], const Inputs<Format>* x, const PanelBlock (&block)[2], i64 group) {
  constexpr bool BYTES = Inputs<Format>::BYTES;
  constexpr i64 STEPS = Format::GROUP / 8;
  // Without dots, byte products are summed in int16, four in a step, and must be widened before they can overflow.
  constexpr bool NARROW = BYTES && !Dots;
  constexpr i64 FITTING = NARROW ? 32767 / (4 * 127 * Format::LARGEST_CODE) : STEPS;
  constexpr i64 RUN = FITTING < STEPS ? FITTING : STEPS;
  constexpr i64 STEP_BYTES = 2 * sizeof(U) * CELLS<Format> / (Format::SIZE / 8);
  // A block of several groups is not read in order, so all of it must have arrived by its start.
  constexpr i64 LEAD = AHEAD + (Format::SIZE > Format::GROUP ? 2 * sizeof(U) * CELLS<Format> : 0);
  static_assert(RUN > 0 && STEPS % RUN == 0, "The codes are too large for byte products");
  UNROLL for (i64 first = 0; first < STEPS; first += RUN) {
    U sums[N][2];
    UNROLL for (auto& sum : sums) sum[0] = sum[1] = U{};
    _Pragma("GCC unroll 1") for (i64 step = first; step < first + RUN; step++) {
      const char* coming = (const char*)block[0].cells + (group * STEPS + step) * STEP_BYTES + LEAD;
      UNROLL for (i64 byte = 0; byte < STEP_BYTES; byte += 64) __builtin_prefetch(coming + byte);
      const i64 low = step & (STEPS - 1), high = low | STEPS;  // written so, the compiler knows which half each is in
      const U codes[4] = {Format::codes(block[0], group, low), Format::codes(block[1], group, low),
                          Format::codes(block[0], group, high), Format::codes(block[1], group, high)};
      add_quad<N, Dots>(sums, x, low, codes[0], codes[1]);
      add_quad<N, Dots>(sums, x, high, codes[2], codes[3]);
    }
    UNROLL for (i64 r = 0; r < N; r++) UNROLL for (i64 half = 0; half < 2; half++) {
      const I sum = NARROW ? pair_products(sums[r][half], U{} + 0x10001u) : (I)sums[r][half];
      totals[r][half] = first ? totals[r][half] + sum : sum;
    }
  }
}

// A panel times N tokens, whose Inputs are interleaved by TOKENS.
template <i64 N, bool Dots, class Format>
static void block_tile(const Inputs<Format>* x, const U* cells, const fp16* factors, i64 blocks, F* __restrict out) {
  UNROLL for (i64 i = 0; i < 2 * N; i++) out[i] = F{};
  for (; blocks; blocks--, cells += 2 * CELLS<Format>, factors += Format::FACTORS * PANEL) {
    __builtin_prefetch((const char*)factors + AHEAD / 4);
    const PanelBlock block[2] = {{cells, factors}, {cells + 1, factors + W}};
    for (i64 group = 0; group < Format::SIZE / Format::GROUP; group++, x += TOKENS) {
      I totals[N][2];
      group_products<N, Dots>(totals, x, block, group);
      UNROLL for (i64 half = 0; half < 2; half++) {
        const F scale = Format::scale(block[half], group);
        UNROLL for (i64 r = 0; r < N; r++) {
          F& result = out[2 * r + half];
          if constexpr (Format::HAS_OFFSET) result = fmadd(Format::offset(block[half], group), splat(x[r].total), result);
          else if (Format::ZERO) totals[r][half] += x[r].correction;
          result = fmadd(to_float(totals[r][half]), scale * x[r].scale, result);
        }
      }
    }
  }
}

// The block of one row, put together again from its panel.
template <class Format> INLINE Format block_of_row(const uint32_t* cells, const fp16* factors, i64 lane) {
  Format block;
  char* bytes = (char*)&block;
  char* body = bytes + (Format::FACTORS_AT ? 0 : sizeof(fp16) * Format::FACTORS);
  for (i64 i = 0; i < Format::FACTORS; i++) memcpy(bytes + Format::FACTORS_AT + 2 * i, factors + i * PANEL + lane, 2);
  for (i64 i = 0; i < CELLS<Format>; i++) memcpy(body + 4 * i, cells + i * PANEL + lane, 4);
  return block;
}
