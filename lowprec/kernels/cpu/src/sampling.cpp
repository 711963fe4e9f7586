// A token drawn from a whole vocabulary, and how much of the probability ranks above it. kernels/sampling.py defines it.
#include "dtypes.h"
#include "runtime.h"

// results: the place, its weight, and the share of the total weight that lies ahead of it.
EXPORT int lowprec_draw_token(const float* logits, i64 size, double* results, double temperature, double draw) {
  constexpr i64 RUN = 256;
  const i64 runs = ceil_div(size, RUN);
  float* weights = (float*)scratch(runs * (4 * RUN + 8));
  if (!weights) return OUT_OF_MEMORY;
  double *ends = (double*)(weights + runs * RUN), total = 0;
  auto inside = [](i64 count) LAMBDA_INLINE { return lane_index() < (int32_t)count; };
  F peak = splat(-__builtin_inff());
  for_vectors(0, size, VECTOR_BODY(i, count) { peak = inside(count) ? greater(peak, load(logits + i, count)) : peak; });
  const float top = max_lane(peak), inverse = 1 / temperature;
  for (i64 run = 0; run < runs; run++) {
    F sum = {};
    for_vectors(run * RUN, lesser(size, (run + 1) * RUN), VECTOR_BODY(i, count) {
      const F weight = inside(count) ? vexp((load(logits + i, count) - top) * inverse) : F{};
      store(weights + i, weight), sum += weight;
    });
    ends[run] = total += sum_lanes(sum);
  }
  i64 run = 0, place = 0;
  while (run + 1 < runs && ends[run] <= draw * total) run++;
  double left = draw * total - (run ? ends[run - 1] : 0);
  for (i64 i = run * RUN; i < lesser(size, (run + 1) * RUN) && left >= 0; i++)
    if (weights[i] > 0) place = i, left -= weights[i];
  const F own = splat(weights[place]);
  F ahead = {};
  for (i64 i = 0; i < size; i += W) {
    const F weight = load(weights + i);
    ahead += (lane_index() < (int32_t)(place - i) ? weight >= own : weight > own) ? weight : F{};
  }
  results[0] = place, results[1] = own[0], results[2] = sum_lanes(ahead) / total;
  return OK;
}
