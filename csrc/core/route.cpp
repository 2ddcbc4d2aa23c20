#include "route.h"

#include "../cpu/kernels.h"
#include "../cuda/library.h"

namespace glu::core {
namespace {

bool has_gate(const Product& p) {
  return p.purpose == Purpose::Gate || p.purpose == Purpose::GateKeepInputs ||
         p.purpose == Purpose::GateGradient;
}

const char* why_few_tokens_cannot(const Product& p, const Machine& machine) {
  if (p.purpose != Purpose::Linear && p.purpose != Purpose::Gate) return "it has no such epilogue";
  if (!machine.has_few_tokens_kernel) return "the device has no kernel for this format and dtype";
  if (!p.has_dense_rows) return "an operand's rows are empty, strided or misaligned";
  if (p.level == math::Level::Full) return "its epilogue lacks some option of the Gating";
  if (machine.is_card && p.m > cuda::kFewTokens) return "a card's kernel takes fewer tokens";
  return nullptr;
}

const char* why_few_tokens_loses(const Product& p, const Machine& machine) {
  // So small a result is done before Python has got a library to start on it.
  constexpr int64_t kSmallResult = 8192;
  // Under this many bytes in a row, adding up each output's lanes takes longer than filling them.
  // A library then wins on all but the fewest tokens, unless it lacks the dtype.
  constexpr int64_t kShallowBytes = 512, kFewest = 4;
  // Past these counts a library's GEMM has earned back its repacking of the weights. It does so
  // early where it has wider registers than the portable kernel, or a matrix unit.
  constexpr int64_t kMostTokens = 80, kMostInFloat16 = 256, kMostIfOutmatched = 16;

  const int64_t results = p.m * ceil_div(p.n, cpu::kPanelRows) * cpu::kPanelRows;
  if (machine.is_card || results <= kSmallResult) return nullptr;
  const bool is_shallow = p.k * size_of(p.dtype) < kShallowBytes && p.dtype != DType::Float16;
  if (is_shallow && p.m > kFewest && results > 2 * kSmallResult) return "the rows are too short";
  int64_t most = p.dtype == DType::Float16 ? kMostInFloat16 : kMostTokens;
  if (machine.is_portable || (machine.has_amx && p.dtype == DType::BFloat16)) {
    most = kMostIfOutmatched;
  }
  return p.m <= most ? nullptr : "a library is faster on so many tokens";
}

const char* why_hopper_cannot(const Product& p, const Machine& machine) {
  if (!machine.has_hopper_gemm) return "it needs a Hopper card and a build with CUTLASS";
  if (!has_gate(p)) return "it always ends in the gate";
  if (size_of(p.dtype) != 2) return "it takes 16-bit types only";
  if (p.has_bias || p.level != math::Level::Plain) return "it takes no bias, scale or limit";
  if (!p.has_dense_rows || !p.fits_copy_engine || p.m == 0 || p.n % 8) {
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

const char* why_onednn_cannot(const Product& p, const Machine& machine) {
  if (machine.is_card || !machine.has_onednn) return "the device has no oneDNN";
  if (has_gate(p)) return "it has no such epilogue";
  if (p.dtype == DType::Float64) return "it computes in float32";
  return p.m && p.n && p.k ? nullptr : "a dimension is empty";
}

const char* why_onednn_loses(const Product& p, const Machine& machine) {
  // Below this many multiplications, a product takes less time than oneDNN does to start one.
  constexpr double kTiny = 3 << 20, kTinyIn16Bits = 1 << 15;
  // With a shorter sum the time goes into writing the result, which only `mm` puts on huge pages.
  constexpr int64_t kShallow = 64;
  // A transposed left factor is copied for oneDNN. That pays from this many multiplications in all,
  // and this many for each of its elements.
  constexpr double kWorthTransposing = 1 << 24, kUsesPerCopy = 128;

  if (machine.library_is_fast) return "torch.mm is as fast in this dtype";
  const double multiplications = double(p.m) * p.n * p.k;
  const bool is_float32 = p.dtype == DType::Float32;
  if (multiplications < (is_float32 ? kTiny : kTinyIn16Bits)) return "the product is tiny";
  if (!is_float32) return nullptr;
  if (p.k < kShallow) return "the sums are too short";
  const bool copies = p.purpose == Purpose::WeightGradient || !p.has_dense_rows;
  if (copies && (multiplications < kWorthTransposing || p.n < kUsesPerCopy)) {
    return "copying an operand would cost more than it gains";
  }
  return nullptr;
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
    case Route::HopperGemm:
      return apply(route, why_hopper_cannot, why_hopper_loses, p, machine);
    case Route::OneDnn:
      return apply(route, why_onednn_cannot, why_onednn_loses, p, machine);
    case Route::Library:
      return has_gate(p) ? "it has no such epilogue" : nullptr;
    case Route::Unfused:
      break;
  }
  return has_gate(p) ? nullptr : "the product has no gate";
}

Route choose_route(const Product& product, const Machine& machine) {
  for (const Route route : {Route::FewTokens, Route::HopperGemm, Route::OneDnn, Route::Library}) {
    if (!refusal(route, product, machine)) return route;
  }
  return Route::Unfused;
}

}  // namespace glu::core
