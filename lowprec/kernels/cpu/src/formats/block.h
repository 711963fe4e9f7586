// What a format's header builds on. Each defines a struct with the bytes of one block, which derives from Block32 and
// overrides what differs. lowprec/formats/ describes the same bytes in Python.
//
// For training:  F load(column)  gives W values of the block, from a column that is a multiple of W.
// For decoding:  U codes(block, group, quad)  gives, in each lane, a byte for each of one row's values 4 * quad to
//                4 * quad + 3 of that group. scale(block, group) and offset(block, group) give each lane's.
#pragma once
#include "../dtypes.h"
#include "../integers.h"

constexpr i64 PANEL = 2 * W;  // the rows of a matrix that decoding keeps side by side; see kernels/panels.py

// The same block of W rows of a panel, a row in each lane.
struct PanelBlock {
  const U* cells;       // four bytes each, of all in the block but its factors
  const fp16* factors;  // the block's fp16 numbers

  U cell(i64 index) const { return cells[2 * index]; }
  F factor(i64 index) const { return load(factors + index * PANEL); }
  U factor_bits(i64 index) const { return widen(read_bytes<U16>(factors + index * PANEL)); }
};

struct Block32 {
  static constexpr i64 SIZE = 32, GROUP = 32;  // the values in a block, and those that share a scale
  static constexpr i64 FACTORS = 1, FACTORS_AT = 0;  // how many fp16 numbers a block has, and from which byte
  // If codes() gives signed levels, LARGEST_CODE is 0. Otherwise a level is its code minus ZERO.
  static constexpr i64 LARGEST_CODE = 0, ZERO = 0;
  static constexpr bool HAS_OFFSET = false;

  INLINE F scale(PanelBlock block, i64) { return block.factor(0); }
};

INLINE F splat_half(uint16_t bits) { return from_half(U16{} + bits); }

// W bytes, each shifted right by `shift` and masked.
INLINE I bit_field(const int8_t* bytes, uint64_t shift, int mask) { return (widen(read_bytes<I8>(bytes)) >> (int)shift) & mask; }

// In the usual layout of 32 codes of four bits, byte j holds codes j and j + 16.
INLINE I nibbles(const int8_t* bytes, uint64_t column) { return bit_field(bytes + column % 16, (column & 16) / 4, 15); }
INLINE U nibbles(PanelBlock block, i64 first_cell, i64 quad) {
  const U both = block.cell(first_cell + (quad & 3));
  return (quad & 4 ? both >> 4 : both) & 0x0F0F0F0Fu;
}

// Of 32 codes of five bits, four bytes hold the fifth: bit j is that of code j.
INLINE I fifth_bits(const uint8_t* bytes, uint64_t column) {
  const U bits = (read_bytes<uint32_t>(bytes) >> column) + U{};
  return (I)((bits >> (U)lane_index()) & 1u) << 4;
}
INLINE U fifth_bits(PanelBlock block, i64 quad) {
  constexpr uint32_t SPREAD = 0x02040810;  // the product moves bit i to bit 8 * i + 4
  return ((block.cell(0) >> (uint32_t)(4 * quad)) & 15u) * SPREAD & 0x10101010u;
}
