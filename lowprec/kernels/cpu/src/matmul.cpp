// out = alpha * a @ b.T + bias, summed in fp32. docs/kernels.md gives the integer method and its error.
#include "low_rank.h"
#include "matmul_pack.h"
#include "runtime.h"

namespace {

constexpr i64 SLAB_CELLS = 4 << 20;    // of a, packed once and shared by all threads
constexpr i64 CHUNK_CELLS = 48 << 10;  // of b, packed by the thread that uses it, to stay in its L2
constexpr i64 FEW_ROWS = 4;            // up to here, packing b costs more than multiplying by it

// low @ lines, which joins the totals before they are rounded. A rank of 0 is none.
struct Update {
  const float *low, *lines;
  i64 rank, low_stride, line_stride;

  void add(F* totals, i64 row, i64 rows, i64 column) const {
    constexpr i64 LINES = 2;  // held in registers together; an odd rank's last one has a line of zeros beside it
    for (i64 line = 0; line < rank; line += LINES) {
      F values[LINES][PANEL_VECTORS];
      UNROLL for (i64 j = 0; j < LINES; j++)
        UNROLL for (i64 v = 0; v < PANEL_VECTORS; v++) values[j][v] = load(lines + (line + j) * line_stride + column + v * W);
      const float* weights = low + row * low_stride + line;
      for (F* total = totals; total < totals + rows * PANEL_VECTORS; total += PANEL_VECTORS, weights += low_stride) {
        const F first = splat(weights[0]), second = splat(weights[1]);
        UNROLL for (i64 v = 0; v < PANEL_VECTORS; v++) total[v] = fmadd(second, values[1][v], fmadd(first, values[0][v], total[v]));
      }
    }
  }
};

struct Output {
  void* data;
  i64 type, columns;
  const void* bias;  // of the result's type; a stride of 0 gives every row the same one
  i64 bias_stride;
  float alpha;
  Update update = {};

  void prefetch(i64 row, i64 rows, i64 column) const {
    const i64 size = type == FP32 ? 4 : 2;
    for (i64 r = row; r < row + rows; r++) {
      for (i64 byte = 0; byte < PANEL_COLUMNS * size; byte += 64)
        __builtin_prefetch((char*)data + (r * columns + column) * size + byte, 1, 2);
      if (bias_stride) __builtin_prefetch((const char*)bias + (r * bias_stride + column) * size, 0, 2);
    }
  }

