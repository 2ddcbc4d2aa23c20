// What the kernels that work in Blocks share: the walk over them, and the choice of precision.
#pragma once

#include "../kernels.h"
#include "../simd/lanes.h"

namespace glu::cpu::GLU_ISA {

// Blocks that lie side by side: some rows, from column `left` up to `right`.
struct Band {
  int64_t rows, left, right;
  char* start[kRoles];  // at column 0 of the top row; null where the operand is absent

  // Where an element of an operand lies, or the partial sum that it goes into.
  GLU_INLINE char* at(const Problem& p, int role, int64_t row, int64_t column) const {
    const Operand& o = p.operand[role];
    return start[role] + o.stride[1] * (o.sum == Sum::Rows ? 0 : row) +
           o.stride[0] * (o.sum == Sum::Columns ? column / kTile : column);
  }
};

// Calls f with the bands that make up blocks [begin, end), none more than `most` blocks wide.
template <class F>
GLU_INLINE void for_each_band(const Problem& p, int64_t begin, int64_t end, int64_t most, F&& f) {
  const Block block = block_for(p.size[0]);
  const int64_t across = ceil_div(p.size[0], block.columns), down = ceil_div(p.size[1], block.rows);
  while (begin < end) {
    const int64_t first = begin % across, count = lesser(lesser(across - first, end - begin), most);
    const int64_t index = begin / across % down, plane = begin / across / down;
    Band band{lesser(block.rows, p.size[1] - index * block.rows), first * block.columns,
              lesser(p.size[0], (first + count) * block.columns)};
    for (int role = 0; role < kRoles; ++role) {
      if (!p.has(role)) continue;
      const Operand& o = p.operand[role];
      band.start[role] = p.plane_start(role, plane) +
                         o.stride[1] * (o.sum == Sum::Rows ? index : index * block.rows);
    }
    f(band);
    begin += count;
  }
}

// The direct kernel's precision, and so its bits, unless something calls for more. A further input
// does in the backward pass, where it may have a summed gradient.
inline bool half_precision_serves(const Problem& p) {
  bool serves = p.gating.level != math::Level::Full && size_of(p.dtype) == 2;
  for (int role = kGateBias; role < kInputs; ++role) serves &= !(p.has(role) && p.has(kGrad));
  for (int role = kOut; role < kRoles; ++role) {
    serves &= !p.has(role) || size_of(p.operand[role].dtype) == 2;
  }
  return serves;
}

}  // namespace glu::cpu::GLU_ISA
