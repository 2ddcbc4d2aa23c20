// The common case: from memory through registers to memory, with nothing in between.
#include "../kernels.h"
#include "../simd/memory.h"

namespace glu::cpu::GLU_ISA {
namespace {

using math::Level;

// A page: far enough to cover the latency of memory, also where the next row starts elsewhere.
constexpr int64_t kAhead = 4096;
// A thread's share of one operand, up to which all of them can stay in its L2 cache.
constexpr int64_t kNearBytes = 128 << 10;
// A batch of rows up to this wide stays in the L1 cache, with all of its operands.
constexpr int64_t kNarrowBytes = 768, kBatch = 8;

// The operands of a direct problem, and their roles.
enum Slot { Gate, Up, Grad, Out, DGate, DUp, kSlots };
constexpr int kRoleOf[kSlots] = {kGate, kUp, kGrad, kOut, kGateGrad, kUpGrad};

// Some rows of one plane, or a piece of one row.
struct Run {
  char* start[kSlots];  // null where the operand is absent
  int64_t row_stride[kSlots];
  int64_t rows, columns;
  // All ones, or 0 for an input that is constant along a row and is read from its copies.
  int64_t moves[Out];
  // From an element of an input to the one that is prefetched, which is some rows and
  // `bytes_ahead` further on. The second distance is for where that passes the end of its row.
  int64_t bytes_ahead, ahead[2][Out];
  bool far;  // the inputs come from beyond the L2 cache
  bool pairs_in, pairs_out, limited, stream;
};
using Row = char* [kSlots];

// The bytes to do first so that every output is then aligned, or -1 if no number does that.
GLU_INLINE int64_t bytes_to_alignment(const Run& run, const Row& row, int64_t size) {
  const auto address = [](const char* p) { return reinterpret_cast<uintptr_t>(p); };
  const char* lead = row[DGate] ? row[DGate] : row[DUp] ? row[DUp] : row[Out];
  const int64_t head = -address(lead) % kRegisterBytes >> run.pairs_out;
  const auto lands = [&](const char* p, bool paired) {
    return !p || (address(p) + (head << paired)) % kRegisterBytes == 0;
  };
  const bool all = lands(row[Out], false) && lands(row[DGate], run.pairs_out) &&
                   (run.pairs_out || lands(row[DUp], false));
  return all && head % size == 0 && head <= run.columns * size ? head : -1;
}

template <class A, class T, bool Backward>
struct Loop {
  static constexpr int kWhole = kSideBySide<Backward>;
  // The end of a row takes the smallest steps, since narrow rows are little else.
  static constexpr int kPart = 2;
  static constexpr int64_t kSize = sizeof(T);
  template <int N>
  static constexpr int64_t kBytes = Lanes<Wide<T>, N>::size * kSize;
  using Constants = math::Constants<Wide<T>>;

  template <int N, class Access>
  static GLU_INLINE void step(const Run& run, const Row& row, const Constants& c, int64_t at,
                              Access access) {
    using Step = Stored<T, N>;
    const auto load = [&](int slot) GLU_LAMBDA {
      return Step::load(access, row[slot] + (at & run.moves[slot]));
    };
    Step gate, up;
    if (run.pairs_in) {
      Step::load_pairs(access, row[Gate] + 2 * at, gate, up);
    } else {
      gate = load(Gate), up = load(Up);
    }
    math::Inputs<typename Step::V> in{gate.widened(), up.widened()};
    if constexpr (Backward) in.grad = load(Grad).widened();
    const auto result = run.limited ? math::evaluate<A, kPrecision<T>, Level::Limited>(c, in)
                                    : math::evaluate<A, kPrecision<T>, Level::Plain>(c, in);
    if (!Backward || row[Out]) Step::rounded(result.out).store(access, row[Out] + at);
    if constexpr (Backward) {
      const Step d_gate = Step::rounded(result.d_gate), d_up = Step::rounded(result.d_up);
      if (run.pairs_out) return Step::store_pairs(access, row[DGate] + 2 * at, d_gate, d_up);
      if (row[DGate]) d_gate.store(access, row[DGate] + at);
      if (row[DUp]) d_up.store(access, row[DUp] + at);
    }
  }

  // The formulas are too long for the processor to run far enough ahead of them by itself.
  template <int N>
  static GLU_INLINE void prefetch(const Run& run, const Row& row, int64_t at, int64_t end) {
    const bool wraps = at + run.bytes_ahead >= end;
    const auto ahead = [&](int slot) GLU_LAMBDA {
      return row[slot] + (slot == Gate ? at << run.pairs_in : at & run.moves[slot]) +
             (wraps ? run.ahead[1][slot] : run.ahead[0][slot]);
    };
    const char *gate = ahead(Gate), *up = run.pairs_in ? gate + kBytes<N> : ahead(Up);
    for (int64_t line = 0; line < kBytes<N>; line += 64) {
      __builtin_prefetch(gate + line), __builtin_prefetch(up + line);
      if constexpr (Backward) __builtin_prefetch(ahead(Grad) + line);
    }
  }

