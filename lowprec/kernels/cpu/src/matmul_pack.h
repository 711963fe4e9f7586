// Packs an operand into panels of fp32, of int16 pairs or of int8 quads.
#pragma once
#include "hadamard.h"
#include "matmul_operand.h"
#include "matmul_tile.h"

// A block's L2 norm after scaling to int16. Rounding adds at most 7, so by Cauchy-Schwarz a dot product fits int32.
constexpr float BLOCK_NORM = 32700.0f;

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

// A packed operand: panels of `width` rows. A panel is a sequence of steps, each `width` 32-bit cells: one fp32, two
// int16 or four int8 of every row. After the steps come, for each block, `width` scales and `width` corrections.
struct Packed {
  Method method;
  bool is_left;
  i64 width, steps, blocks;
  uint32_t* cells = nullptr;

  Packed(Method method, bool is_left, i64 depth)
      : method(method), is_left(is_left), width(is_left ? GROUP_ROWS : PANEL_COLUMNS),
        steps(round_up(depth, depth_unit()) / values_per_cell()), blocks(ceil_div(depth, DEPTH_BLOCK)) {}
  i64 values_per_cell() const { return method == INT8 ? 4 : method == INT16 ? 2 : 1; }
  i64 depth_unit() const { return method == INT8 ? ROTATION : 8; }
  i64 block_steps() const { return DEPTH_BLOCK / values_per_cell(); }
  i64 size(i64 rows) const { return ceil_div(rows, width) * width * (steps + 2 * blocks); }
  uint32_t* panel(i64 index) const { return cells + index * width * (steps + 2 * blocks); }
  float* scales(i64 index, i64 block) const { return (float*)(panel(index) + width * (steps + 2 * block)); }

  // Packs rows [begin, end) into the panels from `first` on, and adds to the `energy` of each part's blocks, if given.
  // False if integers cannot represent them.
  bool pack(const Operand& m, i64 begin, i64 end, i64 first, Energy* energy) const {
    // Paired tiles read no further than a narrow operand reaches, such as an adapter's.
    const bool narrow = method == INT16 && PAIRED && !runtime.vnni && end - begin <= W;
    const i64 strips = narrow ? 1 : round_up(end - begin, width) / W;
    bool representable = true;
    for (i64 n = 0; n < strips * blocks; n++) {
      // Follow memory: along the rows of a transposed operand, else along its depth.
      const i64 row = (m.transposed() ? n % strips : n / blocks) * W, block = m.transposed() ? n / strips : n % blocks;
      F strip[DEPTH_BLOCK];
      const i64 depth = gather(m, begin + row, block * DEPTH_BLOCK, depth_unit(), strip), index = first + row / width;
      U* out = (U*)(panel(index) + block * block_steps() * width + row % width);
      float* scale = scales(index, block) + row % width;
      Energy* own = energy ? energy + m.part_of(begin + row) * blocks + block : nullptr;
      if (method == INT8) representable &= round_to_int8(strip, depth, out, scale);
      else if (method == INT16) representable &= round_to_int16(strip, depth, out, scale, lesser(W, end - begin - row), own);
      else for (i64 k = 0; k < depth; k++) out[k * (width / W)] = (U)strip[k];
    }
    return representable;
  }

  bool round_to_int16(const F* strip, i64 depth, U* out, float* scale, i64 rows, Energy* energy) const {
    F norm, peak;
    const bool representable = measure(strip, depth, norm, peak);
    // The paired product adds two elements in int16, so there neither may pass half of its range.
    const F size = PAIRED ? greater(norm, 2.0f * peak) : norm, unit = size * (1 / BLOCK_NORM);
    const F factor = size > 0.0f ? BLOCK_NORM / size : F{};
    Energy sum = {};
    for (i64 r = 0; r < rows; r++) sum.values += (double)norm[r] * norm[r], sum.steps += (double)unit[r] * unit[r];
    if (energy) energy->values += sum.values, energy->steps += sum.steps;
    auto cell = [&](i64 k) {
      return ((U)fmadd(strip[k], factor, splat(ROUNDER)) & 0xFFFFu) | (U)fmadd(strip[k + 1], factor, splat(ROUNDER)) << 16;
    };
    const i64 stride = width / W;
    U correction = {};
    for (i64 k = 0; k < depth; k += 4, out += 2 * stride) {
      const U even = cell(k), odd = cell(k + 2);
      out[0] = even, out[stride] = odd;
      if (PAIRED) correction -= (U)pair_products(even, odd);
    }
    store(scale, unit), store(scale + width, (F)correction);
    return representable;
  }

  // On x86 the left side of a byte product is unsigned, so it has 128 added, and the right one's correction takes that out.
  bool round_to_int8(F* strip, i64 depth, U* out, float* scale) const {
    const F peak = rotate(strip, depth), factor = peak > 0.0f ? 127.0f / peak : F{};
    const uint32_t flip = is_left && UNSIGNED_BYTES ? 0 : 0x80808080u;
    const i64 stride = width / W;
    S sums = {};
    for (i64 k = 0; k < depth; k += 4, out += stride) {
      U cell = U{} - (U)splat(ROUNDER) * 0x01010101u;  // cancels the bits that are above each byte
      UNROLL for (int byte = 0; byte < 4; byte++) cell += (U)fmadd(strip[k + byte], factor, splat(ROUNDER + 128)) << (8 * byte);
      *out = cell ^= flip;
      if (UNSIGNED_BYTES) sums += byte_products(U{} + 0x01010101u, cell);
    }
    store(scale, peak * (1 / (127.0f * 8))), store(scale + width, (F)(-128 * pair_products((U)sums, U{} + 0x10001u)));
    return !any_lane(~(peak < 0x1p110f) | ((peak > 0.0f) & (peak < 0x1p-110f)));
  }
};
