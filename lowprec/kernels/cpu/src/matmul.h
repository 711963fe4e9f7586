// What the matmul writes, and how other files call it.
#pragma once
#include "matmul_pack.h"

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

// One result, or several side by side, each but the last a multiple of PANEL_COLUMNS wide.
struct Outputs {
  Output parts[MOST_PARTS] = {};

  // The part that has a column, which is then counted from that part's first.
  const Output& find(i64& column) const {
    const Output* part = parts;
    while (column >= part->columns) column -= part++->columns;
    return *part;
  }
};

// outputs = a @ b.T, by a Method or, where that would be inaccurate, exactly.
Status multiply(const Operand& a, const Operand& b, const Outputs& outputs, i64 method);