  // Writes a group's totals at (row, column), as far as the result reaches.
  void write(F* totals, i64 row, i64 rows, i64 column) const {
    update.add(totals, row, rows, column);
    with_type(type, [&](auto t) {
      for_vectors(column, lesser(columns, column + PANEL_COLUMNS), VECTOR_BODY(c, count) {
        const F *total = totals + (c - column) / W, factor = splat(alpha);
        const i64 stride = columns, step = bias_stride;
        auto* out = (decltype(t)*)data + row * stride + c;
        auto* offset = bias ? (const decltype(t)*)bias + row * step + c : nullptr;
        for (i64 r = 0; r < rows; r++)
          store(out + r * stride,
                fmadd(total[PANEL_VECTORS * r], factor, offset ? load(offset + r * step, count) : F{}), count);
      });
    });
  }
};

void multiply_group(const Packed& a, i64 group, i64 rows, const Packed& b, i64 panel, i64 columns, F* totals) {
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

// What one thread adds up to judge the integer product afterwards.
struct Tally {
  double result;     // the result's sum of squares
  Energy blocks[1];  // continues: each block of a, then each block of b
};

// Integer error follows each block's norm, and rounding's follows the result. The first outgrows the second where
// large channels of one operand meet small channels of the other, or where the products cancel.
bool accurate(const char* tallies, i64 stride, i64 threads, i64 blocks) {
  constexpr double BF16_ERROR = 1.66e-3, ALLOWED = 0.28 * BF16_ERROR;  // relative RMS
  double signal = 0, noise = 0;
  for (i64 t = 0; t < threads; t++) signal += ((const Tally*)(tallies + t * stride))->result;
  for (i64 block = 0; block < blocks; block++) {
    Energy sides[2] = {};
    for (i64 t = 0; t < threads; t++)
      for (i64 side = 0; side < 2; side++) {
        const Energy* part = ((const Tally*)(tallies + t * stride))->blocks + side * blocks + block;
        sides[side].values += part->values, sides[side].steps += part->steps;
      }
    noise += (sides[0].steps * sides[1].values + sides[1].steps * sides[0].values) / 12;
  }
  return noise <= ALLOWED * ALLOWED * signal && signal < __builtin_inf();
}

float sum_of_squares(const F* totals, i64 rows, i64 columns) {
  F sum = {};
  for (i64 c = 0; c * W < columns; c++) {
    F column = {};
    for (i64 r = 0; r < rows; r++) column += totals[r * PANEL_VECTORS + c] * totals[r * PANEL_VECTORS + c];
    sum += lane_index() < (int32_t)(columns - c * W) ? column : F{};
  }
  return sum_lanes(sum);
}

enum Outcome { DONE, NO_MEMORY, NEEDS_FLOATS };

Outcome multiply_packed(const Operand& a, const Operand& b, const Output& out, bool integer) {
  Packed left(integer, GROUP_ROWS, a.depth);
  const Packed right(integer, PANEL_COLUMNS, b.depth);
  const i64 threads = thread_count(), steps = greater<i64>(left.steps, 1), pack_rows = 2 * GROUP_ROWS;
  const i64 slabs = ceil_div(a.rows, greater(SLAB_CELLS / steps, 8 * pack_rows));
  const i64 slab = round_up(ceil_div(a.rows, slabs), GROUP_ROWS), panels = ceil_div(b.rows, PANEL_COLUMNS);
  const i64 widest = lesser<i64>(greater<i64>(CHUNK_CELLS / steps, 96), 256) / PANEL_COLUMNS;
  const i64 parts = ceil_div(2 * threads, panels);  // when b is too narrow to share out, a is divided as well
  const i64 own_cells = right.size(widest * PANEL_COLUMNS);
  const i64 tally_bytes = round_up(sizeof(Tally) + 2 * left.blocks * sizeof(Energy), 64);
  char* tallies = (char*)scratch(threads * tally_bytes + 4 * (left.size(slab) + threads * own_cells));
  if (!tallies) return NO_MEMORY;
  memset(tallies, 0, threads * tally_bytes);
  left.cells = (uint32_t*)(tallies + threads * tally_bytes);
  auto tally = [&](i64 worker) { return (Tally*)(tallies + worker * tally_bytes); };

  bool representable = true;
  auto pack = [&](const Packed& into, const Operand& m, i64 begin, i64 end, i64 first, Energy* energy) {
    if (!into.pack(m, begin, end, first, energy)) __atomic_store_n(&representable, false, __ATOMIC_RELAXED);
    return __atomic_load_n(&representable, __ATOMIC_RELAXED);
  };
  for (i64 top = 0; top < a.rows && representable; top += slab) {
    const i64 rows = lesser(slab, a.rows - top), groups = ceil_div(rows, GROUP_ROWS);
    parallel(ceil_div(rows, pack_rows), [&](i64 task, i64 worker) {
      const i64 begin = task * pack_rows, end = lesser(rows, begin + pack_rows);
      pack(left, a, top + begin, top + end, begin / GROUP_ROWS, tally(worker)->blocks);
    });
    // Chunks of b shrink towards the end, so that threads finish together even on cores of unequal speed.
    parallel_shrinking(panels * parts, parts > 1 ? 1 : widest, [&](i64 from, i64 to, i64 worker) {
      const i64 part = from % parts, first = groups * part / parts, last = groups * (part + 1) / parts;
      const i64 begin = from / parts * PANEL_COLUMNS, end = lesser(b.rows, begin + (to - from) * PANEL_COLUMNS);
      Packed mine = right;
      mine.cells = left.cells + left.size(slab) + worker * own_cells;
      Energy* energy = top == 0 && part == parts - 1 ? tally(worker)->blocks + left.blocks : nullptr;  // counted once
      if (first == last || !pack(mine, b, begin, end, 0, energy)) return;
      for (i64 group = first; group < last; group++) {
        const i64 row = top + group * GROUP_ROWS, height = lesser(GROUP_ROWS, rows - group * GROUP_ROWS);
        for (i64 column = begin; column < end; column += PANEL_COLUMNS) {
          const i64 columns = lesser(PANEL_COLUMNS, end - column);
          F totals[PANEL_VECTORS * GROUP_ROWS];
          out.prefetch(row, height, column);
          multiply_group(left, group, height, mine, (column - begin) / PANEL_COLUMNS, columns, totals);
          if (integer) tally(worker)->result += sum_of_squares(totals, height, columns);
          out.write(totals, row, height, column);
        }
      }
    });
  }
  return !integer || (representable && accurate(tallies, tally_bytes, threads, left.blocks)) ? DONE : NEEDS_FLOATS;
}

// Dot products straight from b's memory, four of its rows at a time, for decoding.
template <class T> void multiply_few(const float* a, i64 rows, const Operand& b, const Output& out) {
  const i64 padded = round_up(b.depth, W);
  parallel_ranges(b.rows, round_up(row_grain(b.depth), PANEL_COLUMNS), [&](i64 begin, i64 end) {
    for (i64 column = begin; column < end; column += PANEL_COLUMNS) {
      F totals[PANEL_VECTORS * FEW_ROWS] = {};
      for (i64 c = 0; c < lesser(PANEL_COLUMNS, end - column); c += 4) {
        const T* lines[4];
        UNROLL for (i64 j = 0; j < 4; j++) lines[j] = (const T*)(b.data + lesser(column + c + j, b.rows - 1) * b.stride);
        for (i64 r = 0; r < rows; r++) {
          F sums[4] = {};
          for_vectors(0, b.depth, VECTOR_BODY(k, count) {
            UNROLL for (i64 j = 0; j < 4; j++)
              sums[j] = fmadd(load(a + r * padded + k), load_at(lines[j], k, count), sums[j]);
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
  return with_storage(b.type, [&](auto t) { multiply_few<decltype(t)>(wide, a.rows, b, out); }) ? OK : UNKNOWN_KIND;
}

Status multiply(const Operand& a, const Operand& b, const Output& out, bool exact) {
  if (!with_storage(a.type, [](auto) {}) || !with_storage(b.type, [](auto) {})) return UNKNOWN_KIND;
  if (a.rows == 0 || b.rows == 0) return OK;
  if (a.rows <= FEW_ROWS && !a.transposed && !b.transposed) return multiply_unpacked(a, b, out);
  Outcome outcome = NEEDS_FLOATS;
  if (INTEGERS && !exact) outcome = multiply_packed(a, b, out, true);
  if (outcome == NEEDS_FLOATS) outcome = multiply_packed(a, b, out, false);
  return outcome == DONE ? OK : OUT_OF_MEMORY;
}

void write_without_product(i64 rows, const Output& out) {
  parallel_ranges(rows, GROUP_ROWS, [&](i64 begin, i64 end) {
    for (i64 column = 0; column < out.columns; column += PANEL_COLUMNS) {
      F totals[PANEL_VECTORS * GROUP_ROWS] = {};
      out.write(totals, begin, end - begin, column);
    }
  });
}

}  // namespace

EXPORT int lowprec_matmul(const char* a_data, i64 a_type, i64 a_stride, i64 a_transposed, const char* b_data,
                          i64 b_type, i64 b_stride, i64 b_transposed, i64 rows, i64 columns, i64 depth, void* result,
                          i64 result_type, const void* bias, i64 bias_stride, i64 exact, double alpha) {
  const Operand a{a_data, a_type, rows, depth, a_stride, a_transposed != 0};
  const Operand b{b_data, b_type, columns, depth, b_stride, b_transposed != 0};
  return multiply(a, b, Output{result, result_type, columns, bias, bias_stride, (float)alpha}, exact);
}

// result = a @ b.T + low @ factor + bias, for a contiguous a, and `low` as lowprec_narrow writes it. A null b gives the rest.
EXPORT int lowprec_updated_matmul(const char* a_data, i64 type, i64 rows, i64 depth, const char* b_data, i64 b_type,
                                  i64 b_stride, i64 b_transposed, i64 columns, void* result, const void* bias, i64 exact,
                                  void* factor, i64 rank, i64 line_stride, i64 stride, const float* low, i64 low_stride) {
  const i64 padded = round_up(columns, PANEL_COLUMNS);
  float* lines = (float*)scratch(4 * low_stride * padded, OUTER);
  if (!lines) return OUT_OF_MEMORY;
  Factor{factor, type, rank, columns, line_stride, stride}.widen(lines, low_stride, padded);
  const Output out{result, type, columns, bias, 0, 1.0f, Update{low, lines, rank, low_stride, padded}};
  if (!b_data) return write_without_product(rows, out), OK;
  const Operand a{a_data, type, rows, depth, depth * (type == FP32 ? 4 : 2), false};
  return multiply(a, Operand{b_data, b_type, columns, depth, b_stride, b_transposed != 0}, out, exact);
}
