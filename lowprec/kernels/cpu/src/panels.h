// Products with a matrix that was laid out once, when it was loaded; kernels/panels.py defines the layout.
// Each lane holds one output, so nothing is summed across lanes, and a token's result does not depend on its batch.
#pragma once
#include "blocks.h"
#include "integers.h"
#include "runtime.h"

constexpr i64 PANEL = 2 * W;             // outputs
constexpr i64 TOKENS = W == 16 ? 8 : 4;  // that share one reading of the weights, as many as the registers allow
constexpr i64 AHEAD = 2048;              // bytes: the hardware's prefetcher stops at the end of each page

template <i64 N> struct Count {
  static constexpr i64 value = N;
};

// Calls body(first, Count<n>) over `count` items, in runs of TOKENS and then of smaller powers of two.
template <i64 N = TOKENS, class Body> INLINE void in_tiles(i64 count, Body body, i64 first = 0) {
  for (; first + N <= count; first += N) body(first, Count<N>{});
  if constexpr (N > 1) in_tiles<N / 2>(count, body, first);
}

// sums[r] = the sum over k of x[r][k] times the panel's line k.
template <i64 N, class T>
static void dense_tile(const float* x, i64 x_stride, const T* line, i64 line_stride, i64 depth, F* __restrict out) {
  F sums[N][2];
  UNROLL for (auto& sum : sums) sum[0] = sum[1] = F{};
  for (const float* end = x + depth; x < end; x++, line += line_stride) {
    __builtin_prefetch((const char*)line + AHEAD);
    const F left = load(line), right = load(line + W);
    UNROLL for (i64 r = 0; r < N; r++) {
      const F factor = splat(x[r * x_stride]);
      sums[r][0] = fmadd(factor, left, sums[r][0]), sums[r][1] = fmadd(factor, right, sums[r][1]);
    }
  }
  UNROLL for (i64 r = 0; r < N; r++) out[2 * r] = sums[r][0], out[2 * r + 1] = sums[r][1];
}

// 32 of a token's inputs as integers: 8 bits for Q4_0, and 12 for the formats whose levels fill a byte, which have
// to be widened anyway.
template <Type Format> struct Inputs {
  static constexpr bool BYTES = Format == Q4_0;
  static constexpr float TOP = BYTES ? 127 : 2047;
  uint32_t cells[BYTES ? BLOCK / 4 : BLOCK / 2];
  float scale;
  int32_t offset;  // takes out the 8 that Q4_0 adds to each level

  void set(const float* x) {
    I bits = {};  // compared as integers, NaN is the largest, and so reaches the result
    UNROLL for (i64 i = 0; i < BLOCK; i += W) bits = greater(bits, (I)vabs(load(x + i)));
    const int32_t largest = max_lane(bits);
    const float peak = read_bytes<float>(&largest), factor = peak > 1e-30f ? TOP / peak : 0;
    F sum = {};
    UNROLL for (i64 i = 0; i < BLOCK; i += W) {
      const F shifted = fmadd(load(x + i), splat(factor), splat(ROUNDER));
      const U16 words = narrow((U)shifted & 0xFFFFu);
      const I8 bytes = __builtin_convertvector(words, I8);
      if (BYTES) memcpy(cells + i / 4, &bytes, sizeof bytes), sum += shifted - ROUNDER;
      else memcpy(cells + i / 2, &words, sizeof words);
    }
    scale = peak * (BYTES ? 1 / TOP : 1 / (256 * TOP)), offset = BYTES ? -8 * (int32_t)sum_lanes(sum) : 0;
    if (!BYTES)  // pair each even input with the next even one, as their weights are
      UNROLL for (i64 i = 0; i < BLOCK / 2; i += 2) {
        const uint32_t low = cells[i], high = cells[i + 1];
        cells[i] = (low & 0xFFFFu) | high << 16, cells[i + 1] = low >> 16 | (high & 0xFFFF0000u);
      }
  }
};

// A panel times N tokens, whose Inputs are interleaved by TOKENS.
template <i64 N, Type Format>
static void block_tile(const Inputs<Format>* x, const U* codes, const fp16* scales, i64 blocks, F* __restrict out) {
  constexpr i64 QUADS = Format == Q8_0 ? 8 : 4;
  UNROLL for (i64 i = 0; i < 2 * N; i++) out[i] = F{};
  for (; blocks; blocks--, x += TOKENS, scales += PANEL) {
    __builtin_prefetch((const char*)scales + AHEAD / 4);
    U sums[N][2];
    UNROLL for (auto& sum : sums) sum[0] = sum[1] = U{};
    // Four weights in each lane meet inputs 4 * quad and on. A byte of Q4_0 is at most 15, so 32 products fit int16.
    // The others move to the top of an int16, where 32 products with 12 bits just fit int32.
    auto add = [&](i64 quad, U left, U right) LAMBDA_INLINE {
      UNROLL for (i64 odd = 0; odd < (Format == Q4_0 ? 1 : 2); odd++) {
        U weights[2] = {left, right};
        if (Format != Q4_0) UNROLL for (U& w : weights) w = odd ? w & 0xFF00FF00u : (U)((US)w << 8);
        UNROLL for (i64 r = 0; r < N; r++) {
          const U cell = broadcast(x[r].cells + (Format == Q4_0 ? quad : 2 * quad + odd));
          UNROLL for (i64 c = 0; c < 2; c++) {
            sums[r][c] = Format == Q4_0 ? (U)((S)sums[r][c] + byte_products(weights[c], cell)) : sums[r][c] + (U)pair_products(weights[c], cell);
            KEEP(sums[r][c]);
          }
        }
      }
    };
    _Pragma("GCC unroll 1") for (i64 quad = 0; quad < QUADS; quad++, codes += 2) {
      for (i64 byte = 0; byte < 8 * W; byte += 64) __builtin_prefetch((const char*)codes + AHEAD + byte);
      auto levels = [](U nibbles) LAMBDA_INLINE {
        return Format == IQ4_NL ? lookup_bytes(IQ4_LEVELS, nibbles & 0x0F0F0F0Fu) : nibbles & 0x0F0F0F0Fu;
      };
      if (Format == Q8_0) add(quad, codes[0], codes[1]);
      else add(quad, levels(codes[0]), levels(codes[1])), add(quad + 4, levels(codes[0] >> 4), levels(codes[1] >> 4));
    }
    UNROLL for (i64 c = 0; c < 2; c++) {
      const F scale = load(scales + c * W);
      UNROLL for (i64 r = 0; r < N; r++) {
        const I sum = Format == Q4_0 ? pair_products(sums[r][c], U{} + 0x10001u) + x[r].offset : (I)sums[r][c];
        out[2 * r + c] = fmadd(to_float(sum), scale * x[r].scale, out[2 * r + c]);
      }
    }
  }
}

