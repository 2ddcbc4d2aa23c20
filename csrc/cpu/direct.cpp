// The common case: from memory through registers to memory, with nothing in between.
#include "kernels.h"
#include "memory.h"

namespace glu::cpu::GLU_ISA {
namespace {

using math::Level;

// A page: far enough to cover the latency of memory, also where the next row starts elsewhere.
constexpr int64_t kAhead = 4096;
// A thread's share of one operand, up to which all of them can stay in its L2 cache.
constexpr int64_t kNearBytes = 128 << 10;

// One row, or a piece of one. Pointers are null where the operand is absent.
struct Run {
  const char *gate, *up, *grad;
  char *out, *d_gate, *d_up;
  int64_t count;
  // All ones, or 0 for an input that is constant along the row and points at its copies.
  int64_t gate_moves, up_moves, grad_moves;
  // From the end of this row of an input to the start of the next.
  int64_t gate_gap, up_gap;
  bool far;  // the inputs come from beyond the L2 cache
  bool pairs_in, pairs_out, limited, stream;
};

template <class A, class T, bool Backward>
struct Loop {
  // As many registers side by side as the formula's live values leave room for.
  static constexpr int N = kRegisters == 32 && !Backward ? 4 : 2;
  static constexpr Precision P = sizeof(T) == 2 ? Precision::Half : Precision::Single;
  static constexpr int64_t kSize = sizeof(T);
  using Step = Stored<T, N>;
  using V = typename Step::V;

  template <class Access>
  static GLU_INLINE void step(const Run& run, const math::Constants<float>& c, int64_t at,
                              Access access) {
    Step gate, up;
    if (run.pairs_in) {
      Step::load_pairs(access, run.gate + 2 * at, gate, up);
    } else {
      gate = Step::load(access, run.gate + (at & run.gate_moves));
      up = Step::load(access, run.up + (at & run.up_moves));
    }
    math::Inputs<V> in{gate.floats(), up.floats()};
    if constexpr (Backward) {
      in.grad = Step::load(access, run.grad + (at & run.grad_moves)).floats();
    }
    const auto result = run.limited ? math::evaluate<A, P, Level::Limited>(c, in)
                                    : math::evaluate<A, P, Level::Plain>(c, in);
    if (!Backward || run.out) Step::rounded(result.out).store(access, run.out + at);
    if constexpr (Backward) {
      const Step d_gate = Step::rounded(result.d_gate), d_up = Step::rounded(result.d_up);
      if (run.pairs_out) return Step::store_pairs(access, run.d_gate + 2 * at, d_gate, d_up);
      if (run.d_gate) d_gate.store(access, run.d_gate + at);
      if (run.d_up) d_up.store(access, run.d_up + at);
    }
  }

  __attribute__((noinline)) static void partial_step(const Run& run,
                                                     const math::Constants<float>& c, int64_t at,
                                                     int64_t bytes) {
    step(run, c, at, Part{bytes});
  }

  // The formulas are too long for the processor to run far enough ahead of them by itself.
  static GLU_INLINE void prefetch(const Run& run, int64_t at, bool next_row) {
    constexpr int64_t kStride = V::size * kSize;
    const char* gate = run.gate + (run.pairs_in ? 2 * at : at) + (next_row ? run.gate_gap : 0);
    const char* up = run.pairs_in ? gate + kStride : run.up + at + (next_row ? run.up_gap : 0);
    for (int64_t line = 0; line < kStride; line += 64) {
      __builtin_prefetch(gate + line), __builtin_prefetch(up + line);
      if constexpr (Backward) __builtin_prefetch(run.grad + (at & run.grad_moves) + line);
    }
  }

