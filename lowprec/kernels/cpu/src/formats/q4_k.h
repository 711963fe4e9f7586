#pragma once
#include "block.h"

// How Q4_K and Q5_K begin. Each group has two multiples of six bits: part 0 for its scale, and part 1 for what is
// subtracted from its values.
struct KHeader : Block32 {
  static constexpr i64 SIZE = 256, FACTORS = 2, HEADER_CELLS = 3;
  static constexpr bool HAS_OFFSET = true;
  uint16_t factors[2];
  uint8_t multiples[HEADER_CELLS][4];

  // From the cell of that part, and from the third cell, which has the low bits of the last four groups.
  template <class Cell> INLINE Cell multiple(Cell own, Cell third, uint32_t part, uint32_t group) {
    const Cell four = group < 4 ? own : (third >> 4 * part & 0x0F0F0F0Fu) | (own >> 2 & 0x30303030u);
    return four >> 8 * (group % 4) & 63u;
  }
  INLINE F part_of(PanelBlock block, i64 part, i64 group) {
    return block.factor(part) * to_float((I)multiple(block.cell(part), block.cell(2), part, group));
  }
  INLINE F scale(PanelBlock block, i64 group) { return part_of(block, 0, group); }
  INLINE F offset(PanelBlock block, i64 group) { return -part_of(block, 1, group); }

  MEMBER F values(I codes, uint64_t column) const {
    auto part_of = [&](i64 part) LAMBDA_INLINE {
      const uint32_t own = read_bytes<uint32_t>(multiples + part), third = read_bytes<uint32_t>(multiples + 2);
      return splat_half(factors[part]) * (float)multiple(own, third, part, column / GROUP);
    };
    return fmadd(to_float(codes), part_of(0), -part_of(1));
  }

  // Each 32 bytes hold the low four bits of one group's codes, and above them those of the next group's.
  INLINE I low_bits(const int8_t* pairs, uint64_t column) {
    return bit_field(pairs + column / 64 * 32 + column % 32, (column & 32) / 8, 15);
  }
  INLINE U low_bits(PanelBlock block, i64 first_cell, uint32_t group, i64 quad) {
    return block.cell(first_cell + group / 2 * 8 + quad) >> 4 * (group % 2) & 0x0F0F0F0Fu;
  }
};

struct Q4_K : KHeader {
  static constexpr i64 TYPE = 12, LARGEST_CODE = 15;
  int8_t pairs[SIZE / 2];

  MEMBER F load(uint64_t column) const { return values(low_bits(pairs, column), column); }
  INLINE U codes(PanelBlock block, i64 group, i64 quad) { return low_bits(block, HEADER_CELLS, group, quad); }
};
