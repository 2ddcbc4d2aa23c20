// The kernels that are compiled once per instruction set. Each does a range of work on one thread.
#pragma once

#include "../problem.h"

namespace glu::cpu {

// Elements per stage of the staged kernel: its fourteen buffers then fit in a 32 KiB L1 cache.
constexpr int64_t kTile = 512;
// Rows per partial sum: enough that the partial sums cost a few percent of the traffic.
constexpr int64_t kSumRows = 64;

// Rows of weights per step of a projection: threads then share no cache line of the result.
constexpr int64_t kPanelRows = 32;

// The staged kernel's unit of work.
GLU_INLINE Block block_for(int64_t columns) {
  return {kTile, columns * kSumRows < kTile ? kTile / columns : kSumRows};
}

// Elements [begin, end) of a direct problem. `stream` writes around the cache.
using DirectKernel = void(const Problem&, int64_t begin, int64_t end, bool stream);
// Blocks [begin, end) of any problem.
using StagedKernel = void(const Problem&, int64_t begin, int64_t end);
// Outputs [begin, end).
using ProjectKernel = void(const Projection&, int64_t begin, int64_t end);

struct Kernels {
  DirectKernel* direct;
  StagedKernel* staged;
  ProjectKernel* project;
};

#ifdef GLU_ISA
namespace GLU_ISA {
DirectKernel direct;
StagedKernel staged;
ProjectKernel project;
}  // namespace GLU_ISA
#endif

}  // namespace glu::cpu
