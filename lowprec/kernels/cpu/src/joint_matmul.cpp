// Linear layers that share an input, such as Q, K and V, as one product. kernels/joint.py describes the arguments.
#include "low_rank.h"
#include "matmul.h"

namespace {

INLINE i64 bytes_of(i64 type) { return type == FP32 ? 4 : 2; }

// Each has a row for each of its outputs, and `depth` inputs.
struct Weights {
  const char* const* data;
  struct Layout {
    i64 type, stride, outputs;
  } const* layouts;
  i64 count, depth;

  Matrix part(i64 i) const { return {data[i], layouts[i].type, layouts[i].outputs, depth, layouts[i].stride, false}; }
  Matrix transposed(i64 i) const { return {data[i], layouts[i].type, depth, layouts[i].outputs, layouts[i].stride, true}; }

  Operand for_forward() const {
    Operand all(part(0));
    for (i64 i = 1; i < count; i++) all.append_rows(part(i));
    return all;
  }
  Operand for_backward() const {
    Operand all(transposed(0));
    for (i64 i = 1; i < count; i++) all.append_depth(transposed(i));
    return all;
  }
};

}  // namespace

// results[i] = x @ weights[i].T + biases[i], plus, with a rank, part i of `low` times ups[i].T.
EXPORT int lowprec_joint_matmul(const char* const* data, const Weights::Layout* layouts, i64 count, i64 depth,
                                uint32_t* packed, i64 method, i64 type, i64 rows, const char* x, void* const* results,
                                const void* const* biases, void* const* ups, i64 rank, const float* low) {
  Operand b = Weights{data, layouts, count, depth}.for_forward();
  b.packed = packed;
  float* lines = (float*)scratch(4 * rank * round_up(b.rows, PANEL_COLUMNS), OUTER);
  if (!lines) return OUT_OF_MEMORY;
  Outputs outputs;
  for (i64 i = 0; i < count; i++) {
    const i64 columns = layouts[i].outputs, padded = round_up(columns, PANEL_COLUMNS);
    outputs.parts[i] = {results[i], type, columns, biases[i], 0, 1.0f, Update{low + i * rank, lines, rank, count * rank, padded}};
    if (rank) Factor{ups[i], type, rank, columns, 1, rank}.widen(lines, rank, padded);
    lines += rank * padded;
  }
  return multiply(Matrix{x, type, rows, depth, depth * bytes_of(type), false}, b, outputs, method);
}

// result = the sum of grads[i] @ weights[i], plus, with a rank, low @ downs.
EXPORT int lowprec_joint_input_gradient(const char* const* data, const Weights::Layout* layouts, i64 count, i64 depth,
                                        uint32_t* packed, i64 method, i64 type, i64 rows, const char* const* grads,
                                        void* result, void* downs, i64 rank, const float* low) {
  Operand b = Weights{data, layouts, count, depth}.for_backward();
  b.packed = packed;
  auto grad = [&](i64 i) { return Matrix{grads[i], type, rows, layouts[i].outputs, layouts[i].outputs * bytes_of(type), false}; };
  Operand a(grad(0));
  for (i64 i = 1; i < count; i++) a.append_depth(grad(i));
  const i64 padded = round_up(depth, PANEL_COLUMNS);
  float* lines = (float*)scratch(4 * rank * padded, OUTER);
  if (!lines) return OUT_OF_MEMORY;
  Factor{downs, type, rank, depth, depth, 1}.widen(lines, rank, padded);
  return multiply(a, b, {Output{result, type, depth, nullptr, 0, 1.0f, Update{low, lines, rank, rank, padded}}}, method);
}

// result = grads[i].T @ x, one below another.
EXPORT int lowprec_joint_weight_gradient(const Weights::Layout* layouts, i64 count, i64 depth, i64 method, i64 type,
                                         i64 rows, const char* const* grads, const char* x, void* result) {
  auto grad = [&](i64 i) { return Matrix{grads[i], type, layouts[i].outputs, rows, layouts[i].outputs * bytes_of(type), true}; };
  Operand a(grad(0));
  for (i64 i = 1; i < count; i++) a.append_rows(grad(i));
  return multiply(a, Matrix{x, type, depth, rows, depth * bytes_of(type), true}, {Output{result, type, depth, nullptr, 0, 1.0f}}, method);
}

// Rounds frozen weights to int8 panels once, for the forward or the backward product. Sets `refused` if int8 cannot hold them.
EXPORT int lowprec_pack_int8(const char* const* data, const Weights::Layout* layouts, i64 count, i64 depth, i64 backward,
                             uint32_t* cells, bool* refused) {
  for (i64 i = 0; i < count; i++)
    if (!with_storage(layouts[i].type, [](auto) {})) return UNKNOWN_KIND;
  const Weights weights{data, layouts, count, depth};
  const Operand b = backward ? weights.for_backward() : weights.for_forward();
  Packed packed(INT8, false, b.depth);
  packed.cells = cells;
  parallel_ranges(b.rows, 4 * PANEL_COLUMNS, [&](i64 begin, i64 end) {
    if (!packed.pack(b, begin, end, begin / PANEL_COLUMNS, nullptr)) __atomic_store_n(refused, true, __ATOMIC_RELAXED);
  });
  return OK;
}
