// Attention in which each query sees one interval of the keys. That covers causal masks, sliding windows, padding
// and examples packed into one row, and only the visible part is computed.
//
// Examples that begin alike are a tree of tokens, in depth-first order. A key then takes the slot of its depth, so
// the slots always hold the path from the root to the current query, and the query sees an interval of the slots.
#include "activations.h"
#include "dropout.h"
#include "runtime.h"

namespace {

constexpr i64 QUERY_BLOCK = 32, PANEL = 2 * W;

template <bool Add, i64 Rows>
INLINE void product_tile(const float* a, i64 row_step, i64 depth_step, const float* b, i64 b_stride, float* c,
                         i64 c_stride, i64 depth) {
  F sums[Rows][2];
  UNROLL for (i64 r = 0; r < Rows; r++)
    UNROLL for (i64 j = 0; j < 2; j++) sums[r][j] = Add ? load(c + r * c_stride + j * W) : F{};
  for (i64 k = 0; k < depth; k++, a += depth_step, b += b_stride)
    UNROLL for (i64 r = 0; r < Rows; r++) UNROLL for (i64 j = 0; j < 2; j++)
      sums[r][j] = fmadd(splat(a[r * row_step]), load(b + j * W), sums[r][j]);
  UNROLL for (i64 r = 0; r < Rows; r++) UNROLL for (i64 j = 0; j < 2; j++) store(c + r * c_stride + j * W, sums[r][j]);
}

// c (+)= a @ b in fp32, with a[r][k] at r * row_step + k * depth_step. Rows come in fours and columns in panels.
template <bool Add>
void product(const float* a, i64 row_step, i64 depth_step, const float* b, i64 b_stride, float* c, i64 c_stride,
             i64 rows, i64 columns, i64 depth) {
  constexpr i64 TALL = W == 16 ? 8 : 6;  // as many rows as the registers hold sums for
  for (i64 column = 0; column < columns; column += PANEL)
    for (i64 row = 0; row < rows;) {
      const float* left = a + row * row_step;
      float* out = c + row * c_stride + column;
      const i64 remaining = rows - row;
      const bool is_tall = remaining >= TALL && remaining != TALL + 2;  // what it leaves is whole tiles
      if (is_tall) product_tile<Add, TALL>(left, row_step, depth_step, b + column, b_stride, out, c_stride, depth);
      else product_tile<Add, 4>(left, row_step, depth_step, b + column, b_stride, out, c_stride, depth);
      row += is_tall ? TALL : 4;
    }
}

// A score gains values[head][buckets[reach + key - query]]. Null values are no bias.
struct RelativeBias {
  const float* values;
  const int32_t* buckets;
  i64 bucket_count, reach;
  float* grad;  // as values
};

// Tensors are tokens x heads x width. A segment is {first query, end, first key, end}; no two share a key.
struct Problem {
  const void *query, *key, *value;
  const int32_t* spans;  // for each query, {first key, end}
  const i64* segments;
  const int32_t* depths;  // of each token, if the segments are trees; else null
  i64 type, segment_count, heads, key_heads, width;
  float scale, cap;
  RelativeBias bias = {};
  Dropout dropout = {};

  i64 padded_width() const { return round_up(width, PANEL); }
  // Of rows that hold a segment's keys; the extra panel keeps long rows from all mapping to one cache set.
  i64 key_stride() const {
    i64 longest = 0;
    for (i64 s = 0; s < segment_count; s++) longest = greater(longest, segments[4 * s + 3] - segments[4 * s + 2]);
    return round_up(longest, PANEL) + PANEL;
  }

  // One head's tokens [begin, end) as fp32 rows, with zeros up to `rows`.
  void read(const void* tensor, i64 all_heads, i64 head, i64 begin, i64 end, i64 rows, float* out) const {
    const i64 padded = padded_width();
    memset(out, 0, 4 * rows * padded);
    with_type(type, [&](auto t) {
      for (i64 token = begin; token < end; token++, out += padded) {
        auto* row = (const decltype(t)*)tensor + (token * all_heads + head) * width;
        for_vectors(0, width, VECTOR_BODY(i, count) {
          __builtin_prefetch(row + width + i, 0, 2);  // the next head's, as no prefetcher follows this stride
          store(out + i, load(row + i, count));
        });
      }
    });
  }
  void write(const float* rows, i64 head, i64 begin, i64 end, void* tensor) const {
    with_type(type, [&](auto t) {
      for (i64 token = begin; token < end; token++, rows += padded_width()) {
        auto* row = (decltype(t)*)tensor + (token * heads + head) * width;
        for_vectors(0, width, VECTOR_BODY(i, count) { store(row + i, load(rows + i), count); });
      }
    });
  }
};

// Queries [begin, end), and the keys that come with them, which take the slots from `slot` on.
struct Branch {
  i64 begin, end, key_begin, key_end, slot;
  i64 slots() const { return slot + key_end - key_begin; }
};

// One head of one segment, a block of queries at a time.
struct Head {
  const Problem& p;
  const i64 *segment, head, width, stride, keys;
  float* free;
  float *key, *key_columns, *value, *query, *weights, *result;
  float *value_columns = nullptr, *upstream = nullptr, *scores = nullptr, *slopes = nullptr;  // for the gradients
  i64 rows = 0, first = 0, columns = 0;  // the current block's queries, and the keys that any of them sees

