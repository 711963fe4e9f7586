#pragma once
#include "block.h"

struct Q5_0 : Block32 {
  static constexpr i64 TYPE = 6, LARGEST_CODE = 31, ZERO = 16;
  uint16_t factor;
  uint8_t top_bits[SIZE / 8];  // bit j is the fifth of code j
  int8_t pairs[SIZE / 2];

  MEMBER F load(uint64_t column) const {
    const U bits = (read_bytes<uint32_t>(top_bits) >> column) + U{};
    const I top = (I)((bits >> (U)lane_index()) & 1u) << 4;
    return to_float((nibbles(pairs, column) | top) - (int)ZERO) * splat_half(factor);
  }
  INLINE U codes(PanelBlock block, i64, i64 quad) {
    constexpr uint32_t SPREAD = 0x02040810, FIFTH_BITS = 0x10101010;  // the product moves bit i to bit 8 * i + 4
    const U four_bits = (block.cell(0) >> (uint32_t)(4 * quad)) & 15u;
    return nibbles(block, 1, quad) | (four_bits * SPREAD & FIFTH_BITS);
  }
};
