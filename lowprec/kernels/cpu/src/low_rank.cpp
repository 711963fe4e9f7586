// Products with one thin side. They read their wide operand as it lies, since packing it would cost more than they do.
#include "low_rank.h"

#include "runtime.h"

namespace {

// Tiles whose sums stay in registers.
constexpr i64 NARROW_ROWS = W == 16 ? 4 : 2, NARROW_LINES = 4;
constexpr i64 OUTER_LINES = W == 16 ? 8 : 4, OUTER_VECTORS = 2;
constexpr i64 OUTER_ROWS = 64;  // read together: their part of each stays in L1 for the next tile

template <class T>
void narrow_tile(const T* x, i64 rows, i64 width, const float* lines, i64 padded, float (&out)[NARROW_ROWS][NARROW_LINES]) {
  const T* from[NARROW_ROWS];  // rows past the end repeat the last one
  UNROLL for (i64 r = 0; r < NARROW_ROWS; r++) from[r] = x + lesser(r, rows - 1) * width;
  F sums[NARROW_ROWS][NARROW_LINES] = {};
  for_vectors(0, width, VECTOR_BODY(k, count) {
    UNROLL for (i64 r = 0; r < NARROW_ROWS; r++) {
      const F values = load(from[r] + k, count);
      UNROLL for (i64 j = 0; j < NARROW_LINES; j++) sums[r][j] = fmadd(values, load(lines + j * padded + k), sums[r][j]);
    }
  });
  UNROLL for (i64 r = 0; r < NARROW_ROWS; r++) UNROLL for (i64 j = 0; j < NARROW_LINES; j++) out[r][j] = sum_lanes(sums[r][j]);
}

// Adds `rows` rows' share to totals[line][vector], for OUTER_LINES lines and `columns` columns of x.
template <class T>
INLINE void outer_tile(const float* low, i64 low_stride, const T* x, i64 rows, i64 width, i64 columns, F* totals, i64 stride) {
  F sums[OUTER_LINES][OUTER_VECTORS] = {};
  for (i64 r = 0; r < rows; r++, x += width, low += low_stride)
    UNROLL for (i64 v = 0; v < OUTER_VECTORS; v++) {
      const F values = load(x + v * W, greater<i64>(0, lesser(W, columns - v * W)));
      UNROLL for (i64 j = 0; j < OUTER_LINES; j++) sums[j][v] = fmadd(splat(low[j]), values, sums[j][v]);
    }
  UNROLL for (i64 j = 0; j < OUTER_LINES; j++) UNROLL for (i64 v = 0; v < OUTER_VECTORS; v++) totals[j * stride + v] += sums[j][v];
}

}  // namespace

// low = scale * x @ factor.T, in fp32 rows `low_stride` apart: the rank, then zeros up to a multiple of eight.
EXPORT int lowprec_narrow(const void* x, i64 type, i64 rows, i64 width, void* data, i64 rank, i64 line_stride, i64 stride,
                          float* low, i64 low_stride, double scale) {
  const i64 padded = round_up(width, W), padded_rank = round_up(rank, 8);
  float* lines = (float*)scratch(4 * padded_rank * padded);
  if (!lines) return OUT_OF_MEMORY;
  Factor{data, type, rank, width, line_stride, stride}.widen(lines, padded_rank, padded);
  with_type(type, [&](auto t) {
    parallel_ranges(rows, round_up(row_grain(width), NARROW_ROWS), [&](i64 begin, i64 end) {
      for (i64 line = 0; line < padded_rank; line += NARROW_LINES)
        for (i64 row = begin; row < end; row += NARROW_ROWS) {
          float tile[NARROW_ROWS][NARROW_LINES] = {};
          if (line < rank) narrow_tile((const decltype(t)*)x + row * width, end - row, width, lines + line * padded, padded, tile);
          for (i64 r = 0; r < lesser(NARROW_ROWS, end - row); r++)
            for (i64 j = 0; j < NARROW_LINES; j++) low[(row + r) * low_stride + line + j] = (float)scale * tile[r][j];
        }
    });
  });
  return OK;
}

// factor = low.T @ x, for `low` as lowprec_narrow writes it.
EXPORT int lowprec_outer(const void* x, i64 type, i64 rows, i64 width, void* data, i64 rank, i64 line_stride, i64 stride,
                         const float* low, i64 low_stride) {
  constexpr i64 TILE = OUTER_VECTORS * W, STRIP = 96, VECTORS = STRIP / W;
  const Factor factor{data, type, rank, width, line_stride, stride};
  with_type(type, [&](auto t) {
    parallel_ranges(width, STRIP, [&](i64 begin, i64 end) {
      for (i64 line = 0; line < rank; line += OUTER_LINES) {
        F totals[OUTER_LINES * VECTORS] = {};
        for (i64 row = 0; row < rows; row += OUTER_ROWS)
          for (i64 column = begin; column < end; column += TILE) {
            const float* weights = low + row * low_stride + line;
            const auto* values = (const decltype(t)*)x + row * width + column;
            const i64 height = lesser(OUTER_ROWS, rows - row);
            F* into = totals + (column - begin) / W;
            if (column + TILE <= end) outer_tile(weights, low_stride, values, height, width, TILE, into, VECTORS);
            else outer_tile(weights, low_stride, values, height, width, end - column, into, VECTORS);
          }
        for (i64 j = 0; j < lesser(OUTER_LINES, rank - line); j++)
          for_vectors(begin, end, VECTOR_BODY(c, count) { factor.write(line + j, c, totals[j * VECTORS + (c - begin) / W], count); });
      }
    });
  });
  return OK;
}
