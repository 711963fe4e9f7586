// Packs an operand of any storage type and either orientation into panels of fp32 or of int16 pairs.
#pragma once
#include "blocks.h"
#include "matmul_tile.h"

constexpr i64 DEPTH_BLOCK = 192;
// A block's L2 norm after scaling. Rounding adds at most 7, so by Cauchy-Schwarz a dot product fits int32.
constexpr float BLOCK_NORM = 32700.0f;
constexpr i64 DEPTH_UNIT = 8;

// `rows` vectors of `depth` elements. Lines of memory are `stride` bytes apart, and each holds one row or, when
// transposed, one depth of every row.
struct Operand {
  const char* data;
  i64 type, rows, depth, stride;
  bool transposed;
};

template <class T> static void gather_as(const Operand m, i64 row, i64 k0, i64 depth, F* __restrict strip) {
  const i64 rows = lesser(W, m.rows - row);
  if (m.transposed) {
    const char* line = m.data + k0 * m.stride;
    const i64 ahead = (row + W) * sizeof(T) / values_in<T>() + 64;  // no prefetcher follows this stride
    for_vectors(0, rows, VECTOR_BODY(, count) {
      for (i64 k = 0; k < depth; k++, line += m.stride) {
        __builtin_prefetch(line + ahead, 0, 2);
        strip[k] = load_at((const T*)line, row, count);
      }
    });
    return;
  }
  const T* lines[W];  // rows past the end repeat the last one; their results are never stored
  UNROLL for (i64 r = 0; r < W; r++) lines[r] = (const T*)(m.data + (row + lesser(r, rows - 1)) * m.stride);
  for_vectors(0, depth, VECTOR_BODY(k, count) {
    F square[W];
    UNROLL for (i64 r = 0; r < W; r++) square[r] = load_at(lines[r], k0 + k, count);
    transpose(square);
    UNROLL for (i64 r = 0; r < W; r++) strip[k + r] = square[r];
  });
}

// strip[k] becomes rows [row, row + W) at depth k0 + k, for one block. Returns the block's depth, made a
// multiple of DEPTH_UNIT with zeros. The entry point has checked the operand's type.
static i64 gather(const Operand& m, i64 row, i64 k0, F* strip) {
  const i64 depth = lesser(DEPTH_BLOCK, m.depth - k0), padded = round_up(depth, DEPTH_UNIT);
  const i64 filled = row < m.rows ? depth : 0;
  if (filled) (void)with_storage(m.type, [&](auto t) { gather_as<decltype(t)>(m, row, k0, depth, strip); });
  for (i64 k = filled; k < padded; k++) strip[k] = F{};
  return padded;
}

// Each lane's L2 norm and largest magnitude. False if a norm is not finite, or so extreme that its scale would
// leave fp32's range.
static bool measure(const F* strip, i64 depth, F& norm, F& peak) {
  F sums[4] = {};
  I peaks[2] = {};
  for (i64 k = 0; k < depth; k += 4)
    UNROLL for (int j = 0; j < 4; j++) {
      sums[j] = fmadd(strip[k + j], strip[k + j], sums[j]);
      if (PAIRED) peaks[j % 2] = greater(peaks[j % 2], (I)vabs(strip[k + j]));
    }
  const F sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  norm = vsqrt(sum), peak = (F)greater(peaks[0], peaks[1]);
  const I small = sum < 0x1p-90f, large = ~(sum < 0x1p100f);
  if (!any_lane(small | large)) return true;
  // The squares left fp32's range, or are all zero: measure again at a power of two that brings them back.
  const F shift = small ? splat(0x1p90f) : large ? splat(0x1p-70f) : splat(1.0f);
  F shifted = {};
  for (i64 k = 0; k < depth; k++) shifted = fmadd(strip[k] * shift, strip[k] * shift, shifted);
  norm = vsqrt(shifted) / shift;
  return !any_lane(~(norm < 0x1p110f) | ((shifted > 0.0f) & (norm < 0x1p-110f)));
}

// Sums over the rows of one block: of their squared norms, and of their squared integer steps.
struct Energy {
  double values, steps;
};

// A packed operand: panels of `width` rows. A panel is a sequence of steps, each `width` 32-bit cells: one fp32 or
// two int16 of every row. After the steps come, for each block, `width` scales and `width` corrections for paired products.
struct Packed {
  bool integer;
  i64 width, steps, blocks;
  uint32_t* cells = nullptr;

  Packed(bool integer, i64 width, i64 depth)
      : integer(integer), width(width), steps(round_up(depth, DEPTH_UNIT) / (integer ? 2 : 1)),
        blocks(ceil_div(depth, DEPTH_BLOCK)) {}
  i64 block_steps() const { return DEPTH_BLOCK / (integer ? 2 : 1); }
  i64 size(i64 rows) const { return ceil_div(rows, width) * width * (steps + 2 * blocks); }
  uint32_t* panel(i64 index) const { return cells + index * width * (steps + 2 * blocks); }
  float* scales(i64 index, i64 block) const { return (float*)(panel(index) + width * (steps + 2 * block)); }

  // Packs rows [begin, end) into the panels from `first` on, and adds to each block's `energy`, if given.
  // False if integers cannot represent them.
  bool pack(const Operand& m, i64 begin, i64 end, i64 first, Energy* energy) const {
    // Paired tiles read no further than a narrow operand reaches, such as an adapter's.
    const i64 strips = integer && PAIRED && end - begin <= W ? 1 : round_up(end - begin, width) / W, stride = width / W;
    bool representable = true;
    for (i64 n = 0; n < strips * blocks; n++) {
      // Follow memory: along the rows of a transposed operand, else along its depth.
      const i64 row = (m.transposed ? n % strips : n / blocks) * W, block = m.transposed ? n / strips : n % blocks;
      F strip[DEPTH_BLOCK], norm, peak;
      const i64 depth = gather(m, begin + row, block * DEPTH_BLOCK, strip), index = first + row / width;
      U* out = (U*)(panel(index) + block * block_steps() * width + row % width);
      if (!integer) {
        for (i64 k = 0; k < depth; k++) out[k * stride] = (U)strip[k];
        continue;
      }
      representable &= measure(strip, depth, norm, peak);
      // The paired product adds two elements in int16, so there neither may pass half of its range.
      const F size = PAIRED ? greater(norm, 2.0f * peak) : norm, unit = size * (1 / BLOCK_NORM);
      const F factor = size > 0.0f ? BLOCK_NORM / size : F{};
      Energy sum = {};
      for (i64 r = 0; r < lesser(W, end - begin - row); r++)
        sum.values += (double)norm[r] * norm[r], sum.steps += (double)unit[r] * unit[r];
      if (energy) energy[block].values += sum.values, energy[block].steps += sum.steps;
      auto cell = [&](i64 k) {
        return ((U)fmadd(strip[k], factor, splat(ROUNDER)) & 0xFFFFu) | (U)fmadd(strip[k + 1], factor, splat(ROUNDER)) << 16;
      };
      U correction = {};
      for (i64 k = 0; k < depth; k += 4, out += 2 * stride) {
        const U even = cell(k), odd = cell(k + 2);
        out[0] = even, out[stride] = odd;
#if defined(LOWPREC_AVX2)
        correction -= (U)pair_products(even, odd);
#endif
      }
      store(scales(index, block) + row % width, unit);
      store(scales(index, block) + width + row % width, (F)correction);
    }
    return representable;
  }
};
