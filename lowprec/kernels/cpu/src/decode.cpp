// Runs a decoder's layers on a few tokens in one call.
#include "byte_matmul.h"
#include "decode/attend.h"
#include "decode/experts.h"
#include "decode/recurrent.h"
#include "decode/stateless.h"

static Status run(const Machine& m, const Instruction& s) {
  switch (s.op) {
    case LOOKUP: return lookup_rows(m, s);
    case NORM: return norm(m, s);
    case PROJECT: return project(m, s);
    case MULTIPLY: return multiply(m, s);
    case ATTEND: return m.cache_type == BF16 ? attend<bf16>(m, s) : attend<fp16>(m, s);
    case CONVOLVE: return convolve(m, s);
    case DELTA_RULE: return delta_rule(m, s);
    case ROUTE: return route(m, s);
    case EXPERTS: return run_experts(m, s);
  }
  return UNKNOWN_KIND;
}

EXPORT int lowprec_panel_rows(i64* rows) {
  *rows = PANEL;
  return OK;
}

EXPORT int lowprec_run(const Instruction* program, i64 length, const char* const* tensors, float* work, i64 stride,
                       const Token* tokens, i64 count, const Memory* memories, i64 cache_type) {
  const Machine machine{tensors, work, stride, tokens, count, memories, cache_type};
  for (i64 i = 0; i < length; i++)
    if (const Status status = run(machine, program[i])) return status;
  return OK;
}

// out = x @ matrix.T + bias, for contiguous fp32 rows.
EXPORT int lowprec_project(const char* codes, const fp16* factors, i64 type, i64 rows, i64 depth, const float* x,
                           i64 tokens, const float* bias, float* out) {
  if (tokens == 0) return OK;
  const ByteProduct in_bytes{codes, factors, type, rows, depth, x, tokens, bias, out};
  if (in_bytes.applies()) return in_bytes.run();
  const Share all{0, 0, tokens};
  return PanelMatrix{codes, factors, type, rows, depth}.project({x, out, depth, &all, 1, bias, 1.0f, false, rows});
}
