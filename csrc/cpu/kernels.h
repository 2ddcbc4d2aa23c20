// The kernels that are compiled once per instruction set. Each does a range of work on one thread.
#pragma once

#include "../core/job.h"
#include "../core/problem.h"

namespace glu::cpu {

// Elements per stage of the staged kernel: its fourteen buffers then fit in a 32 KiB L1 cache.
constexpr int64_t kTile = 512;
// Rows per partial sum: enough that the partial sums cost a few percent of the traffic.
constexpr int64_t kSumRows = 64;

// Rows of weights per step of a product: threads then share no cache line of the result.
constexpr int64_t kPanelRows = 32;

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
// Outputs [begin, end) of a job.
using JobKernel = void(const Job&, int64_t begin, int64_t end);
// Gives null where this instruction set has no kernel for such weights and inputs.
using JobKernelFinder = JobKernel*(Format, DType);

struct Kernels {
  DirectKernel* direct;
  BlockKernel* shared;
  BlockKernel* staged;
  JobKernelFinder* few_tokens;
};

#ifdef GLU_ISA
namespace GLU_ISA {
DirectKernel direct;
BlockKernel shared, staged;
JobKernelFinder few_tokens;
}  // namespace GLU_ISA
#endif

}  // namespace glu::cpu
