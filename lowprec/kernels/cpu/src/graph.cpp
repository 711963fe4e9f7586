// The one kernel behind every graph operation and embedding lookup; kernels/graph.py says what it computes.
// The op, reducer and types are run-time values, whose branches always go the same way. Only the two loops that
// nearly all time goes to, a scaled sum and a dot product, are compiled for each type.
#include "dtypes.h"
#include "runtime.h"

EXPORT int lowprec_matmul(const char*, i64, i64, i64, const char*, i64, i64, i64, i64, i64, i64, void*, i64,
                          const void*, i64, i64, double);

namespace {

enum Op { ADD, SUB, MUL, DIV, COPY };
enum Reducer { SUM, MEAN, MAX, MIN };

constexpr i64 AHEAD = 12;  // positions between a row's prefetch and its use
constexpr i64 RUN = 256;   // a long sum is a sum of such runs, which keeps its error near a short one's

INLINE i64 size_of(i64 type) { return type == FP32 ? 4 : 2; }

INLINE F load_as(i64 type, const char* p, i64 count) {
  return type == BF16 ? load((const bf16*)p, count)
         : type == FP16 ? load((const fp16*)p, count) : load((const float*)p, count);
}
INLINE float scalar_as(i64 type, const char* p) {
  if (type == FP32) return read_bytes<float>(p);
  const uint32_t bits = read_bytes<uint16_t>(p);
  return type == BF16 ? __builtin_bit_cast(float, bits << 16) : from_half(U16{(uint16_t)bits})[0];
}

struct Rows {
  char* data;
  i64 type, row_bytes;
  const i64* index;  // null: position p is row p

  char* at(i64 p) const { return data + (index ? index[p] : p) * row_bytes; }
  __attribute__((always_inline)) void prefetch(i64 p) const {
    if (!index || index[p] == index[p - 1]) return;
    const i64 start = (i64)at(p);
    for (i64 line = start & -64; line < start + lesser<i64>(row_bytes, 512); line += 64) __builtin_prefetch((char*)line);
  }
};

struct Job {
  Rows a, b, out;
  i64 a_moves, b_moves;  // along the inner axis; if not, one value is broadcast over it
  const i64 *offsets, *starts;
  i64 segments, positions, groups, terms, inner, summed, op, reducer;
  i64* chosen;

  i64 width() const { return summed ? groups : groups * inner; }
};

// Each step adds one position's inner axis, which starts at a and b, into `total`. `rank` counts within the segment.
template <class T> struct ScaledSum {
  INLINE void step(const Job& j, const char* a, const char* b, float* total, int32_t*, int32_t) {
    const F factor = splat(j.op == COPY ? 1.0f : scalar_as(j.b.type, b));
    for_vectors(0, j.inner, VECTOR_BODY(i, count) {
      store(total + i, fmadd(load((const T*)a + i, count), factor, load(total + i)));
    });
  }
};

template <class T> struct Dot {
  INLINE void step(const Job& j, const char* a, const char* b, float* total, int32_t*, int32_t) {
    F sum = {}, other = {};  // two chains hide the addition's latency
    for_vectors(0, j.inner, VECTOR_BODY(i, count) {
      const F next = fmadd(load((const T*)a + i, count), load((const T*)b + i, count), other);
      other = sum, sum = next;
    });
    *total += sum_lanes(sum + other);
  }
};

struct General {
  INLINE void step(const Job& j, const char* a, const char* b, float* total, int32_t* best, int32_t rank) {
    F x = splat(scalar_as(j.a.type, a)), y = splat(j.op == COPY ? 0.0f : scalar_as(j.b.type, b)), sum = {};
    for_vectors(0, j.inner, VECTOR_BODY(i, count) {
      if (j.a_moves) x = load_as(j.a.type, a + i * size_of(j.a.type), count);
      if (j.b_moves) y = load_as(j.b.type, b + i * size_of(j.b.type), count);
      const F message = j.op == MUL ? x * y : j.op == ADD ? x + y : j.op == SUB ? x - y : j.op == DIV ? x / y : x;
      const I live = lane_index() < (int32_t)count;
      if (j.summed) return (void)(sum += live ? message : F{});
      const F held = load(total + i);
      if (j.reducer < MAX) return store(total + i, live ? held + message : held);
      // The first of equals stays, and so does the first NaN.
      const I beaten = ~(j.reducer == MAX ? message <= held : message >= held) & (held == held);
      const I wins = rank == 0 ? live : live & beaten, ranks = wins ? I{} + rank : read_bytes<I>(best + i);
      store(total + i, wins ? message : held);
      memcpy(best + i, &ranks, sizeof ranks);
    });
    if (j.summed) *total += sum_lanes(sum);
  }
};

void write_row(i64 type, char* out, const float* total, i64 width) {
  with_type(type, [&](auto t) {
    if (width == 1) return store((decltype(t)*)out, splat(*total), 1);
    for_vectors(0, width, VECTOR_BODY(i, count) { store((decltype(t)*)out + i, load(total + i), count); });
  });
}

// Each group's totals are padded to whole vectors, and closed up before they are written.
template <class Kernel> void walk(const Job j, i64 first, i64 last, float* total, i64 cells) {
  const i64 pitch = j.summed ? 1 : round_up(j.inner, W), used = j.groups * pitch, width = j.width();
  const i64 a_size = size_of(j.a.type), b_size = size_of(j.b.type);
  float* runs = total + cells;
  int32_t* best = (int32_t*)runs;  // only sums have runs
  for (i64 s = first; s < last; s++) {
    const i64 begin = j.offsets ? j.offsets[s] : s, length = j.offsets ? j.offsets[s + 1] - begin : 1;
    const bool long_sum = length > RUN && j.reducer < MAX;
    for (i64 i = 0; i < used; i += W) {
      store(total + i, F{});
      if (long_sum) store(runs + i, F{});
    }
    for (i64 rank = 0; rank < length; rank++) {
      const i64 p = begin + rank;
      if (p + AHEAD < j.positions) j.a.prefetch(p + AHEAD), j.b.prefetch(p + AHEAD), j.out.prefetch(p + AHEAD);
      const char *a = j.a.at(p), *b = j.b.at(p);
      const i64* start = j.starts;
      for (i64 cell = 0; cell < used; cell += pitch)
        for (i64 term = 0; term < j.terms; term++, start += 2)
          Kernel::step(j, a + start[0] * a_size, b + start[1] * b_size, total + cell, best + cell, rank);
      if (long_sum && rank % RUN == RUN - 1)
        for (i64 i = 0; i < used; i += W) store(runs + i, load(runs + i) + load(total + i)), store(total + i, F{});
    }
    for (i64 i = 0; long_sum && i < used; i += W) store(total + i, load(runs + i) + load(total + i));
    for (i64 i = 0; j.reducer == MEAN && length && i < used; i += W) store(total + i, load(total + i) / (float)length);
    for (i64 g = 0; j.chosen && g < j.groups; g++)
      for (i64 i = 0; i < j.inner; i++) j.chosen[s * width + g * j.inner + i] = length ? begin + best[g * pitch + i] : -1;
    for (i64 g = 1; used != width && g < j.groups; g++) memmove(total + g * j.inner, total + g * pitch, 4 * j.inner);
    write_row(j.out.type, j.out.at(s), total, width);
  }
}

// The first segment before which lies this much work, counting one for each segment and each position.
i64 segment_after(const Job& j, i64 work) {
  i64 low = 0, high = j.segments;
  while (low < high) {
    const i64 middle = (low + high) / 2;
    if (middle + (j.offsets ? j.offsets[middle] : middle) < work) low = middle + 1;
    else high = middle;
  }
  return low;
}

}  // namespace

