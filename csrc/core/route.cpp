#include "route.h"

#include <algorithm>

#include "../cuda/library.h"

namespace glu::core {
namespace {

bool has_gate(const Product& p) {
  return p.purpose == Purpose::Gate || p.purpose == Purpose::GateKeepInputs ||
         p.purpose == Purpose::GateGradient;
}

const char* why_few_tokens_cannot(const Product& p, const Machine& machine) {
  const bool has_epilogue = p.purpose == Purpose::Linear || p.purpose == Purpose::Gate;
  if (!has_epilogue || (p.accumulates && p.order == Order::Rows)) return "it has no such epilogue";
  if (!machine.has_few_tokens_kernel) return "the device has no kernel for this format and dtype";
  if (!p.is_dense) return "an operand's rows are empty, strided or misaligned";
  if (p.order == Order::Other || (machine.is_card && p.order != Order::Rows)) {
    return "an operand is transposed";
  }
  if (p.level == math::Level::Full) return "its epilogue lacks some option of the Gating";
  if (machine.is_card && p.m > cuda::kFewTokens) return "a card's kernel takes fewer tokens";
  return nullptr;
}

// On many tokens, a library wins where it has a matrix unit or wider registers than our kernels.
bool is_outmatched(const Machine& machine) {
  return machine.library_has_dtype && (machine.has_amx || machine.register_bytes == 16);
}

const char* why_few_tokens_loses(const Product& p, const Machine& machine) {
  // Past these counts, the lanes of the many-token kernel are full enough, or a library has earned
  // back its repacking of the weights.
  constexpr int64_t kMostWithAvx512 = 24, kMostWithAvx2 = 10, kMostBeforeLibrary = 16;
  // Under this many bytes in a row, adding up each output's lanes takes longer than filling them.
  constexpr int64_t kShallowBytes = 512, kMostIfShallow = 4;

  if (machine.is_card) return nullptr;
  if (p.m > kMostIfShallow && p.order == Order::Rows && p.k * size_of(p.dtype) < kShallowBytes) {
    return "the rows are too short";
  }
  int64_t most = machine.register_bytes == 64 ? kMostWithAvx512 : kMostWithAvx2;
  if (is_outmatched(machine)) most = kMostBeforeLibrary;
  return p.m <= most ? nullptr : "another route is faster on so many tokens";
}

const char* why_many_tokens_cannot(const Product& p, const Machine& machine) {
  if (machine.is_card) return "it runs on a CPU";
  if (p.purpose == Purpose::GateGradient) return "it has no such epilogue";
  if (!p.is_dense) return "an operand is empty, or strided in both dimensions";
  if (p.level == math::Level::Full) return "its epilogue lacks some option of the Gating";
  return nullptr;
}

// Putting tokens into the lanes and taking them out again is work for each input and each output,
// which takes enough multiplications to hide behind.
bool is_narrow(const Product& p) {
  // For N K / (N + K). A library wins by 20 to 50% at half of this.
  constexpr double kLeastWidth = 64;
  // Fewer inputs and results than this are through before a library has got going.
  constexpr double kFewValues = 1 << 15;

  if (double(p.m) * (p.n + p.k) <= kFewValues) return false;
  // A weight's gradient needs no transposing of x, and libraries are slow on it.
  const double width =
      p.order == Order::Other ? std::max(p.m, p.n) : double(p.n) * p.k / (p.n + p.k);
  return width < kLeastWidth;
}

// A weight's gradient from a few tokens takes as long as writing it, which libraries do row by row.
bool is_outer_product(const Product& p) {
  constexpr int64_t kMostTokensIn16Bits = 32, kLeastResults = 1 << 16;

  const int64_t most = size_of(p.dtype) == 2 ? kMostTokensIn16Bits : 1;
  return p.order == Order::Other && p.k <= most && p.m * p.n >= kLeastResults;
}

const char* why_many_tokens_loses(const Product& p, const Machine& machine) {
  // So few multiplications are done before a library has started.
  constexpr double kTiny = 1 << 16;

  const bool is_tiny = double(p.m) * p.n * p.k <= kTiny;
  if (is_outmatched(machine) && !is_tiny) return "the library is faster on this processor";
  if (machine.library_has_dtype && is_narrow(p)) return "the layer is too narrow";
  if (machine.library_has_dtype && is_outer_product(p)) return "the sums are too short";
  if (p.purpose == Purpose::GateKeepInputs && p.order != Order::Other &&
      !why_few_tokens_loses(p, machine)) {
    return "the few-token kernel is faster, even without the gate";
  }
  return nullptr;
}

const char* why_hopper_cannot(const Product& p, const Machine& machine) {
  if (!machine.has_hopper_gemm) return "it needs a Hopper card and a build with CUTLASS";
  if (!has_gate(p)) return "it always ends in the gate";
  if (size_of(p.dtype) != 2) return "it takes 16-bit types only";
  if (p.has_bias || p.level != math::Level::Plain) return "it takes no bias, scale or limit";
  if (!p.is_dense || p.order != Order::Rows || !p.fits_copy_engine || p.m == 0 || p.n % 8) {
    return "the copy engine can't step through the operands";
  }
  return nullptr;
}

const char* why_hopper_loses(const Product& p, const Machine& machine) {
  if (p.purpose == Purpose::GateGradient) {
    // The epilogue is heavy, so it needs a long main loop to hide behind, and many waves. Behind a
    // longer one still, cuBLAS's larger tiles gain more than the epilogue saves.
    const bool pays = p.k > 3072 && p.k <= 4096 && p.m >= 4096;
    return pays ? nullptr : "its epilogue pays only on many tokens and a depth near 4,096";
  }
  // The forward GEMM saves passes over gate and up, but its large tiles leave part of the card idle
  // in the last wave. This weighs the two, and agrees with an H100 from 64 to 32,768 tokens.
  constexpr double kSavedInputs = 400;  // the saved passes take as long as this much more depth
  const int64_t clusters = machine.multiprocessors / 2, rows = 2 * cuda::kForwardRows;
  const int64_t tiles = ceil_div(p.m, rows) * ceil_div(p.n, cuda::kForwardOutputs);
  const double padded = ceil_div(tiles, clusters) * clusters * rows * cuda::kForwardOutputs;
  const bool pays = p.m * p.n * (1 + kSavedInputs / p.k) >= padded;
  return pays ? nullptr : "its tiles would leave too much of the card idle";
}

using Rule = const char*(const Product&, const Machine&);

const char* apply(Route route, Rule* cannot, Rule* loses, const Product& p,
                  const Machine& machine) {
  if (const char* reason = cannot(p, machine)) return reason;
  if (!machine.forced) return loses(p, machine);
  return route == machine.forced ? nullptr : "another route is forced";
}

}  // namespace

const char* refusal(Route route, const Product& p, const Machine& machine) {
  switch (route) {
    case Route::FewTokens:
      return apply(route, why_few_tokens_cannot, why_few_tokens_loses, p, machine);
    case Route::ManyTokens:
      return apply(route, why_many_tokens_cannot, why_many_tokens_loses, p, machine);
    case Route::HopperGemm:
      return apply(route, why_hopper_cannot, why_hopper_loses, p, machine);
    case Route::Library:
      return has_gate(p) ? "it has no such epilogue" : nullptr;
    case Route::Unfused:
      break;
  }
  return has_gate(p) ? nullptr : "the product has no gate";
}

Route choose_route(const Product& product, const Machine& machine) {
  for (const Route route :
       {Route::FewTokens, Route::ManyTokens, Route::HopperGemm, Route::Library}) {
    if (!refusal(route, product, machine)) return route;
  }
  return Route::Unfused;
}

}  // namespace glu::core