  static i64 floats(const Problem& p, i64 stride) {
    return p.padded_width() * ((p.depths ? 6 : 4) * stride + 3 * QUERY_BLOCK) + (3 * QUERY_BLOCK + 1) * stride;
  }
  float* take(i64 count) { return (free += count) - count; }

  Head(const Problem& p, i64 task, i64 stride, float* memory)
      : p(p), segment(p.segments + task / p.heads * 4), head(task % p.heads), width(p.padded_width()), stride(stride),
        keys(round_up(segment[3] - segment[2], PANEL)), free(memory) {
    key = take(keys * width), value = take(keys * width), key_columns = take(width * stride);
    query = take(QUERY_BLOCK * width), result = take(QUERY_BLOCK * width), weights = take(QUERY_BLOCK * stride);
  }

  // The branch that starts at query `begin`. Outside a tree, that is the whole segment.
  Branch branch_at(i64 begin) const {
    if (!p.depths) return {begin, segment[1], segment[2], segment[3], 0};
    i64 end = begin + 1;
    while (end < segment[1] && p.depths[end] == p.depths[end - 1] + 1) end++;
    return {begin, end, begin, end, p.depths[begin]};
  }

  void read_keys(const Branch& branch) {
    const i64 key_head = head / (p.heads / p.key_heads), filled = round_up(branch.slots(), PANEL);
    const i64 count = filled - branch.slot, offset = branch.slot * width;
    p.read(p.key, p.key_heads, key_head, branch.key_begin, branch.key_end, count, key + offset);
    p.read(p.value, p.key_heads, key_head, branch.key_begin, branch.key_end, count, value + offset);
    transpose_slots(key, branch.slot, filled, key_columns);
    if (value_columns) transpose_slots(value, branch.slot, filled, value_columns);
  }
  void transpose_slots(const float* in, i64 begin, i64 end, float* out) const {
    for (i64 k = begin / W * W; k < end; k += W)
      for (i64 d = 0; d < width; d += W) {
        F square[W];
        UNROLL for (i64 i = 0; i < W; i++) square[i] = load(in + (k + i) * width + d);
        transpose(square);
        UNROLL for (i64 i = 0; i < W; i++) store(out + (d + i) * stride + k, square[i]);
      }
  }

  // Calls body(entry of `matrix`, place of its bias) for each key that queries [begin, end) see.
  template <class Body> void each_bias(float* matrix, i64 begin, i64 end, Body body) const {
    for (i64 q = begin; q < end; q++, matrix += stride)
      for (i64 k = p.spans[2 * q]; k < p.spans[2 * q + 1]; k++)
        body(matrix[k - segment[2] - first], head * p.bias.bucket_count + p.bias.buckets[p.bias.reach + k - q]);
  }

  // The random bits of a query's head and a key have the index (query * heads + head) * 2^32 + key.
  void drop(float* matrix, i64 begin, i64 end) const {
    const Dropout dropout = p.dropout;
    if (dropout.rate == 0) return;
    for (i64 q = begin; q < end; q++, matrix += stride) {
      const i64 index = ((q * p.heads + head) << 32) + segment[2] + first;
      for (i64 i = 0; i < columns; i += W) store(matrix + i, dropout(load(matrix + i), index + i));
    }
  }