struct PanelMatrix {
  const char* codes;
  const fp16* scales;
  i64 type, rows, depth;

  float at(i64 row, i64 k) const {
    const i64 panel = row / PANEL, lane = row % PANEL, block = panel * (depth / BLOCK) + k / BLOCK;
    if (type == BF16) return load((const bf16*)codes + (panel * depth + k) * PANEL + lane, 1)[0];
    if (type == FP16) return load((const fp16*)codes + (panel * depth + k) * PANEL + lane, 1)[0];
    const i64 bytes = type == Q8_0 ? BLOCK : BLOCK / 2;
    const int8_t byte = codes[(block * bytes + k % bytes / 4 * 4) * PANEL + 4 * lane + k % 4];
    const int nibble = (k & 16 ? byte >> 4 : byte) & 15;
    return load(scales + block * PANEL + lane, 1)[0] * (type == Q8_0 ? byte : type == Q4_0 ? nibble - 8 : IQ4_LEVELS[nibble]);
  }

  // out (+)= x @ matrix.T + bias, for `tokens` rows of each that lie `stride` floats apart.
  Status project(const float* x, float* out, i64 stride, i64 tokens, const float* bias, bool add) const {
    const Job job{x, out, stride, tokens, bias, add};
    if (type == BF16 || type == FP16) return type == BF16 ? dense<bf16>(job) : dense<fp16>(job);
    return type == Q8_0 ? blocked<Q8_0>(job) : type == Q4_0 ? blocked<Q4_0>(job) : blocked<IQ4_NL>(job);
  }

 private:
  struct Job {
    const float* x;
    float* out;
    i64 stride, tokens;
    const float* bias;
    bool add;
  };

  // Long runs of panels, which shrink towards the end, keep each thread on one stream of memory.
  template <class Tile> void each_tile(const Job& job, Tile tile) const {
    parallel_shrinking(ceil_div(rows, PANEL), 256, [&](i64 begin, i64 end, i64) {
      for (i64 panel = begin; panel < end; panel++)
        in_tiles(job.tokens, [&](i64 first, auto n) {
          F sums[2 * TOKENS];
          tile(panel, first, n, sums);
          for_vectors(panel * PANEL, lesser(rows, (panel + 1) * PANEL), VECTOR_BODY(c, count) {
            const F bias = job.bias ? load(job.bias + c, count) : F{};
            for (i64 r = 0; r < n.value; r++) {
              float* to = job.out + (first + r) * job.stride + c;
              store(to, sums[2 * r + c / W % 2] + bias + (job.add ? load(to, count) : F{}), count);
            }
          });
        });
    });
  }

  template <class T> Status dense(const Job& job) const {
    each_tile(job, [&](i64 panel, i64 first, auto n, F* sums) {
      dense_tile<n.value>(job.x + first * job.stride, job.stride, (const T*)codes + panel * depth * PANEL, PANEL, depth, sums);
    });
    return OK;
  }

  template <Type Format> Status blocked(const Job& job) const {
    const i64 blocks = depth / BLOCK, panel_bytes = PANEL * depth / (Format == Q8_0 ? 1 : 2);
    auto* inputs = (Inputs<Format>*)scratch(sizeof(Inputs<Format>) * blocks * round_up(job.tokens, TOKENS));
    if (!inputs) return OUT_OF_MEMORY;
    auto of = [=](i64 token) { return inputs + token / TOKENS * TOKENS * blocks + token % TOKENS; };
    parallel_ranges(job.tokens, TOKENS, [&](i64 begin, i64 end) {
      for (i64 token = begin; token < end; token++)
        for (i64 block = 0; block < blocks; block++) of(token)[block * TOKENS].set(job.x + token * job.stride + block * BLOCK);
    });
    each_tile(job, [&](i64 panel, i64 first, auto n, F* sums) {
      block_tile<n.value>(of(first), (const U*)(codes + panel * panel_bytes), scales + panel * blocks * PANEL, blocks, sums);
    });
    return OK;
  }
};
