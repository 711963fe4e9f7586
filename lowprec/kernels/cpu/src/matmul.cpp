// out = alpha * a @ b.T + bias, summed in fp32. docs/kernels.md gives the integer methods and their errors.
#include "matmul.h"

#include "low_rank.h"

namespace {

constexpr i64 SLAB_CELLS = 4 << 20;    // of a, packed once and shared by all threads
constexpr i64 CHUNK_CELLS = 48 << 10;  // of b, packed by the thread that uses it, to stay in its L2
constexpr i64 FEW_ROWS = 4;            // up to here, packing b costs more than multiplying by it

void multiply_group(const Packed& a, i64 group, i64 rows, const Packed& b, i64 panel, i64 columns, F* totals) {
  for (i64 i = 0; i < PANEL_VECTORS * GROUP_ROWS; i++) totals[i] = F{};
  for (i64 block = 0, step = 0; block < a.blocks; block++, step += a.block_steps()) {
    const Piece piece{(const float*)a.panel(group) + step * GROUP_ROWS, a.scales(group, block),
                      (const F*)b.panel(panel) + step * PANEL_VECTORS, (const F*)b.scales(panel, block),
                      lesser(a.block_steps(), a.steps - step), rows, ceil_div(columns, W), totals};
    multiply_block(piece, a.method);
  }
}

// What one thread adds up to judge the integer product afterwards. At most one operand has several parts along its
// rows, and the result of each part is judged by itself.
struct Tally {
  double results[MOST_PARTS];  // sums of squares
  Energy blocks[1];            // continues: each block of MOST_PARTS parts of a, then those of b
};

// Integer error follows each block's norm, and rounding's follows the result. The first outgrows the second where
// large channels of one operand meet small channels of the other, or where the products cancel.
bool accurate(const char* tallies, i64 stride, i64 threads, i64 blocks, i64 left_part, i64 right_part) {
  constexpr double BF16_ERROR = 1.66e-3, ALLOWED = 0.28 * BF16_ERROR;  // relative RMS
  double signal = 0, noise = 0;
  for (i64 t = 0; t < threads; t++) signal += ((const Tally*)(tallies + t * stride))->results[left_part + right_part];
  for (i64 block = 0; block < blocks; block++) {
    Energy sides[2] = {};
    for (i64 t = 0; t < threads; t++)
      for (i64 side = 0; side < 2; side++) {
        const Energy* part = ((const Tally*)(tallies + t * stride))->blocks + (side ? MOST_PARTS + right_part : left_part) * blocks + block;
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

Outcome multiply_packed(const Operand& a, const Operand& b, const Outputs& outputs, Method method) {
  Packed left(method, true, a.depth);
  const Packed right(method, false, b.depth);
  const i64 threads = thread_count(), steps = greater<i64>(left.steps, 1), pack_rows = 2 * GROUP_ROWS;
  const i64 slabs = ceil_div(a.rows, greater(SLAB_CELLS / steps, 8 * pack_rows));
  const i64 slab = round_up(ceil_div(a.rows, slabs), GROUP_ROWS), panels = ceil_div(b.rows, PANEL_COLUMNS);
  const i64 widest = lesser<i64>(greater<i64>(CHUNK_CELLS / steps, 96), 256) / PANEL_COLUMNS;
  const i64 parts = ceil_div(2 * threads, panels);  // when b is too narrow to share out, a is divided as well
  const i64 own_cells = right.size(widest * PANEL_COLUMNS);
  const i64 tally_bytes = round_up(sizeof(Tally) + 2 * MOST_PARTS * left.blocks * sizeof(Energy), 64);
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
      // Each panel of b is counted once.
      Energy* energy = top == 0 && part == parts - 1 ? tally(worker)->blocks + MOST_PARTS * left.blocks : nullptr;
      if (first == last) return;
      if (method == INT8 && b.packed) mine.cells = b.packed + right.size(begin);
      else if (!pack(mine, b, begin, end, 0, energy)) return;
      for (i64 group = first; group < last; group++) {
        const i64 row = top + group * GROUP_ROWS, height = lesser(GROUP_ROWS, rows - group * GROUP_ROWS);
        for (i64 column = begin; column < end; column += PANEL_COLUMNS) {
          const i64 columns = lesser(PANEL_COLUMNS, end - column);
          F totals[PANEL_VECTORS * GROUP_ROWS];
          i64 own_column = column;
          const Output& out = outputs.find(own_column);
          out.prefetch(row, height, own_column);
          multiply_group(left, group, height, mine, (column - begin) / PANEL_COLUMNS, columns, totals);
          for (i64 r = 0, run; method == INT16 && r < height; r += run) {
            run = lesser(height - r, a.end_of(a.part_of(row + r)) - row - r);
            tally(worker)->results[a.part_of(row + r) + b.part_of(column)] += sum_of_squares(totals + r * PANEL_VECTORS, run, columns);
          }
          out.write(totals, row, height, own_column);
        }
      }
    });
  }
  for (i64 left_part = 0; method == INT16 && left_part < a.row_parts(); left_part++)
    for (i64 right_part = 0; right_part < b.row_parts(); right_part++)
      representable &= accurate(tallies, tally_bytes, threads, left.blocks, left_part, right_part);
  return representable ? DONE : NEEDS_FLOATS;
}

// Dot products straight from b's memory, four of its rows at a time, for decoding.
template <class T> void multiply_few(const float* a, i64 rows, const Matrix& b, const Output& out) {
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

Status multiply_unpacked(const Matrix& a, const Matrix& b, const Output& out) {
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

void write_without_product(i64 rows, const Output& out) {
  parallel_ranges(rows, GROUP_ROWS, [&](i64 begin, i64 end) {
    for (i64 column = 0; column < out.columns; column += PANEL_COLUMNS) {
      F totals[PANEL_VECTORS * GROUP_ROWS] = {};
      out.write(totals, begin, end - begin, column);
    }
  });
}

}  // namespace

Status multiply(const Operand& a, const Operand& b, const Outputs& outputs, i64 method) {
  const Operand* sides[] = {&a, &b};
  for (const Operand* side : sides)
    for (i64 i = 0; i < side->count; i++)
      if (!with_storage(side->parts[i].type, [](auto) {})) return UNKNOWN_KIND;
  if (a.rows == 0 || b.rows == 0) return OK;
  if (a.rows <= FEW_ROWS && !b.packed && a.count + b.count == 2 && !a.transposed() && !b.transposed())
    return multiply_unpacked(a.parts[0], b.parts[0], outputs.parts[0]);
  Outcome outcome = NEEDS_FLOATS;
  if (method == INT8 || (method == INT16 && INTEGERS)) outcome = multiply_packed(a, b, outputs, (Method)method);
  if (outcome == NEEDS_FLOATS) outcome = multiply_packed(a, b, outputs, EXACT);
  return outcome == DONE ? OK : OUT_OF_MEMORY;
}

EXPORT int lowprec_matmul(const char* a_data, i64 a_type, i64 a_stride, i64 a_transposed, const char* b_data,
                          i64 b_type, i64 b_stride, i64 b_transposed, i64 rows, i64 columns, i64 depth, void* result,
                          i64 result_type, const void* bias, i64 bias_stride, i64 method, uint32_t* packed,
                          double alpha) {
  const Matrix a{a_data, a_type, rows, depth, a_stride, a_transposed != 0};
  Operand b(Matrix{b_data, b_type, columns, depth, b_stride, b_transposed != 0});
  b.packed = packed;
  return multiply(a, b, {Output{result, result_type, columns, bias, bias_stride, (float)alpha}}, method);
}

// result = a @ b.T + low @ factor + bias, for a contiguous a, and `low` as lowprec_narrow writes it. A null b gives the rest.
EXPORT int lowprec_updated_matmul(const char* a_data, i64 type, i64 rows, i64 depth, const char* b_data, i64 b_type,
                                  i64 b_stride, i64 b_transposed, i64 columns, void* result, const void* bias, i64 method,
                                  uint32_t* packed, void* factor, i64 rank, i64 line_stride, i64 stride, const float* low, i64 low_stride) {
  const i64 padded = round_up(columns, PANEL_COLUMNS);
  float* lines = (float*)scratch(4 * low_stride * padded, OUTER);
  if (!lines) return OUT_OF_MEMORY;
  Factor{factor, type, rank, columns, line_stride, stride}.widen(lines, low_stride, padded);
  const Output out{result, type, columns, bias, 0, 1.0f, Update{low, lines, rank, low_stride, padded}};
  if (!b_data) return write_without_product(rows, out), OK;
  const Matrix a{a_data, type, rows, depth, depth * (type == FP32 ? 4 : 2), false};
  Operand b(Matrix{b_data, b_type, columns, depth, b_stride, b_transposed != 0});
  b.packed = packed;
  return multiply(a, b, {out}, method);
}
