#pragma once
#include "block.h"

// Each half of a block has its low bits in 64 bytes, two codes to a byte, and its top bits in 32, four to a byte.
struct Q6_K : Block32 {
  static constexpr i64 TYPE = 14, SIZE = 256, GROUP = 16, FACTORS_AT = 208, LARGEST_CODE = 63, ZERO = 32;
  static constexpr i64 TOP_CELL = 32, MULTIPLES_CELL = 48;
  int8_t pairs[SIZE / 2];
  int8_t top_bits[SIZE / 4];
  int8_t multiples[SIZE / GROUP];
  uint16_t factor;

  MEMBER F load(uint64_t column) const {
    const I low = bit_field(pairs + column / 128 * 64 + column % 64, column / 64 % 2 * 4, 15);
    const I top = bit_field(top_bits + column / 128 * 32 + column % 32, column / 32 % 4 * 2, 3);
    return to_float((low | top << 4) - (int)ZERO) * (splat_half(factor) * (float)multiples[column / GROUP]);
  }
  INLINE U codes(PanelBlock block, uint32_t group, i64 quad) {
    const U low = block.cell(group / 8 * 16 + group % 4 * 4 + quad) >> group / 4 % 2 * 4;
    const U top = block.cell(TOP_CELL + group / 8 * 8 + group % 2 * 4 + quad) >> group / 2 % 4 * 2;
    return (low & 0x0F0F0F0Fu) | (top << 4 & 0x30303030u);
  }
  INLINE F scale(PanelBlock block, uint32_t group) {
    const I at_the_top = (I)(block.cell(MULTIPLES_CELL + group / 4) << (24 - group % 4 * 8));
    return block.factor(0) * to_float(at_the_top >> 24);
  }
};