  static void over(const Run& given, const Gating& gating) {
    // Local copies, which no store can alias, stay in registers.
    const Run run = given;
    const Constants c = gating.constants<Wide<T>>();
    const int64_t end = run.columns * kSize;
    Register<Unsigned<kSize>> copies[Out][kWhole];
    // Narrow rows go in batches, so that the steps at their ends share masks and overlap in time.
    const bool narrow =
        end <= kNarrowBytes && run.moves[Gate] && run.moves[Up] && (!Backward || run.moves[Grad]);
    for (int64_t r = 0, batch; r < run.rows; r += batch) {
      batch = narrow ? lesser(kBatch, run.rows - r) : 1;
      Row top;
      unrolled<kSlots>([&](int s) GLU_LAMBDA { top[s] = run.start[s] + r * run.row_stride[s]; });
      unrolled<Backward ? Out : Grad>([&](int s) GLU_LAMBDA {
        if (run.moves[s]) return;
        for (auto& copy : copies[s]) copy = splat(*reinterpret_cast<Unsigned<kSize>*>(top[s]));
        top[s] = reinterpret_cast<char*>(copies[s]);
      });
      const auto each_row = [&](auto f) GLU_LAMBDA {
        Row row;
        unrolled<kSlots>([&](int s) GLU_LAMBDA { row[s] = top[s]; });
        for (int64_t left = batch; left; --left) {
          f(row);
          unrolled<kSlots>([&](int s) GLU_LAMBDA { row[s] += run.row_stride[s]; });
        }
      };
      const int64_t head = run.stream && !narrow ? bytes_to_alignment(run, top, kSize) : -1;
      for (int64_t at = 0; at < end;) {
        if (at >= head && at + kBytes<kWhole> <= end) {
          const int64_t stop = end - (end - at) % kBytes<kWhole>;
          each_row([&](const Row& row) GLU_LAMBDA {
            for (int64_t i = at; i < stop; i += kBytes<kWhole>) {
              if (run.far) prefetch<kWhole>(run, row, i, end);
              step<kWhole>(run, row, c, i, Whole{head >= 0});
            }
          });
          at = stop;
        } else {
          const int64_t bytes = lesser((at < head ? head : end) - at, kBytes<kPart>);
          each_row([&](const Row& row) GLU_LAMBDA {
            if (run.far) prefetch<kPart>(run, row, at, end);
            step<kPart>(run, row, c, at, Part{bytes});
          });
          at += bytes;
        }
      }
    }
  }
};

}  // namespace

void direct(const Problem& p, int64_t begin, int64_t end, bool stream) {
  void (*loop)(const Run&, const Gating&) = nullptr;
  math::Activations::with(p.gating.activation, [&](auto activation) {
    with_type(p.dtype, [&](auto type) {
      using A = decltype(activation);
      using T = decltype(type);
      loop = p.has(kGrad) ? Loop<A, T, true>::over : Loop<A, T, false>::over;
    });
  });

  Run run{};
  run.pairs_in = p.paired(kGate);
  run.pairs_out = p.paired(kGateGrad);
  for (const int slot : {Gate, Up, Grad}) {
    const bool is_constant = p.operand[kRoleOf[slot]].stride[0] == 0;
    run.moves[slot] = is_constant ? 0 : ~int64_t{0};
  }
  run.limited = p.gating.level == Level::Limited;
  run.far = run.moves[Gate] && run.moves[Up] && (end - begin) * size_of(p.dtype) > kNearBytes;
  run.stream = stream;

  const int64_t width = p.size[0], height = p.size[1];
  if (run.far) {
    const int64_t size = size_of(p.dtype), rows = kAhead / size / width,
                  columns = kAhead / size % width;
    run.bytes_ahead = columns * size;
    for (const int slot : {Gate, Up, Grad}) {
      const int64_t* stride = p.operand[kRoleOf[slot]].stride;
      run.ahead[0][slot] = rows * stride[1] + columns * stride[0];
      run.ahead[1][slot] = (rows + 1) * stride[1] + (columns - width) * stride[0];
    }
  }
  for (; begin < end; begin += run.rows * run.columns) {
    const int64_t column = begin % width, row = begin / width % height;
    const int64_t plane = begin / width / height;
    run.columns = lesser(width - column, end - begin);
    run.rows = run.columns < width ? 1 : lesser(height - row, (end - begin) / width);
    for (int slot = 0; slot < kSlots; ++slot) {
      const Operand& o = p.operand[kRoleOf[slot]];
      run.start[slot] =
          p.plane_start(kRoleOf[slot], plane) + row * o.stride[1] + column * o.stride[0];
      run.row_stride[slot] = o.stride[1];
    }
    loop(run, p.gating);
  }
  if (stream) end_streaming();
}

}  // namespace glu::cpu::GLU_ISA