EXPORT int lowprec_aggregate(char* a, i64 a_type, i64 a_width, const i64* a_index, i64 a_moves, char* b, i64 b_type,
                             i64 b_width, const i64* b_index, i64 b_moves, char* out, i64 out_type, const i64* out_index,
                             i64* chosen, const i64* offsets, i64 segments, const i64* starts, i64 groups, i64 terms,
                             i64 inner, i64 summed, i64 op, i64 reducer) {
  Job j{{a, a_type, a_width * size_of(a_type), a_index}, {b, b_type, b_width * size_of(b_type), b_index},
        {out, out_type, 0, out_index}, a_moves, b_moves, offsets, starts, segments,
        offsets ? offsets[segments] : segments, groups, terms, inner, summed, op, reducer, chosen};
  j.out.row_bytes = j.width() * size_of(out_type);
  auto* kernel = walk<General>;
  if (reducer < MAX && a_moves)
    with_type(a_type, [&](auto t) {
      if (!summed && (op == COPY || (op == MUL && !b_moves))) kernel = walk<ScaledSum<decltype(t)>>;
      if (summed && op == MUL && b_moves && a_type == b_type) kernel = walk<Dot<decltype(t)>>;
    });
  const i64 cells = round_up(summed ? groups : groups * round_up(inner, W), 32);
  float* totals = (float*)scratch(8 * cells * thread_count());
  if (!totals) return OUT_OF_MEMORY;
  // One thread takes a whole segment, so the result is the same at any thread count.
  const i64 grain = 8 * row_grain(groups * terms * inner + 32);
  parallel(ceil_div(segments + j.positions, grain), [&](i64 task, i64 worker) {
    kernel(j, segment_after(j, task * grain), segment_after(j, (task + 1) * grain), totals + 2 * cells * worker, cells);
  });
  return OK;
}

// For each segment r of rows: out[segment] = a[segment] @ b[r], where b[r] may be stored transposed, or with
// `outer`, out[r] = a[segment].T @ b[segment]. All three are 16-bit, and empty segments are left alone.
EXPORT int lowprec_segment_mm(const char* a, const char* b, char* out, i64 type, const i64* offsets, i64 segments,
                              i64 width, i64 columns, i64 b_transposed, i64 outer, i64 exact) {
  for (i64 r = 0; r < segments; r++) {
    const i64 rows = offsets[r + 1] - offsets[r], matrix = 2 * r * width * columns, line = 2 * offsets[r] * columns;
    const char* part = a + 2 * offsets[r] * width;
    if (rows == 0) continue;
    const int status =
        outer ? lowprec_matmul(part, type, 2 * width, 1, b + line, type, 2 * columns, 1, width, columns, rows,
                               out + matrix, type, nullptr, 0, exact, 1.0)
              : lowprec_matmul(part, type, 2 * width, 0, b + matrix, type, 2 * (b_transposed ? width : columns),
                               !b_transposed, rows, columns, width, out + line, type, nullptr, 0, exact, 1.0);
    if (status != OK) return status;
  }
  return OK;
}
