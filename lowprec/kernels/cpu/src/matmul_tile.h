// The innermost loops of the matmul: TILE_ROWS by TILE_COLUMNS sums held in registers over one block of depth.
#pragma once
#include "dtypes.h"

// NEON and portable code multiply int16 no faster than fp32, so they always take the exact path.
#if defined(LOWPREC_AVX512)
#define INTEGER_TILES 1
constexpr i64 TILE_ROWS = 12, GROUP_ROWS = 48;
#elif defined(LOWPREC_AVX2)
#define INTEGER_TILES 1
constexpr i64 TILE_ROWS = 6, GROUP_ROWS = 24;
#elif defined(LOWPREC_NEON)
#define INTEGER_TILES 0
constexpr i64 TILE_ROWS = 8, GROUP_ROWS = 24;
#else
#define INTEGER_TILES 0
constexpr i64 TILE_ROWS = 4, GROUP_ROWS = 24;
#endif
constexpr i64 TILE_COLUMNS = 2 * W;

// a is a tile's first row in a panel of GROUP_ROWS, and b a panel of TILE_COLUMNS.
static void float_tile(const float* a, const F* b, i64 steps, F* __restrict totals) {
  F sums[2 * TILE_ROWS];
  UNROLL for (i64 r = 0; r < TILE_ROWS; r++) sums[2 * r] = sums[2 * r + 1] = F{};
  for (; steps; steps--, a += GROUP_ROWS, b += 2) {
    UNROLL for (i64 r = 0; r < TILE_ROWS; r++) {
      sums[2 * r] = fmadd(splat(a[r]), b[0], sums[2 * r]);
      sums[2 * r + 1] = fmadd(splat(a[r]), b[1], sums[2 * r + 1]);
    }
  }
  UNROLL for (i64 r = 0; r < TILE_ROWS; r++) totals[2 * r] += sums[2 * r], totals[2 * r + 1] += sums[2 * r + 1];
}

#if INTEGER_TILES

// The float form of the instruction, which unlike the integer one needs no arithmetic port on AMD.
#if defined(LOWPREC_AVX2)
INLINE F broadcast(const float* p) { return _mm256_broadcast_ss(p); }
#else
INLINE F broadcast(const float* p) { return (F)_mm512_set1_ps(*p); }
#endif

// sum += a.low * b.low + a.high * b.high in each lane. As intrinsics, gcc reorders these and spills the sums.
template <bool Vnni> INLINE void add_pair_products(I& sum, F a, F b) {
#if defined(LOWPREC_SIMDE)
  sum += (I)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#else
  I product;
  if constexpr (Vnni) asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  else asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(product) : "v"(a), "v"(b));
#endif
}

// `ahead` is memory that a later tile needs; a line of it is prefetched at each step.
template <bool Vnni>
__attribute__((noinline)) static void integer_tile(const float* a, const F* b, i64 steps, const float* a_scales,
                                                   const F* b_scales, F* __restrict totals, const char* ahead) {
  I sums[2 * TILE_ROWS];
  UNROLL for (i64 r = 0; r < TILE_ROWS; r++) sums[2 * r] = sums[2 * r + 1] = I{};
  do {
    UNROLL for (int twice = 0; twice < 2; twice++, a += GROUP_ROWS, b += 2, ahead += 64) {
      const F left = b[0], right = b[1];
      __builtin_prefetch(ahead, 0, 2);
      UNROLL for (i64 r = 0; r < TILE_ROWS; r++) {
        const F pair = broadcast(a + r);
        add_pair_products<Vnni>(sums[2 * r], pair, left);
        add_pair_products<Vnni>(sums[2 * r + 1], pair, right);
      }
    }
  } while (steps -= 2);
  // One scale at a time: their product can underflow where the result does not.
  UNROLL for (i64 r = 0; r < TILE_ROWS; r++)
    UNROLL for (i64 c = 0; c < 2; c++)
      totals[2 * r + c] = fmadd(to_float(sums[2 * r + c]) * a_scales[r], b_scales[c], totals[2 * r + c]);
}

#endif
