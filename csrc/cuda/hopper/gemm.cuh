// Puts an epilogue of ours behind CUTLASS's warp-specialised main loop, and launches the two.
#pragma once

#include <cutlass/device_kernel.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "../launch.cuh"
#include "../pack.cuh"

namespace glu::cuda::hopper {

using cute::Int;

template <class T>
using Element =
    std::conditional_t<std::is_same_v<T, BFloat16>, cutlass::bfloat16_t, cutlass::half_t>;

// Two warp groups take turns, so that one's epilogue hides behind the other's main loop.
using Schedule = cutlass::gemm::KernelTmaWarpSpecializedPingpong;

// Two blocks along the tokens share a tile of weights, and each loads one half of it.
using Cluster = cute::Shape<Int<2>, Int<1>, Int<1>>;
constexpr int kDepth = 64;  // of a stage: one 128-byte swizzle of 16-bit elements

template <class T, class WeightLayout, int M, int N>
using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Element<T>, cutlass::layout::RowMajor, 8,
    Element<T>, WeightLayout, 8, float, cute::Shape<Int<M>, Int<N>, Int<kDepth>>, Cluster,
    cutlass::gemm::collective::StageCountAutoCarveout<1024>, Schedule>::CollectiveOp;

// A thread's accumulators. In the tensor cores' layout, four threads share a row and each holds two
// of every eight columns. A span is 32 columns of one row, so eight values of each of the four.
template <class Tensor, int kRowsPerStep>
struct Fragment {
  static constexpr int kRows = 2 * decltype(cute::size<1>(Tensor{}))::value;
  static constexpr int kSpans = decltype(cute::size<0>(Tensor{}))::value / 16;
  static_assert(decltype(cute::size<2>(Tensor{}))::value == 1, "one product must span the tile");

  const Tensor& values;
  int first_row, tile_column;

  __device__ __forceinline__ int row(int r) const {
    return first_row + r / 2 * kRowsPerStep + r % 2 * 8;
  }
  // Where this thread's eight columns of a span start once they are regrouped.
  static __device__ __forceinline__ int column(int span) { return span * 32 + threadIdx.x % 4 * 8; }

  __device__ __forceinline__ void read(int r, int span, float (&to)[8]) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) to[i] = values(16 * span + i / 2 * 4 + r % 2 * 2 + i % 2, r / 2, 0);
  }
};

// Rounds a span, and swaps pairs among the four threads until each has eight columns in a run.
template <class T>
__device__ __forceinline__ Pack<T, 8> regrouped(const float (&values)[8]) {
  auto pack = Pack<T, 8>::rounded(values);
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = threadIdx.x & distance;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & distance) continue;
      uint32_t &low = pack.word[i], &high = pack.word[i + distance];
      const uint32_t received = __shfl_xor_sync(~0u, upper ? low : high, distance);
      low = upper ? received : low;
      high = upper ? high : received;
    }
  }
  return pack;
}

// What CUTLASS asks of an epilogue, around `Finish::run<Activation>(fragment)`.
template <class Finish>
struct Epilogue {
  using ElementC = void;
  using ElementD = void;
  using StrideC = cute::Stride<int64_t, Int<1>, int64_t>;
  using StrideD = StrideC;
  using Arguments = Finish;
  using Params = Finish;
  struct SharedStorage {};

  const Finish& finish;
  __host__ __device__ explicit Epilogue(const Finish& params) : finish(params) {}

  template <class Shape>
  static Params to_underlying_arguments(const Shape&, const Arguments& arguments, void*) {
    return arguments;
  }
  template <class Shape>
  static size_t get_workspace_size(const Shape&, const Arguments&) {
    return 0;
  }

  template <class Shape, class Tile, class Coord, class Tensor, class Mma, class Residue>
  __device__ __forceinline__ void operator()(Shape, Tile tile, Coord at, const Tensor& accumulators,
                                             Mma, Residue, int thread, char*) const {
    constexpr int kRowsPerStep = decltype(cute::size(Mma{}))::value / 2;  // 16 for each warp
    const int row = cute::get<0>(at) * cute::size<0>(tile) + thread / 32 * 16 + thread % 32 / 4;
    const Fragment<Tensor, kRowsPerStep> fragment{accumulators, row, int(cute::get<1>(at))};
    math::Activations::with(finish.gating.activation,
                            [&](auto a) { finish.template run<decltype(a)>(fragment); });
  }
};

// Where neither operand stays in the L2 cache, tiles are taken in bands this many clusters wide.
// CUTLASS pads the grid to whole bands, so a band is as wide as wastes under 3%.
inline int band_width(int64_t rows, int64_t columns, int64_t depth, int tile_rows,
                      int tile_columns) {
  constexpr int64_t kCachedBytes = 16 << 20;  // a third of an H100's
  if (lesser(rows, columns) * depth * 2 <= kCachedBytes) return 1;
  const auto area = [&](int band) {
    return glu::ceil_div(rows, 2 * tile_rows * band) * glu::ceil_div(columns, tile_columns * band) *
           band * band;
  };
  int band = depth <= 4096 && tile_columns > tile_rows ? 8 : 4;  // what then fits in the cache
  while (area(band) > 1.03 * area(1)) band /= 2;
  return band;
}

template <class Loop, class Finish>
const char* launch(const GatedGemm& g, int64_t columns, const typename Loop::Arguments& operands,
                   const Finish& finish, Queue queue) {
  using Kernel = cutlass::gemm::kernel::GemmUniversal<
      cute::Shape<int, int, int, int>, Loop,
      cutlass::epilogue::collective::detail::Sm90TmaWarpSpecializedAdapter<Epilogue<Finish>>>;
  return on_device(queue.device, [&] {
    typename Kernel::Arguments arguments{cutlass::gemm::GemmUniversalMode::kGemm,
                                         {int(g.tokens), int(columns), int(g.inputs), 1},
                                         operands,
                                         finish};
    arguments.hw_info.device_id = queue.device;
    cudaDeviceGetAttribute(&arguments.hw_info.sm_count, cudaDevAttrMultiProcessorCount,
                           queue.device);
    using Tile = typename Loop::TileShape;
    using Order = typename Kernel::TileScheduler::RasterOrderOptions;
    const int band =
        band_width(g.tokens, columns, g.inputs, cute::size<0>(Tile{}), cute::size<1>(Tile{}));
    arguments.scheduler.max_swizzle_size = band;
    arguments.scheduler.raster_order = band > 1 ? Order::AlongN : Order::Heuristic;
    const typename Kernel::Params params = Kernel::to_underlying_arguments(arguments, nullptr);

    const auto kernel = cutlass::device_kernel<Kernel>;
    const cudaError_t status = cudaFuncSetAttribute(
        kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, Kernel::SharedStorageSize);
    if (status != cudaSuccess) return status;
    cudaLaunchAttribute cluster{};
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {cute::size<0>(Cluster{}), 1, 1};
    const cudaLaunchConfig_t config{Kernel::get_grid_shape(params),
                                    Kernel::get_block_shape(),
                                    Kernel::SharedStorageSize,
                                    static_cast<cudaStream_t>(queue.stream),
                                    &cluster,
                                    1};
    return cudaLaunchKernelEx(&config, kernel, params);
  });
}

}  // namespace glu::cuda::hopper
