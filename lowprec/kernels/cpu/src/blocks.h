// GGUF's block formats, and one way to read W elements of a row from any storage type.
#pragma once
#include "dtypes.h"

constexpr i64 BLOCK = 32;
struct BlockQ8 { uint16_t scale; int8_t codes[BLOCK]; };
struct BlockQ4 { uint16_t scale; int8_t codes[BLOCK / 2]; };  // byte j holds elements j and j + 16
struct BlockIQ4 { uint16_t scale; int8_t codes[BLOCK / 2]; };

constexpr int8_t IQ4_LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

template <class Body> INLINE void with_format(i64 type, Body body) {
  if (type == Q8_0) body(BlockQ8{});
  else if (type == Q4_0) body(BlockQ4{});
  else body(BlockIQ4{});
}
template <class Body> INLINE void with_storage(i64 type, Body body) { type < Q8_0 ? with_type(type, body) : with_format(type, body); }

template <class Block> INLINE F block_scale(const Block& block) { return from_half(U16{} + block.scale); }

template <class Block> INLINE I nibbles(const Block& block, uint64_t column) {
  return (widen(read_bytes<I8>(block.codes + column % 16)) >> (int)(column & 16) / 4) & 15;
}

// Elements [column, column + count) of a row. In a block format, column is a multiple of W and count is W.
template <class T> INLINE F load_at(const T* row, uint64_t column, i64 count) { return load(row + column, count); }
INLINE F load_at(const BlockQ8* row, uint64_t column, i64) {
  const BlockQ8& block = row[column / BLOCK];
  return to_float(widen(read_bytes<I8>(block.codes + column % BLOCK))) * block_scale(block);
}
INLINE F load_at(const BlockQ4* row, uint64_t column, i64) {
  const BlockQ4& block = row[column / BLOCK];
  return to_float(nibbles(block, column) - 8) * block_scale(block);
}
INLINE F load_at(const BlockIQ4* row, uint64_t column, i64) {
  const BlockIQ4& block = row[column / BLOCK];
  I8 index = (read_bytes<I8>(block.codes + column % 16) >> (int8_t)((column & 16) / 4)) & 15;
  return to_float(widen(lookup(IQ4_LEVELS, index))) * block_scale(block);
}
