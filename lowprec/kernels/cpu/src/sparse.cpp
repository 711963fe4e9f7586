// Fused rowwise sparse Adagrad. kernels/sparse.py defines the update and its random bits.
#include "dtypes.h"
#include "runtime.h"

namespace {

constexpr i64 QUEUE = 16;  // lookups whose rows are on their way from memory

struct Update {
  void* weight;
  float* state;
  const void* grad;
  i64 grad_type, width, bags;
  const i64 *indices, *lengths;  // null: bag b is row b; null: each bag has one index
  const float* scales;           // of each lookup's gradient, or null
  i64 first_row;
  uint64_t key;
  float lr, eps, grad_scale;
  const U* multipliers;
};

struct Lookup {
  i64 row, position, bag;
};

// Leaves a bag's gradient in `wide`, and returns its mean square.
float widen_gradient(const Update& u, i64 bag, F* wide) {
  F squares = {};
  with_type(u.grad_type, [&](auto t) {
    auto* grad = (const decltype(t)*)u.grad + bag * u.width;
    for_vectors(0, u.width, VECTOR_BODY(i, count) {
      const F g = wide[i / W] = load(grad + i, count) * u.grad_scale;
      squares = fmadd(g, g, squares);
    });
  });
  return sum_lanes(squares) / (float)u.width;
}

// Applies, in order, the lookups of the rows that `task` owns. No row has two owners, so the number of tasks
// changes nothing. Rows that share a cache line of state share an owner.
template <class T, Rounding R> void apply(const Update u, i64 task, i64 tasks, F* wide) {
  Lookup queue[QUEUE];
  i64 queued = 0, done = 0, widened = -1, bag = -1, bag_end = 0, position = 0;
  float mean_square = 0;
  const i64 row_bytes = u.width * sizeof(T);
  for (;;) {
    while (queued - done < QUEUE && bag < u.bags) {
      if (position == bag_end) {
        if (++bag < u.bags) bag_end += u.lengths ? u.lengths[bag] : 1;
        continue;
      }
      const i64 row = u.indices ? u.indices[position] : position;
      if ((i64)((uint32_t)(row >> 4) * 0x9E3779B9u * (uint64_t)tasks >> 32) == task) {
        const i64 start = (i64)u.weight + row * row_bytes;
        __builtin_prefetch(u.state + row, 1);
        for (i64 line = start & -64; line < start + lesser<i64>(row_bytes, 512); line += 64) __builtin_prefetch((char*)line, 1);
        queue[queued++ & (QUEUE - 1)] = {row, position, bag};
      }
      position++;
    }
    if (done == queued) return;
    const Lookup next = queue[done++ & (QUEUE - 1)];
    if (next.bag != widened) mean_square = widen_gradient(u, widened = next.bag, wide);
    const float scale = u.scales ? u.scales[next.position] : 1.0f;
    const float root = __builtin_sqrtf(u.state[next.row] += mean_square * scale * scale) + u.eps;
    const F step = splat(root == 0 ? 0.0f : -u.lr * scale / root);
    Counter counter(0);
    counter.low = U{} + (uint32_t)(u.first_row + next.row);
    counter.high = U{} + (u.lengths ? (uint32_t)next.position * Counter::HIGH_STEP : 0);
    const U random = counter.bits(u.key);
    T* row = (T*)u.weight + next.row * u.width;
    for_vectors(0, u.width, VECTOR_BODY(i, count) {
      const F x = fmadd(*(F*)((float*)wide + i), step, load(row + i, count));
      store<R>(row + i, x, count, random * *(const U*)((const uint32_t*)u.multipliers + i));
    });
  }
}

bool valid(const i64* indices, i64 count, i64 rows, const i64* lengths, i64 bags) {
  i64 total = 0, negative = 0;
  for (i64 b = 0; lengths && b < bags; total += lengths[b++])
    if (lengths[b] < 0 || lengths[b] > count - total) return false;
  for (i64 p = 0; indices && p < count; p++) negative |= indices[p] | (i64)((uint64_t)rows - 1 - indices[p]);
  return negative >= 0 && (!lengths || total == count);
}

}  // namespace

// Sets `refused`, and changes nothing else, if an index or a length is wrong: torch takes longer to check a small
// batch than this takes to apply it.
EXPORT int lowprec_rowwise_adagrad(void* weight, i64 type, i64 rows, i64 width, float* state, const void* grad,
                                   i64 grad_type, i64 bags, const i64* indices, i64 count, const i64* lengths,
                                   const float* scales, i64 stochastic, i64 key, i64 first_row, bool* refused,
                                   double lr, double eps, double grad_scale) {
  *refused = !valid(indices, count, rows, lengths, bags) || (!lengths && count != bags);
  if (*refused || count == 0 || width == 0) return OK;
  const i64 tasks = lesser(thread_count(), ceil_div(count * (width + 64), 8 * ELEMENT_GRAIN));
  const i64 vectors = round_up(width, 16) / W;
  U* multipliers = (U*)scratch((tasks + 1) * vectors * sizeof(U));
  if (!multipliers) return OUT_OF_MEMORY;
  Counter column(0);
  for (i64 i = 0; i < vectors; i++, column.advance()) multipliers[i] = column.bits(~key) | 1u;
  const Update u{weight, state,     grad,          grad_type, width,      bags,              indices,    lengths,
                 scales, first_row, (uint64_t)key, (float)lr, (float)eps, (float)grad_scale, multipliers};
  auto* kernel = type == FP32   ? apply<float, NEAREST>
                 : type == BF16 ? (stochastic ? apply<bf16, STOCHASTIC> : apply<bf16, NEAREST>)
                                : (stochastic ? apply<fp16, STOCHASTIC> : apply<fp16, NEAREST>);
  parallel(tasks, [&](i64 task, i64) { kernel(u, task, tasks, (F*)multipliers + (task + 1) * vectors); });
  return OK;
}
