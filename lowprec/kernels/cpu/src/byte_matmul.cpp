// Many tokens times a quantized matrix in panels, with x86's byte products, on a CPU without VNNI. docs/kernels.md gives the method.
// As in panels.h, a token's result does not depend on its batch.
#include "byte_matmul.h"

#include "blocks.h"

namespace {

constexpr i64 SPAN = 16, QUADS = SPAN / 4;  // the inputs that share a scale
constexpr i64 TILE = W / 2;                 // tokens whose sums stay in registers
constexpr i64 TASK_TOKENS = 128;            // that share one unpacking of the weights

// One span of a panel. Its levels have 128 added, since one side of a byte product is unsigned.
struct Weights {
  U quads[QUADS][2];
  F scales[2];
};

// One span of W tokens, a token in each lane.
struct Inputs {
  U quads[QUADS];
  U correction;  // takes the weights' 128 out again
  F scale;

  // A lane's low int16 sums the products of each quad's first two inputs, and its high one the others'. The scale
  // keeps the sizes of those eight inputs within 255 together, and of each pair within 128, so neither overflows.
  void set(const float* const (&rows)[W], i64 column) {
    F x[SPAN], totals[2] = {}, sums[2] = {};
    UNROLL for (i64 i = 0; i < SPAN; i += W) {
      UNROLL for (i64 r = 0; r < W; r++) x[i + r] = load(rows[r] + column + i);
      transpose(x + i);
    }
    F largest_pair = {};
    UNROLL for (i64 i = 0; i < SPAN; i += 2) {
      const F pair = vabs(x[i]) + vabs(x[i + 1]);
      largest_pair = greater(largest_pair, pair), totals[i / 2 % 2] += pair;
    }
    // Rounding adds up to a half for each input. The last term carries a NaN into the result.
    scale = greater(largest_pair * (1 / 127.0f), greater(totals[0], totals[1]) * (1 / 251.0f)) + (totals[0] + totals[1]) * 0.0f;
    const F factor = scale > 1e-30f ? 1.0f / scale : F{};
    UNROLL for (i64 quad = 0; quad < QUADS; quad++) {
      U cell = {};
      UNROLL for (int byte = 0; byte < 4; byte++) {
        const F shifted = fmadd(x[4 * quad + byte], factor, splat(ROUNDER));
        cell |= ((U)shifted & 255u) << (8 * byte), sums[byte / 2] += shifted - ROUNDER;
      }
      quads[quad] = cell;
    }
    const U low = (U)truncate(sums[0] * -128.0f), high = (U)truncate(sums[1] * -128.0f);
    correction = (low & 0xFFFFu) | high << 16;
  }
};

template <class Format> void unpack(const ByteProduct& p, i64 panel, Weights* out) {
  constexpr i64 CELLS = (sizeof(Format) - sizeof(fp16) * Format::FACTORS) / 4;
  const i64 blocks = p.depth / Format::SIZE;
  const U* cells = (const U*)p.codes + panel * blocks * 2 * CELLS;
  const fp16* factors = p.factors + panel * blocks * Format::FACTORS * PANEL;
  for (i64 left = blocks; left; left--, cells += 2 * CELLS, factors += Format::FACTORS * PANEL)
    for (i64 group = 0; group < Format::SIZE / Format::GROUP; group++)
      UNROLL for (i64 first = 0; first < Format::GROUP / 4; first += QUADS, out++)
        UNROLL for (i64 half = 0; half < 2; half++) {
          const PanelBlock block{cells + half, factors + half * W};
          out->scales[half] = Format::scale(block, group);
          UNROLL for (i64 quad = 0; quad < QUADS; quad++) {
            const U codes = Format::codes(block, group, first + quad);
            out->quads[quad][half] = Format::LARGEST_CODE ? codes + (uint32_t)(128 - Format::ZERO) * 0x01010101u : codes ^ 0x80808080u;
          }
        }
}

// Adds a panel's products with TILE tokens, from `lane` on, to `totals`. The int16 sums may wrap on the way.
void tile(const Weights* w, const Inputs* x, i64 lane, i64 spans, F (*__restrict totals)[2]) {
  for (const Weights* end = w + spans; w != end; w++, x++) {
    U sums[TILE][2];
    UNROLL for (i64 quad = 0; quad < QUADS; quad++) {
      U weights[2] = {w->quads[quad][0], w->quads[quad][1]};
      UNROLL for (i64 r = 0; r < TILE; r++) {
        const U cell = broadcast((const uint32_t*)(x->quads + quad) + lane + r);
        if (quad == 0) sums[r][0] = sums[r][1] = broadcast((const uint32_t*)&x->correction + lane + r);
        UNROLL for (i64 half = 0; half < 2; half++) {
          U& sum = sums[r][half];
          sum = (U)((US)sum + (US)byte_products(weights[half], cell));
          KEEP(sum);
        }
      }
    }
    const F scales[2] = {w->scales[0], w->scales[1]};
    UNROLL for (i64 r = 0; r < TILE; r++) {
      const F scale = (F)broadcast((const float*)&x->scale + lane + r);
      UNROLL for (i64 half = 0; half < 2; half++) {
        const I sum = pair_products(sums[r][half], U{} + 0x10001u);
        totals[r][half] = fmadd(to_float(sum), scale * scales[half], totals[r][half]);
      }
    }
    asm volatile("" ::: "memory");  // there are no registers left for the totals
  }
}

typedef void (*Unpack)(const ByteProduct&, i64, Weights*);

Unpack unpacker(i64 type) {
  Unpack found = nullptr;
#if defined(LOWPREC_AVX2) || defined(LOWPREC_AVX512)
  (void)with_format(type, [&](auto format) {
    if constexpr (!decltype(format)::HAS_OFFSET) found = unpack<decltype(format)>;
  });
#endif
  return found;
}

}  // namespace

