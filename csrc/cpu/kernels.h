// The kernels that are compiled once per instruction set. Each does a range of work on one thread.
#pragma once

#include "../core/job.h"
#include "../core/problem.h"

namespace glu::cpu {

// Elements per stage of the staged kernel: its fourteen buffers then fit in a 32 KiB L1 cache.
constexpr int64_t kTile = 512;
// Rows per partial sum: enough that the partial sums cost a few percent of the traffic.
constexpr int64_t kSumRows = 64;

// The unit of work of the shared and staged kernels.
GLU_INLINE Block block_for(int64_t columns) {
  return {kTile, columns * kSumRows < kTile ? kTile / columns : kSumRows};
}

// Whether the plain formula has one dtype, a gate that is the same along each row or down each
// column, and otherwise dense rows. An input may be constant along a row.
GLU_INLINE bool shares_gate(const Problem& p) {
  const Operand &gate = p.operand[kGate], &d_gate = p.operand[kGateGrad];
  const bool per_row = gate.stride[0] == 0;
  if (!per_row && (gate.stride[1] != 0 || p.size[1] == 1)) return false;
  if (gate.dtype != p.dtype) return false;
  const Sum gate_sum = per_row ? Sum::Columns : Sum::Rows;
  if (p.gating.level != math::Level::Plain || (d_gate.data && d_gate.sum != gate_sum)) return false;
  for (int role = kUp; role < kRoles; ++role) {
    const Operand& o = p.operand[role];
    if (!o.data || role == kGateGrad) continue;
    if ((role >= kGateBias && role < kInputs) || o.sum == gate_sum) return false;
    const bool dense = o.stride[0] == size_of(p.dtype) || (role < kOut && o.stride[0] == 0);
    if (o.sum == Sum::None && !(dense && o.dtype == p.dtype)) return false;
  }
  return true;
}

// Elements [begin, end) of a direct problem. `stream` writes around the cache.
using DirectKernel = void(const Problem&, int64_t begin, int64_t end, bool stream);
// Blocks [begin, end): of any problem for `staged`, and of one that shares its gate for `shared`.
using BlockKernel = void(const Problem&, int64_t begin, int64_t end);

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

// One thread's part of a job.
struct Task {
  const Job* job;
  Range outputs;
  const char* packed_x;
  char* packed_out;  // if not null, the many-token kernel writes here: the next product's packed x
  char* scratch;     // the thread's own
};

// A product is two steps, and threads share each: x is packed, and then multiplied by the weights.
struct Matmul {
  int64_t most_tokens;   // of one job
  int64_t panel_tokens;  // that are multiplied together, and so are not shared out
  int64_t output_step;   // threads divide the outputs at multiples of this
  int64_t (*packed_bytes)(int64_t tokens, int64_t inputs);
  int64_t (*scratch_bytes)(const Job&);
  // Whether a thread multiplies by the weights where they are, and makes no copy of its part.
  bool (*reads_in_place)(const Job&);
  // Packs some inputs of every token, from a multiple of kPackedInputs on.
  void (*pack)(const Job&, Range inputs, char* packed_x);
  void (*multiply)(const Task&);
};
constexpr int64_t kPackedInputs = 64;

// Gives null where this instruction set has no kernel for such weights and inputs.
using MatmulFinder = const Matmul*(Format, DType);

struct Kernels {
  int register_bytes;
  DirectKernel* direct;
  BlockKernel* shared;
  BlockKernel* staged;
  MatmulFinder* few_tokens;
  MatmulFinder* few_tokens_transposed;  // for weights with a row for each input
  MatmulFinder* many_tokens;
};

#ifdef GLU_ISA
namespace GLU_ISA {
DirectKernel direct;
BlockKernel shared, staged;
MatmulFinder few_tokens, few_tokens_transposed, many_tokens;
}  // namespace GLU_ISA
#endif

}  // namespace glu::cpu
