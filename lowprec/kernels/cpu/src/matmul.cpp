// out = alpha * a @ b.T + bias, summed in fp32. docs/kernels.md gives the integer method and its error.
#include "matmul_pack.h"
#include "runtime.h"

namespace {

constexpr i64 SLAB_CELLS = 4 << 20;    // of a, packed once and shared by all threads
constexpr i64 CHUNK_CELLS = 48 << 10;  // of b, packed by the thread that uses it, to stay in its L2
constexpr i64 FEW_ROWS = 4;            // up to here, packing b costs more than multiplying by it

struct Output {
  void* data;
  i64 type, columns;
  const void* bias;  // of the result's type; a stride of 0 gives every row the same one
  i64 bias_stride;
  float alpha;

  // Writes a group's totals at (row, column), as far as the result reaches.
  void write(const F* totals, i64 row, i64 rows, i64 column) const {
    with_type(type, [&](auto t) {
      for_vectors(column, lesser(columns, column + PANEL_COLUMNS), VECTOR_BODY(c, count) {
        const F *total = totals + (c - column) / W, factor = splat(alpha);
        const i64 stride = columns, step = bias_stride;
        auto* out = (decltype(t)*)data + row * stride + c;
        auto* offset = bias ? (const decltype(t)*)bias + row * step + c : nullptr;
        for (i64 r = 0; r < rows; r++)
          store(out + r * stride, fmadd(total[PANEL_VECTORS * r], factor, offset ? load(offset + r * step, count) : F{}), count);
      });
    });
  }
};

void multiply_group(const Panels& a, i64 group, i64 rows, const Panels& b, i64 panel, i64 columns, F* totals) {
  for (i64 i = 0; i < PANEL_VECTORS * GROUP_ROWS; i++) totals[i] = F{};
  for (i64 block = 0, step = 0; block < a.blocks; block++, step += a.block_steps()) {
    const Piece piece{(const float*)a.panel(group) + step * GROUP_ROWS, a.scales(group, block),
                      (const F*)b.panel(panel) + step * PANEL_VECTORS, (const F*)b.scales(panel, block),
                      lesser(a.block_steps(), a.steps - step), rows, ceil_div(columns, W), totals};
#if defined(LOWPREC_AVX2) || defined(LOWPREC_AVX512)
    if (a.integer) integer_block(piece, runtime.vnni);
#endif
    if (!a.integer) float_block(piece);
  }
}

enum Outcome { DONE, NO_MEMORY, NEEDS_FLOATS };

Outcome multiply_packed(const Operand& a, const Operand& b, const Output& out, bool integer) {
  Panels left(integer, GROUP_ROWS, a.depth);
  const Panels right(integer, PANEL_COLUMNS, b.depth);
  const i64 threads = thread_count(), steps = greater<i64>(left.steps, 1), pack_rows = 4 * GROUP_ROWS;
  const i64 slabs = ceil_div(a.rows, greater(SLAB_CELLS / steps, 4 * pack_rows));
  const i64 slab = round_up(ceil_div(a.rows, slabs), GROUP_ROWS);
  // Chunks of b in a multiple of the thread count; when b is too narrow for that, a is divided as well.
  const i64 widest = lesser<i64>(greater<i64>(CHUNK_CELLS / steps, 96), 256);
  const i64 chunk = round_up(ceil_div(b.rows, round_up(ceil_div(b.rows, widest), 2 * threads)), PANEL_COLUMNS);
  const i64 chunks = ceil_div(b.rows, chunk), parts = ceil_div(2 * threads, chunks);
  left.cells = (uint32_t*)scratch(4 * (left.size(slab) + threads * right.size(chunk)));
  if (!left.cells) return NO_MEMORY;

  bool representable = true;
  auto pack = [&](const Panels& panels, const Operand& m, i64 begin, i64 end, i64 first) {
    if (!panels.pack(m, begin, end, first)) __atomic_store_n(&representable, false, __ATOMIC_RELAXED);
    return __atomic_load_n(&representable, __ATOMIC_RELAXED);
  };
  for (i64 top = 0; top < a.rows && representable; top += slab) {
    const i64 rows = lesser(slab, a.rows - top), groups = ceil_div(rows, GROUP_ROWS);
    parallel_ranges(rows, a.transposed ? pack_rows : GROUP_ROWS,
                    [&](i64 begin, i64 end) { pack(left, a, top + begin, top + end, begin / GROUP_ROWS); });
    parallel(chunks * parts, [&](i64 task, i64 worker) {
      const i64 begin = task / parts * chunk, end = lesser(b.rows, begin + chunk), part = task % parts;
      const i64 first = groups * part / parts, last = groups * (part + 1) / parts;
      Panels mine = right;
      mine.cells = left.cells + left.size(slab) + worker * right.size(chunk);
      if (first == last || !pack(mine, b, begin, end, 0)) return;
      for (i64 group = first; group < last; group++) {
        const i64 height = lesser(GROUP_ROWS, rows - group * GROUP_ROWS);
        for (i64 column = begin; column < end; column += PANEL_COLUMNS) {
          F totals[PANEL_VECTORS * GROUP_ROWS];
          multiply_group(left, group, height, mine, (column - begin) / PANEL_COLUMNS, lesser(PANEL_COLUMNS, end - column), totals);
          out.write(totals, top + group * GROUP_ROWS, height, column);
        }
      }
    });
  }
  return representable ? DONE : NEEDS_FLOATS;
}

// Over one block of a few rows from the middle of m, writes each depth's sum of squares to `energy`, and returns
// the sum of the rows' squared scales.
double sample_energy(const Operand& m, i64 k0, double* energy) {
  F strip[DEPTH_BLOCK], norm;
  const i64 depth = gather(m, m.rows / (2 * W) * W, k0, strip);
  if (!block_norms(strip, depth, norm)) return __builtin_inf();
  const float unit = greater(max_lane(norm), 1e-36f), inverse = 1 / unit;
  for (i64 k = 0; k < depth; k += W) {
    F square[W], sum = {};
    UNROLL for (i64 i = 0; i < W; i++) square[i] = k + i < depth ? strip[k + i] * inverse : F{};
    transpose(square);
    UNROLL for (const F& row : square) sum = fmadd(row, row, sum);
    UNROLL for (i64 i = 0; i < W; i++) energy[k + i] = (double)sum[i] * unit * unit;
  }
  return (double)sum_lanes((norm * inverse) * (norm * inverse)) * unit * unit;
}

// Integer error follows each block's norm, but the result follows the products. Where large channels of one
// operand meet small channels of the other, the first outgrows the second; this estimates both from a sample.
bool integers_suffice(const Operand& a, const Operand& b) {
  constexpr double BF16_ERROR = 1.66e-3, ALLOWED = 0.5 * BF16_ERROR;  // relative RMS
  double signal = 0, noise = 0;
  const i64 blocks = ceil_div(a.depth, DEPTH_BLOCK);
  for (i64 block = 0; block < blocks; block++) {
    double left[DEPTH_BLOCK] = {}, right[DEPTH_BLOCK] = {}, left_sum = 0, right_sum = 0;
    const double left_scales = sample_energy(a, block * DEPTH_BLOCK, left), right_scales = sample_energy(b, block * DEPTH_BLOCK, right);
    for (i64 k = 0; k < DEPTH_BLOCK; k++) signal += left[k] * right[k], left_sum += left[k], right_sum += right[k];
    noise += (left_scales * right_sum + right_scales * left_sum) / (12.0 * BLOCK_NORM * BLOCK_NORM);
  }
  return noise <= ALLOWED * ALLOWED * signal;
}

// Dot products straight from b's memory, four of its rows at a time, for decoding.
template <class T> void multiply_few(const float* a, i64 rows, const Operand& b, const Output& out) {
  const i64 padded = round_up(b.depth, W);
  parallel_ranges(b.rows, round_up(row_grain(b.depth), PANEL_COLUMNS), [&](i64 begin, i64 end) {
    for (i64 column = begin; column < end; column += PANEL_COLUMNS) {
      F totals[PANEL_VECTORS * FEW_ROWS];
      for (i64 c = 0; c < lesser(PANEL_COLUMNS, end - column); c += 4) {
        const T* lines[4];
        UNROLL for (i64 j = 0; j < 4; j++) lines[j] = (const T*)(b.data + lesser(column + c + j, b.rows - 1) * b.stride);
        for (i64 r = 0; r < rows; r++) {
          F sums[4] = {};
          for_vectors(0, b.depth, VECTOR_BODY(k, count) {
            UNROLL for (i64 j = 0; j < 4; j++) sums[j] = fmadd(load(a + r * padded + k), load_at(lines[j], k, count), sums[j]);
          });
          UNROLL for (i64 j = 0; j < 4; j++) totals[PANEL_VECTORS * r + c / W][c % W + j] = sum_lanes(sums[j]);
        }
      }
      out.write(totals, 0, rows, column);
    }
  });
}

Status multiply_unpacked(const Operand& a, const Operand& b, const Output& out) {
  const i64 padded = round_up(a.depth, W);
  float* wide = (float*)scratch(4 * a.rows * padded);
  if (!wide) return OUT_OF_MEMORY;
  with_type(a.type, [&](auto t) {
    for (i64 r = 0; r < a.rows; r++)
      for_vectors(0, a.depth, VECTOR_BODY(k, count) {
        store(wide + r * padded + k, load((const decltype(t)*)(a.data + r * a.stride) + k, count));
      });
  });
  with_storage(b.type, [&](auto t) { multiply_few<decltype(t)>(wide, a.rows, b, out); });
  return OK;
}

}  // namespace

EXPORT int lowprec_matmul(const char* a_data, i64 a_type, i64 a_stride, i64 a_transposed, const char* b_data,
                          i64 b_type, i64 b_stride, i64 b_transposed, i64 rows, i64 columns, i64 depth, void* result,
                          i64 result_type, const void* bias, i64 bias_stride, i64 exact, double alpha) {
  if (rows == 0 || columns == 0) return OK;
  const Operand a{a_data, a_type, rows, depth, a_stride, a_transposed != 0};
  const Operand b{b_data, b_type, columns, depth, b_stride, b_transposed != 0};
  const Output out{result, result_type, columns, bias, bias_stride, (float)alpha};
  if (rows <= FEW_ROWS && !a.transposed && !b.transposed) return multiply_unpacked(a, b, out);
  Outcome outcome = NEEDS_FLOATS;
  if (INTEGERS && !exact && integers_suffice(a, b)) outcome = multiply_packed(a, b, out, true);
  if (outcome == NEEDS_FLOATS) outcome = multiply_packed(a, b, out, false);
  return outcome == DONE ? OK : OUT_OF_MEMORY;
}