  static void over(const Run& given, const math::Constants<float>& constants, int64_t head) {
    // Local copies, which no store can alias, stay in registers.
    const Run run = given;
    const math::Constants<float> c = constants;
    constexpr int64_t kStride = V::size * kSize;
    const int64_t end = run.count * kSize;
    int64_t at = head;
    if (head) partial_step(given, constants, 0, head);
    for (; at + kStride <= end; at += kStride) {
      if (run.far) prefetch(run, at + kAhead, at + kAhead >= end);
      step(run, c, at, Whole{run.stream});
    }
    if (at < end) partial_step(given, constants, at, end - at);
  }
};

// The bytes to do first so that every output is then aligned, or -1 if no number does that.
int64_t bytes_to_alignment(const Run& run, int64_t size) {
  const auto address = [](const char* p) { return reinterpret_cast<uintptr_t>(p); };
  const char* lead = run.d_gate ? run.d_gate : run.d_up ? run.d_up : run.out;
  const int64_t spread = run.pairs_out ? 2 : 1;
  const int64_t head = -address(lead) % kRegisterBytes / spread;
  const auto lands = [&](const char* p, int64_t step) {
    return !p || (address(p) + head * step) % kRegisterBytes == 0;
  };
  const bool all =
      lands(run.out, 1) && lands(run.d_gate, spread) && (run.pairs_out || lands(run.d_up, 1));
  return all && head % size == 0 && head <= run.count * size ? head : -1;
}

}  // namespace

void direct(const Problem& p, int64_t begin, int64_t end, bool stream) {
  void (*loop)(const Run&, const math::Constants<float>&, int64_t) = nullptr;
  math::Activations::with(p.gating.activation, [&](auto activation) {
    with_type(p.dtype, [&](auto type) {
      using A = decltype(activation);
      using T = decltype(type);
      if constexpr (sizeof(T) <= 4) {
        loop = p.has(kGrad) ? Loop<A, T, true>::over : Loop<A, T, false>::over;
      }
    });
  });

  const int64_t size = size_of(p.dtype);
  Run run;
  run.pairs_in = p.paired(kGate);
  run.pairs_out = p.paired(kGateGrad);
  const auto moves = [&](int role) {
    return p.has(role) && p.operand[role].stride[0] == 0 ? 0 : -1;
  };
  run.gate_moves = moves(kGate), run.up_moves = moves(kUp), run.grad_moves = moves(kGrad);
  run.limited = p.gating.level == Level::Limited;
  const auto gap = [&](int role) {
    return p.operand[role].stride[1] - p.size[0] * p.operand[role].stride[0];
  };
  run.gate_gap = gap(kGate), run.up_gap = gap(kUp);
  run.far = run.gate_moves && run.up_moves && (end - begin) * size > kNearBytes;
  Bits copies[3][4];
  const auto repeat = [&](const char*& input, Bits(&to)[4]) {
    const uint32_t word = size == 2 ? *reinterpret_cast<const uint16_t*>(input) * 0x10001u
                                    : *reinterpret_cast<const uint32_t*>(input);
    for (Bits& bits : to) bits = splat(word);
    input = reinterpret_cast<const char*>(to);
  };

  int64_t column = begin % p.size[0], row = begin / p.size[0] % p.size[1];
  int64_t plane = begin / p.size[0] / p.size[1];
  const auto locate = [&](int role) GLU_LAMBDA -> char* {
    const Operand& o = p.operand[role];
    return o.data ? p.plane_start(role, plane) + row * o.stride[1] + column * o.stride[0] : nullptr;
  };
  for (; begin < end; begin += run.count) {
    run.gate = locate(kGate);
    run.up = locate(kUp);
    run.grad = locate(kGrad);
    run.out = locate(kOut);
    run.d_gate = locate(kGateGrad);
    run.d_up = locate(kUpGrad);
    run.count = lesser(p.size[0] - column, end - begin);
    if (!run.gate_moves) repeat(run.gate, copies[0]);
    if (!run.up_moves) repeat(run.up, copies[1]);
    if (!run.grad_moves) repeat(run.grad, copies[2]);
    const int64_t head = stream ? bytes_to_alignment(run, size) : -1;
    run.stream = head >= 0;
    loop(run, p.gating.narrow, run.stream ? head : 0);
    column = 0;
    if (++row == p.size[1]) row = 0, ++plane;
  }
  if (stream) end_streaming();
}

}  // namespace glu::cpu::GLU_ISA
