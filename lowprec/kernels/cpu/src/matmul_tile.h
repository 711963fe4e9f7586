// The innermost loops of the matmul. Each multiplies one block of depth, of a group of rows by a panel of columns,
// in tiles whose sums stay in registers, and adds the result to totals[row][vector].
#pragma once
#include "dtypes.h"
#include "integers.h"
#include "runtime.h"

// What the operands are rounded to. kernels/matmul.py has the same numbers.
enum Method { INT16, EXACT, INT8 };

// NEON and portable code multiply int16 no faster than fp32, so they take the exact path in its place.
#if defined(LOWPREC_AVX512)
constexpr bool INTEGERS = true, PAIRED = false;
constexpr i64 TILE_ROWS = 12, GROUP_ROWS = 48, PANEL_VECTORS = 2;
#elif defined(LOWPREC_AVX2)
constexpr bool INTEGERS = true, PAIRED = true;
constexpr i64 TILE_ROWS = 6, GROUP_ROWS = 24, PANEL_VECTORS = 4;
#elif defined(LOWPREC_NEON)
constexpr bool INTEGERS = false, PAIRED = false;
constexpr i64 TILE_ROWS = 8, GROUP_ROWS = 24, PANEL_VECTORS = 2;
#else
constexpr bool INTEGERS = false, PAIRED = false;
constexpr i64 TILE_ROWS = 4, GROUP_ROWS = 24, PANEL_VECTORS = 2;
#endif
constexpr i64 PANEL_COLUMNS = PANEL_VECTORS * W;

struct Piece {
  const float *a, *a_scales;  // steps x GROUP_ROWS cells; the scales are followed by corrections
  const F *b, *b_scales;      // steps x PANEL_VECTORS; likewise
  i64 steps, rows, vectors;
  F* totals;
};

static void float_block(const Piece& block) {
  for (i64 column = 0; column < block.vectors; column += 2)
    for (i64 row = 0; row < block.rows; row += TILE_ROWS) {
      const float* a = block.a + row;
      const F* b = block.b + column;
      F sums[TILE_ROWS][2], *totals = block.totals + row * PANEL_VECTORS + column;
      UNROLL for (auto& sum : sums) sum[0] = sum[1] = F{};
      for (i64 step = block.steps; step; step--, a += GROUP_ROWS, b += PANEL_VECTORS)
        UNROLL for (i64 r = 0; r < TILE_ROWS; r++)
          UNROLL for (i64 c = 0; c < 2; c++) sums[r][c] = fmadd(splat(a[r]), b[c], sums[r][c]);
      UNROLL for (i64 r = 0; r < TILE_ROWS; r++)
        UNROLL for (i64 c = 0; c < 2; c++) totals[r * PANEL_VECTORS + c] += sums[r][c];
    }
}

// One scale at a time: their product can underflow where the result does not.
INLINE void add_scaled(const Piece& block, i64 row, i64 vector, I sum) {
  F& total = block.totals[row * PANEL_VECTORS + vector];
  total = fmadd(to_float(sum) * block.a_scales[row], block.b_scales[vector], total);
}

// The tiles of a block share the work of fetching the next one: b's in the first two thirds, then a's.
INLINE const char* fetch_ahead(const Piece& block, i64 row) {
  constexpr i64 SPLIT = GROUP_ROWS * 2 / 3;
  const i64 bytes_per_row = block.steps * PANEL_COLUMNS * 4 / SPLIT;
  const void* next = row < SPLIT ? (const void*)(block.b + block.steps * PANEL_VECTORS) : block.a + block.steps * GROUP_ROWS;
  return (const char*)next + row % SPLIT * bytes_per_row;
}

#if defined(LOWPREC_AVX2)

