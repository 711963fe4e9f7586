// Products with a matrix that was laid out once, when it was loaded; kernels/panels.py defines the layout.
// Each lane holds one output, so nothing is summed across lanes, and a token's result does not depend on its batch.
#pragma once
#include "block_tile.h"
#include "runtime.h"

template <i64 N> struct Count {
  static constexpr i64 value = N;
};

// Calls body(first, Count<n>) over `count` items, in runs of TOKENS and then of smaller powers of two.
template <i64 N = TOKENS, class Body> INLINE void in_tiles(i64 count, Body body, i64 first = 0) {
  for (; first + N <= count; first += N) body(first, Count<N>{});
  if constexpr (N > 1) in_tiles<N / 2>(count, body, first);
}

// sums[r] = the sum over k of x[r][k] times the panel's line k.
template <i64 N, class T>
static void dense_tile(const float* x, i64 x_stride, const T* line, i64 line_stride, i64 depth, F* __restrict out) {
  F sums[N][2];
  UNROLL for (auto& sum : sums) sum[0] = sum[1] = F{};
  for (const float* end = x + depth; x < end; x++, line += line_stride) {
    __builtin_prefetch((const char*)line + AHEAD);
    const F left = load(line), right = load(line + W);
    UNROLL for (i64 r = 0; r < N; r++) {
      const F factor = splat(x[r * x_stride]);
      sums[r][0] = fmadd(factor, left, sums[r][0]), sums[r][1] = fmadd(factor, right, sums[r][1]);
    }
  }
  UNROLL for (i64 r = 0; r < N; r++) out[2 * r] = sums[r][0], out[2 * r + 1] = sums[r][1];
}

// The tokens that one matrix of a stack multiplies. `first` is a multiple of TOKENS.
struct Share {
  i64 matrix, first, tokens;
};

// A product to make: out (+)= scale * (x @ matrix.T + bias), for rows that lie `stride` floats apart.
struct Projection {
  const float* x;
  float* out;
  i64 stride;
  const Share* shares;  // in the order of their tokens
  i64 share_count;
  const float* bias;
  float scale;
  bool add;
  i64 out_stride = stride;
};

// A matrix, or a stack of equal ones that each fill whole panels.
struct PanelMatrix {
  const char* codes;
  const fp16* factors;
  i64 type, rows, depth;

  // Calls body(column, values, count) for each vector of one row. False if the type is unknown.
  template <class Body> [[nodiscard]] bool read_row(i64 row, Body body) const {
    const i64 panel = row / PANEL, lane = row % PANEL;
    return with_storage(type, [&](auto t) {
      using T = decltype(t);
      if constexpr (IS_BLOCK<T>) {
        for (i64 column = 0; column < depth; column += T::SIZE) {
          const i64 index = (panel * depth + column) / T::SIZE;
          const uint32_t* cells = (const uint32_t*)codes + index * CELLS<T> * PANEL;
          const T block = block_of_row<T>(cells, factors + index * T::FACTORS * PANEL, lane);
          for (i64 i = 0; i < T::SIZE; i += W) body(column + i, block.load(i), W);
        }
      } else {
        for_vectors(0, depth, VECTOR_BODY(column, count) {
          T values[W] = {};
          for (i64 i = 0; i < count; i++) values[i] = ((const T*)codes)[(panel * depth + column + i) * PANEL + lane];
          body(column, load(values), count);
        });
      }
    });
  }

  Status project(const Projection& job) const {
    Status status = OK;
    const bool known = with_storage(type, [&](auto t) {
      if constexpr (IS_BLOCK<decltype(t)>) status = blocked<decltype(t)>(job);
      else dense<decltype(t)>(job);
    });
    return known ? status : UNKNOWN_KIND;
  }

 private:
  // Long runs of panels, which shrink towards the end, keep each thread on one stream of memory.
  template <class Tile> void each_tile(const Projection& job, Tile tile) const {
    const i64 panels = ceil_div(rows, PANEL);
    parallel_shrinking(job.share_count * panels, 256, [&](i64 begin, i64 end, i64) {
      const Share* share = job.shares + begin / panels;
      for (i64 left = end - begin, panel = begin % panels; left; left--, panel++) {
        if (panel == panels) panel = 0, share++;
        in_tiles(share->first + share->tokens, [&](i64 first, auto n) {
          F sums[2 * TOKENS];
          tile(share->matrix * panels + panel, first, n, sums);
          for_vectors(panel * PANEL, lesser(rows, (panel + 1) * PANEL), VECTOR_BODY(c, count) {
            const F bias = job.bias ? load(job.bias + c, count) : F{};
            for (i64 r = 0; r < n.value; r++) {
              float* to = job.out + (first + r) * job.out_stride + c;
              store(to, (sums[2 * r + c / W % 2] + bias) * job.scale + (job.add ? load(to, count) : F{}), count);
            }
          });
        }, share->first);
      }
    });
  }

  template <class T> void dense(const Projection& job) const {
    each_tile(job, [&](i64 panel, i64 first, auto n, F* sums) {
      const T* lines = (const T*)codes + panel * depth * PANEL;
      dense_tile<n.value>(job.x + first * job.stride, job.stride, lines, PANEL, depth, sums);
    });
  }

  template <class Format> Status blocked(const Projection& job) const {
    const i64 blocks = depth / Format::SIZE, groups = depth / Format::GROUP;
    const Share& last = job.shares[job.share_count - 1];
    const i64 height = round_up(last.first + last.tokens, TOKENS);
    auto* inputs = (Inputs<Format>*)scratch(sizeof(Inputs<Format>) * groups * height);
    if (!inputs) return OUT_OF_MEMORY;
    auto inputs_of = [=](i64 token) { return inputs + token / TOKENS * TOKENS * groups + token % TOKENS; };
    parallel_ranges(height, TOKENS, [&](i64 begin, i64 end) {
      const Share* share = job.shares;
      while (share->first + share->tokens <= begin) share++;
      for (i64 token = begin; token < lesser(end, share->first + share->tokens); token++)
        for (i64 group = 0; group < groups; group++)
          inputs_of(token)[group * TOKENS].set(job.x + token * job.stride + group * Format::GROUP);
    });
    each_tile(job, [&](i64 panel, i64 first, auto n, F* sums) {
      const U* cells = (const U*)codes + panel * blocks * 2 * CELLS<Format>;
      const auto tile = runtime.vnni ? block_tile<n.value, HAS_DOTS, Format> : block_tile<n.value, false, Format>;
      tile(inputs_of(first), cells, factors + panel * blocks * Format::FACTORS * PANEL, blocks, sums);
    });
    return OK;
  }
};