bool ByteProduct::applies() const { return unpacker(type) != nullptr; }

Status ByteProduct::run() const {
  const i64 threads = thread_count(), spans = depth / SPAN, panels = ceil_div(rows, PANEL);
  // The threads get equal shares of the tokens or, where there are few, of the panels.
  const i64 wanted = ceil_div(tokens, TASK_TOKENS), shares = wanted < threads ? wanted : round_up(wanted, threads);
  const i64 strips = ceil_div(tokens, W), parts = ceil_div(threads, shares);
  const i64 own_bytes = spans * (sizeof(Weights) + TASK_TOKENS / W * sizeof(Inputs));
  char* memory = (char*)scratch(own_bytes * threads);
  if (!memory) return OUT_OF_MEMORY;
  const Unpack unpack = unpacker(type);
  parallel(shares * parts, [&](i64 task, i64 worker) {
    const i64 share = task / parts, part = task % parts;
    const i64 begin = strips * share / shares * W, end = lesser(tokens, strips * (share + 1) / shares * W);
    Weights* weights = (Weights*)(memory + worker * own_bytes);
    Inputs* inputs = (Inputs*)(weights + spans);
    for (i64 first = begin; first < end; first += W) {
      const float* lines[W];  // lanes past the end repeat the last token
      for (i64 r = 0; r < W; r++) lines[r] = x + lesser(first + r, end - 1) * depth;
      for (i64 span = 0; span < spans; span++) inputs[(first - begin) / W * spans + span].set(lines, span * SPAN);
    }
    for (i64 panel = panels * part / parts; panel < panels * (part + 1) / parts; panel++) {
      unpack(*this, panel, weights);
      const i64 column = panel * PANEL, columns = lesser(PANEL, rows - column), stride = rows;
      F start[2] = {};
      if (bias) memcpy(start, bias + column, 4 * columns);
      for (i64 first = begin; first < end; first += TILE) {
        float* to = out + first * stride + column;
        F totals[TILE][2];
        UNROLL for (i64 r = 0; r < TILE; r++) {
          totals[r][0] = start[0], totals[r][1] = start[1];
          __builtin_prefetch(to + r * stride, 1);
        }
        tile(weights, inputs + (first - begin) / W * spans, first % W, spans, totals);
        for (i64 r = 0; r < lesser(TILE, end - first); r++)
          for_vectors(0, columns, VECTOR_BODY(c, count) { store(to + r * stride + c, totals[r][c / W], count); });
      }
    }
  });
  return OK;
}