// Winograd's inner product: a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1, where packing has summed the last
// two terms. It trades half of the multiplications for additions, which more of a core's ports can do. The sums may
// wrap on the way, since the final one fits. Written as intrinsics, gcc reorders this and spills the sums.
template <i64 Vectors> static void paired_block(const Piece block) {
  for (i64 row = 0; row < block.rows; row += 2) {
    const float* a = block.a + row;
    const char* ahead = fetch_ahead(block, row);
    U sums[2][Vectors];
    UNROLL for (i64 r = 0; r < 2; r++) UNROLL for (i64 c = 0; c < Vectors; c++)
      sums[r][c] = broadcast(block.a_scales + GROUP_ROWS + row + r) + (U)block.b_scales[PANEL_VECTORS + c];
    const F *b = block.b, *end = b + block.steps * PANEL_VECTORS;
    do {
      __builtin_prefetch(ahead, 0, 2);
      UNROLL for (int twice = 0; twice < 2; twice++, a += 2 * GROUP_ROWS, b += 2 * PANEL_VECTORS, ahead += 32) {
        const U top0 = broadcast(a), top1 = broadcast(a + GROUP_ROWS);
        const U low0 = broadcast(a + 1), low1 = broadcast(a + GROUP_ROWS + 1);
        UNROLL for (i64 c = 0; c < Vectors; c++) {
          F w, x, y, z;
          asm volatile(
              "vmovdqa %[b0], %[w]\n\t"
              "vpaddw %[w], %[top1], %[x]\n\tvpaddw %[b1], %[top0], %[y]\n\t"
              "vpaddw %[w], %[low1], %[w]\n\tvpaddw %[b1], %[low0], %[z]\n\t"
              "vpmaddwd %[y], %[x], %[x]\n\tvpmaddwd %[z], %[w], %[w]\n\t"
              "vpaddd %[x], %[top], %[top]\n\tvpaddd %[w], %[low], %[low]"
              : [top] "+x"(sums[0][c]), [low] "+x"(sums[1][c]), [w] "=&x"(w), [x] "=&x"(x), [y] "=&x"(y), [z] "=&x"(z)
              : [top0] "x"(top0), [top1] "x"(top1), [low0] "x"(low0), [low1] "x"(low1), [b0] "m"(b[c]),
                [b1] "m"(b[PANEL_VECTORS + c]));
        }
      }
    } while (b != end);
    UNROLL for (i64 r = 0; r < 2; r++) UNROLL for (i64 c = 0; c < Vectors; c++) add_scaled(block, row + r, c, (I)sums[r][c]);
  }
}

#endif

// Adds the products of the integers in each lane to the sum. `Dots` does so with one instruction.
template <Method M, bool Dots> INLINE void add_products(U& sum, U a, U b) {
  if constexpr (M == INT8 && Dots) add_byte_dots(sum, a, b);
  else if constexpr (M == INT8) sum += plain_byte_dots(a, b);
  else if constexpr (Dots) add_pair_dots(sum, a, b);
  else sum += (U)pair_products(a, b);
  KEEP(sum);
}

template <Method M, bool Dots> static void plain_block(const Piece block) {
  for (i64 column = 0; column < block.vectors; column += 2)
    for (i64 row = 0; row < block.rows; row += TILE_ROWS) {
      const float* a = block.a + row;
      const F* b = block.b + column;
      const char* ahead = fetch_ahead(block, row);
      U sums[TILE_ROWS][2];
      UNROLL for (auto& sum : sums)
        UNROLL for (i64 c = 0; c < 2; c++) sum[c] = M == INT8 ? (U)block.b_scales[PANEL_VECTORS + column + c] : U{};
      for (const F* end = b + block.steps * PANEL_VECTORS; b != end; ahead += 96) {
        __builtin_prefetch(ahead, 0, 2), __builtin_prefetch(ahead + 48, 0, 2);
        UNROLL for (int twice = 0; twice < 2; twice++, a += GROUP_ROWS, b += PANEL_VECTORS) {
          const U left = (U)b[0], right = (U)b[1];
          __builtin_prefetch(a + 20 * GROUP_ROWS + TILE_ROWS - 1);  // a group of a outgrows L1 beside the panel of b
          UNROLL for (i64 r = 0; r < TILE_ROWS; r++) {
            const U cell = broadcast(a + r);
            add_products<M, Dots>(sums[r][0], cell, left);
            add_products<M, Dots>(sums[r][1], cell, right);
          }
        }
      }
      UNROLL for (i64 r = 0; r < TILE_ROWS; r++)
        UNROLL for (i64 c = 0; c < 2; c++) add_scaled(block, row + r, column + c, (I)sums[r][c]);
    }
}

// The integer sums are exact, so every way to them gives the same bits.
static void multiply_block(const Piece& block, Method method) {
  if (method == EXACT) return float_block(block);
  if (method == INT8) return runtime.vnni ? plain_block<INT8, true>(block) : plain_block<INT8, false>(block);
  if constexpr (INTEGERS) {
    if (runtime.vnni) return plain_block<INT16, true>(block);
#if defined(LOWPREC_AVX2)
    (block.vectors > 2 ? paired_block<4> : block.vectors > 1 ? paired_block<2> : paired_block<1>)(block);
#else
    plain_block<INT16, false>(block);
#endif
  }
}