  // Fills `weights` with the softmax for queries [begin, end), and any `slopes` with the cap's derivative.
  void attend(i64 begin, i64 end) {
    i64 low = keys, high = 0;
    for (const int32_t* span = p.spans + 2 * begin; span < p.spans + 2 * end; span += 2)
      if (span[0] < span[1]) low = lesser(low, span[0] - segment[2]), high = greater(high, span[1] - segment[2]);
    rows = round_up(end - begin, 4), first = lesser(low, high) / PANEL * PANEL, columns = round_up(high, PANEL) - first;
    p.read(p.query, p.heads, head, begin, end, rows, query);
    product<false>(query, width, 1, key_columns + first, stride, weights, stride, rows, columns, p.width);
    const float unscale = 1 / p.scale;
    if (p.bias.values) each_bias(weights, begin, end, [&](float& score, i64 at) { score += p.bias.values[at] * unscale; });
    for (i64 r = 0; r < rows; r++) {
      const int32_t *span = p.spans + 2 * lesser(begin + r, end - 1), origin = segment[2] + first;
      float* row = weights + r * stride;
      const float inverse =
          exponentiate(row, slopes ? slopes + r * stride : nullptr, columns, span[0] - origin, span[1] - origin, p.scale, p.cap);
      for (const float* end = row + columns; row < end; row += W) store(row, load(row) * inverse);
    }
  }

  void forward(void* out) {
    for (i64 next = segment[0]; next < segment[1];) {
      const Branch branch = branch_at(next);
      read_keys(branch);
      for (i64 begin = branch.begin; begin < branch.end; begin += QUERY_BLOCK) {
        const i64 end = lesser(branch.end, begin + QUERY_BLOCK);
        attend(begin, end);
        drop(weights, begin, end);
        product<false>(weights, stride, 1, value + first * width, width, result, width, rows, width, columns);
        p.write(result, head, begin, end, out);
      }
      next = branch.end;
    }
  }

  // key_grad and value_grad are this head's own, segment-long and zeroed.
  void backward(const void* grad, void* query_grad, float* key_grad, float* value_grad) {
    value_columns = take(width * stride), upstream = take(QUERY_BLOCK * width);
    scores = take(QUERY_BLOCK * stride), slopes = p.cap > 0 ? take(QUERY_BLOCK * stride) : nullptr;
    if (!p.depths) return add_gradients(branch_at(segment[0]), grad, query_grad, key_grad, value_grad);

    // A slot's sums are whole once another token takes the slot. They then move to the row of the token that had it.
    float *key_sums = take(keys * width), *value_sums = take(keys * width);
    int32_t* holders = (int32_t*)take(stride);
    memset(key_sums, 0, 8 * keys * width);
    i64 held = 0;
    auto release_from = [&](i64 slot) {
      for (; held > slot; held--) {
        const i64 from = (held - 1) * width, to = holders[held - 1] * width;
        memcpy(key_grad + to, key_sums + from, 4 * width), memset(key_sums + from, 0, 4 * width);
        memcpy(value_grad + to, value_sums + from, 4 * width), memset(value_sums + from, 0, 4 * width);
      }
    };
    for (i64 next = segment[0]; next < segment[1];) {
      const Branch branch = branch_at(next);
      release_from(branch.slot);
      for (; next < branch.end; next++) holders[held++] = next - segment[0];
      add_gradients(branch, grad, query_grad, key_sums, value_sums);
    }
    release_from(0);
  }

  // key_grad and value_grad have a row for each slot.
  void add_gradients(const Branch& branch, const void* grad, void* query_grad, float* key_grad, float* value_grad) {
    read_keys(branch);
    for (i64 begin = branch.begin; begin < branch.end; begin += QUERY_BLOCK) {
      const i64 end = lesser(branch.end, begin + QUERY_BLOCK);
      attend(begin, end);
      p.read(grad, p.heads, head, begin, end, rows, upstream);
      product<false>(upstream, width, 1, value_columns + first, stride, scores, stride, rows, columns, p.width);
      drop(scores, begin, end);
      for (i64 row = 0; row < rows * stride; row += stride) {
        F dot = {};
        for (i64 i = row; i < row + columns; i += W) dot = fmadd(load(weights + i), load(scores + i), dot);
        const float mean = sum_lanes(dot);
        for (i64 i = row; i < row + columns; i += W)
          store(scores + i, load(weights + i) * (load(scores + i) - mean) *
                                (slopes ? load(slopes + i) * p.scale : splat(p.scale)));
      }
      const float unscale = 1 / p.scale;
      if (p.bias.values) each_bias(scores, begin, end, [&](float& grad, i64 at) { p.bias.grad[at] += grad * unscale; });
      drop(weights, begin, end);
      product<false>(scores, stride, 1, key + first * width, width, result, width, rows, width, columns);
      p.write(result, head, begin, end, query_grad);
      product<true>(scores, 1, stride, query, width, key_grad + first * width, width, columns, width, rows);
      product<true>(weights, 1, stride, upstream, width, value_grad + first * width, width, columns, width, rows);
    }
  }
};

Status forward(const Problem& p, void* out) {
  const i64 stride = p.key_stride(), floats = Head::floats(p, stride);
  float* memory = (float*)scratch(4 * floats * thread_count());
  if (!memory) return OUT_OF_MEMORY;
  parallel(p.segment_count * p.heads, [&](i64 task, i64 worker) {
    Head(p, task, stride, memory + worker * floats).forward(out);
  });
  return OK;
}

}  // namespace

