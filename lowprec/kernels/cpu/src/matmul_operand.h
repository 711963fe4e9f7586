// Reads an operand of any storage type and either orientation, W rows at a time, as fp32.
#pragma once
#include "blocks.h"

constexpr i64 DEPTH_BLOCK = 192;
constexpr i64 MOST_PARTS = 3;

// `rows` vectors of `depth` elements. Lines of memory are `stride` bytes apart, and each holds one row or, when
// transposed, one depth of every row.
struct Matrix {
  const char* data;
  i64 type, rows, depth, stride;
  bool transposed;
};

// One matrix, or several that are concatenated along their rows or their depth, in multiples of 32, without a copy.
struct Operand {
  Matrix parts[MOST_PARTS];
  i64 count, rows, depth;
  bool along_depth = false;
  uint32_t* packed = nullptr;  // its int8 panels, if they were packed beforehand

  Operand(const Matrix& first) : parts{first}, count(1), rows(first.rows), depth(first.depth) {}
  void append_rows(const Matrix& more) { parts[count++] = more, rows += more.rows; }
  void append_depth(const Matrix& more) { parts[count++] = more, depth += more.depth, along_depth = true; }
  bool transposed() const { return parts[0].transposed; }

  i64 row_parts() const { return along_depth ? 1 : count; }
  i64 end_of(i64 part) const { return parts[part].rows + (part ? end_of(part - 1) : 0); }
  i64 part_of(i64 row) const {
    i64 part = 0;
    while (part + 1 < row_parts() && (row -= parts[part].rows) >= 0) part++;
    return part;
  }
};

template <class T> static void gather_as(const Matrix m, i64 row, i64 k0, i64 depth, F* __restrict strip) {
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
// multiple of `unit` with zeros. The entry point has checked the operand's type.
static i64 gather(const Operand& m, i64 row, i64 k0, i64 unit, F* strip) {
  const i64 depth = lesser(DEPTH_BLOCK, m.depth - k0), padded = round_up(depth, unit);
  i64 filled = 0;
  for (const Matrix* part = m.parts; part < m.parts + m.count && filled < depth; part++) {
    if (row < part->rows && k0 + filled < part->depth) {
      const i64 from = k0 + filled, length = lesser(depth - filled, part->depth - from);
      (void)with_storage(part->type, [&](auto t) { gather_as<decltype(t)>(*part, row, from, length, strip + filled); });
      filled += length;
    }
    if (m.along_depth) k0 -= part->depth;
    else row -= part->rows;
  }
  for (i64 k = filled; k < padded; k++) strip[k] = F{};
  return padded;
}
