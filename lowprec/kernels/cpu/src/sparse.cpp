// Fused rowwise sparse Adagrad. kernels/sparse.py defines the update and its random bits.
#include "dtypes.h"
#include "runtime.h"

namespace {

constexpr i64 BATCH = 16;  // lookups of a bag whose steps and random bits are computed together
constexpr i64 ROW_AHEAD = 24, WIDE_ROW_AHEAD = 8, STATE_AHEAD = 40;  // lookups by which each is fetched before it is needed

struct Update {
  void* weight;
  float* state;
  const void* grad;
  i64 grad_type, width, bags, count;
  const i64 *indices, *lengths;  // null: bag b is row b; null: each bag has one index
  const float* scales;           // of each lookup's gradient, or null
  i64 first_row;
  uint64_t key;
  float lr, eps, grad_scale;
  const U* multipliers;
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

// The lookups that one task applies. No row has two owners, so the number of tasks changes nothing. Rows that share a
// cache line of state share an owner.
struct Share {
  const i64* indices;
  i64 task, tasks;

  i64 row_at(i64 position) const { return indices ? indices[position] : position; }

  // Calls body(row, position) for those from `position` to `end`, and leaves `position` there.
  template <class Body> LAMBDA_INLINE void advance(i64& position, i64 end, Body body) const {
    for (; position < end; position++) {
      const i64 row = row_at(position);
      if (tasks == 1 || (i64)((uint32_t)(row >> 4) * 0x9E3779B9u * (uint64_t)tasks >> 32) == task) body(row, position);
    }
  }
};

// `Vectors` is a narrow row's length, whose loops are then unrolled, or 0 for any length. `Alone` is for a single task.
template <class T, Rounding R, i64 Vectors, bool Alone> void apply_as(const Update u, Share share, F* __restrict wide) {
  const i64 width = Vectors ? Vectors * W : u.width, row_bytes = width * sizeof(T);
  // Many wide rows would not fit the queue of fetches, so only their walks start early.
  const bool is_wide = row_bytes > 128;
  const i64 row_ahead = is_wide ? WIDE_ROW_AHEAD : ROW_AHEAD;
  if (Alone) share.tasks = 1;
  // In a large table a row costs a walk of the page table. Each loop over a batch keeps such walks going.
  auto fetch_state = [&](i64 row, i64) LAMBDA_INLINE {
    __builtin_prefetch(u.state + row, 1);
    if (is_wide) __builtin_prefetch((char*)u.weight + row * row_bytes, 0, 2);
  };
  auto fetch_row = [&](i64 row, i64) LAMBDA_INLINE {
    const i64 start = (i64)u.weight + row * row_bytes;
    for (i64 line = start & -64; line < start + lesser<i64>(row_bytes, 512); line += 64) __builtin_prefetch((char*)line, 1);
  };
  auto fetch_ahead = [&](i64& fetched, i64 position, auto fetch) LAMBDA_INLINE {
    if (!Alone) share.advance(fetched, lesser(u.count, position), fetch);
    else if (position < u.count) fetch(share.row_at(position), position);
  };
  i64 positions[BATCH], states_fetched = 0, rows_fetched = 0, widened = -1;
  alignas(F) float sums[BATCH] = {}, scales[BATCH] = {}, steps[BATCH];
  alignas(U) uint32_t lows[BATCH] = {}, highs[BATCH] = {}, draws[BATCH];
  float mean_square = 0;
  share.advance(states_fetched, lesser(u.count, STATE_AHEAD), fetch_state);
  share.advance(rows_fetched, lesser(u.count, row_ahead), fetch_row);
  for (i64 bag = 0, next = 0; bag < u.bags; bag++) {
    for (const i64 bag_end = next + (u.lengths ? u.lengths[bag] : 1); next < bag_end;) {
      i64 n = 0;
      share.advance(next, lesser(bag_end, next + BATCH), [&](i64 row, i64 position) LAMBDA_INLINE {
        fetch_ahead(states_fetched, position + STATE_AHEAD, fetch_state);
        if (bag != widened) mean_square = widen_gradient(u, widened = bag, wide);
        const float scale = scales[n] = u.scales ? u.scales[position] : 1.0f;
        sums[n] = u.state[row] += mean_square * scale * scale;
        lows[n] = (uint32_t)(u.first_row + row);
        highs[n] = u.lengths ? (uint32_t)position * Counter::HIGH_STEP : 0;
        positions[n++] = position;
      });
      for (i64 j = 0; j < n; j += W) {
        const F root = vsqrt(load(sums + j)) + u.eps;
        store(steps + j, root == 0.0f ? F{} : -u.lr * load(scales + j) / root);
        Counter counter(0);
        counter.low = *(U*)(lows + j), counter.high = *(U*)(highs + j);
        *(U*)(draws + j) = counter.bits(u.key);
      }
      for (i64 j = 0; j < n; j++) {
        fetch_ahead(rows_fetched, positions[j] + row_ahead, fetch_row);
        const F step = splat(steps[j]);
        const U random = U{} + draws[j];
        T* row = (T*)u.weight + share.row_at(positions[j]) * width;
        auto update = VECTOR_BODY(i, count) {
          const F x = fmadd(*(F*)((float*)wide + i), step, load(row + i, count));
          store<R>(row + i, x, count, random * *(const U*)((const uint32_t*)u.multipliers + i));
        };
        if (Vectors) UNROLL for (i64 v = 0; v < Vectors; v++) update(v * W, W);
        else for_vectors(0, width, update);
      }
    }
  }
}

template <class T, Rounding R> void apply(const Update& u, const Share& share, F* wide) {
  if (R == STOCHASTIC && share.tasks == 1 && u.width == 32) return apply_as<T, STOCHASTIC, 32 / W, true>(u, share, wide);
  if (R == STOCHASTIC && share.tasks == 1 && u.width == 64) return apply_as<T, STOCHASTIC, 64 / W, true>(u, share, wide);
  apply_as<T, R, 0, false>(u, share, wide);
}

bool valid(const i64* indices, i64 count, i64 rows, const i64* lengths, i64 bags) {
  typedef uint64_t Wide __attribute__((vector_size(4 * W)));
  constexpr i64 LANES = W / 2;
  i64 total = 0;
  for (i64 b = 0; lengths && b < bags; total += lengths[b++])
    if (lengths[b] < 0 || lengths[b] > count - total) return false;
  Wide signs = {};  // negative for an index below 0 or past the last row
  i64 p = 0;
  auto check = [&](Wide index) LAMBDA_INLINE { signs |= index | ((uint64_t)rows - 1 - index); };
  for (; indices && p + LANES <= count; p += LANES) check(read_bytes<Wide>(indices + p));
  for (; indices && p < count; p++) check(Wide{} + (uint64_t)indices[p]);
  return !any_lane((I)(signs >> 63) != 0) && (!lengths || total == count);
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
  const Update u{weight, state, grad, grad_type, width, bags, count, indices, lengths,
                 scales, first_row, (uint64_t)key, (float)lr, (float)eps, (float)grad_scale, multipliers};
  void (*kernel)(const Update&, const Share&, F*) = apply<float, NEAREST>;
  if (type == BF16) kernel = stochastic ? apply<bf16, STOCHASTIC> : apply<bf16, NEAREST>;
  if (type == FP16) kernel = stochastic ? apply<fp16, STOCHASTIC> : apply<fp16, NEAREST>;
  parallel(tasks, [&](i64 task, i64) { kernel(u, {indices, task, tasks}, (F*)multipliers + (task + 1) * vectors); });
  return OK;
}