EXPORT int lowprec_attention(const void* query, const void* key, const void* value, const int32_t* spans,
                             const i64* segments, const int32_t* depths, i64 segment_count, i64 type, i64 heads,
                             i64 key_heads, i64 width, void* out, double scale, double cap) {
  const Problem p{query, key, value, spans, segments, depths, type, segment_count, heads, key_heads, width,
                  (float)scale, (float)cap};
  return forward(p, out);
}

// key_grad and value_grad start at zero, for the keys that no segment holds.
EXPORT int lowprec_attention_backward(const void* query, const void* key, const void* value, const int32_t* spans,
                                      const i64* segments, const int32_t* depths, i64 segment_count, i64 type,
                                      i64 heads, i64 key_heads, i64 width, const void* grad, void* query_grad,
                                      void* key_grad, void* value_grad, double scale, double cap) {
  const Problem p{query, key, value, spans, segments, depths, type, segment_count, heads, key_heads, width,
                  (float)scale, (float)cap};
  const i64 stride = p.key_stride(), floats = Head::floats(p, stride), group = heads / key_heads;
  const i64 threads = thread_count(), plane = stride * p.padded_width();
  float* memory = (float*)scratch(4 * (floats * threads + 2 * heads * plane));
  if (!memory) return OUT_OF_MEMORY;
  float* partial = memory + floats * threads;
  Problem grouped = p;
  grouped.heads = key_heads;
  for (i64 s = 0; s < segment_count; s++) {
    // Query heads run in parallel, each with its own sums, which are then added in a fixed order.
    const i64 begin = segments[4 * s + 2], end = segments[4 * s + 3], used = round_up(end - begin, PANEL) * p.padded_width();
    parallel(heads, [&](i64 head, i64 worker) {
      float *for_key = partial + 2 * head * used, *for_value = for_key + used;
      memset(for_key, 0, 8 * used);
      Head(p, s * heads + head, stride, memory + worker * floats).backward(grad, query_grad, for_key, for_value);
    });
    parallel(2 * key_heads, [&](i64 task, i64) {
      float* total = partial + (task / 2 * 2 * group + task % 2) * used;
      for (i64 other = 1; other < group; other++)
        for (i64 i = 0; i < used; i += W) store(total + i, load(total + i) + load(total + 2 * other * used + i));
      grouped.write(total, task / 2, begin, end, task % 2 ? value_grad : key_grad);
    });
  }
  return OK;
}

// An encoder's attention: each segment is one text, and each head has its own keys. With a null `grad`, `out` takes
// the result. Otherwise it takes the query's gradient, and bias_grad, which starts at zero, has a part for each segment.
EXPORT int lowprec_bidirectional_attention(const void* query, const void* key, const void* value, const int32_t* spans,
                                           const i64* segments, i64 segment_count, i64 type, i64 heads, i64 width,
                                           double scale, const float* bias, const int32_t* buckets, i64 bucket_count,
                                           i64 reach, double rate, i64 random_key, void* out, const void* grad,
                                           void* key_grad, void* value_grad, float* bias_grad) {
  const Problem p{query, key, value, spans, segments, nullptr, type, segment_count, heads, heads, width, (float)scale, 0,
                  {bias, buckets, bucket_count, reach, nullptr}, {rate, random_key}};
  if (!grad) return forward(p, out);
  const i64 stride = p.key_stride(), plane = stride * p.padded_width(), floats = Head::floats(p, stride) + 2 * plane;
  float* memory = (float*)scratch(4 * floats * thread_count());
  if (!memory) return OUT_OF_MEMORY;
  parallel(segment_count * heads, [&](i64 task, i64 worker) {
    Problem own = p;
    if (bias) own.bias.grad = bias_grad + task / heads * heads * bucket_count;
    float* for_key = memory + worker * floats;
    Head head(own, task, stride, for_key + 2 * plane);
    float* for_value = for_key + head.keys * head.width;
    memset(for_key, 0, 8 * head.keys * head.width);
    head.backward(grad, out, for_key, for_value);
    p.write(for_key, head.head, head.segment[2], head.segment[3], key_grad);
    p.write(for_value, head.head, head.segment[2], head.segment[3], value_grad);
  });
  return OK;
}
