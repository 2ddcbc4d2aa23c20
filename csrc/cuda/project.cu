// Projects up to 16 tokens through 16-bit weights as they are stored, reading each weight once.
//
// The weights go from memory straight into the A operand of a tensor-core product. A sum does not
// care about the order of its terms, so each thread feeds in 16 consecutive bytes of a row, and the
// same 16 bytes of a token. Rows 0 to 7 of A are the gate's and 8 to 15 are up's, which leaves the
// two in one thread. Without a gate they are 16 rows of the one weight.
#include "launch.cuh"
#include "pack.cuh"

namespace glu::cuda {
namespace {

constexpr int kWarps = 8;   // they split the inputs among them
constexpr int kLoads = 4;   // in flight per row and thread, so that a warp reads 256 bytes of a row
constexpr int kChunk = 32;  // inputs per load of a warp

struct Arguments {
  NarrowGating gating;
  Rows x, top, bottom, out;
  const char *bias, *b_up;
  int tokens, inputs, outputs;
};

__device__ __forceinline__ uint4 load_once(const char* from) {
  uint4 v;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from));
  return v;
}

template <class T>
__device__ __forceinline__ void multiply(float (&c)[4], uint4 a, uint2 b) {
#if __CUDA_ARCH__ >= 800
#define GLU_MMA(type)                                                            \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
               ".f32 "                                                           \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                  \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (std::is_same_v<T, BFloat16>) {
    GLU_MMA("bf16");
  } else {
    GLU_MMA("f16");
  }
#else
  __trap();  // `probe` keeps such cards away
#endif
}

// `Groups` counts eights of tokens.
template <class T, bool Gated, int Groups>
__global__ void __launch_bounds__(kWarps * 32, 2) few_tokens(const __grid_constant__ Arguments a) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, line = lane / 4, quarter = lane % 4;
  const int top_row = blockIdx.x * (Gated ? 8 : 16) + line, bottom_row = top_row + (Gated ? 0 : 8);
  // Rows and tokens past the end repeat the last, and their results are dropped.
  const char* top = a.top.data + min(top_row, a.outputs - 1) * a.top.stride;
  const char* bottom = a.bottom.data + min(bottom_row, a.outputs - 1) * a.bottom.stride;

  float sums[Groups][4] = {};
  for (int start = warp * kLoads * kChunk; start < a.inputs; start += kWarps * kLoads * kChunk) {
    uint4 upper[kLoads] = {}, lower[kLoads] = {}, x[kLoads][Groups] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int k = start + i * kChunk + quarter * 8;
      if (k >= a.inputs) continue;
      upper[i] = load_once(top + 2 * k), lower[i] = load_once(bottom + 2 * k);
#pragma unroll
      for (int g = 0; g < Groups; ++g) {
        const char* token = a.x.data + min(8 * g + line, a.tokens - 1) * a.x.stride;
        x[i][g] = __ldg(reinterpret_cast<const uint4*>(token + 2 * k));
      }
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
#pragma unroll
      for (int g = 0; g < Groups; ++g) {
        const uint4 u = upper[i], l = lower[i];
        multiply<T>(sums[g], {u.x, l.x, u.y, l.y}, {x[i][g].x, x[i][g].y});
        multiply<T>(sums[g], {u.z, l.z, u.w, l.w}, {x[i][g].z, x[i][g].w});
      }
    }
  }

  __shared__ float partial[kWarps][Groups][4][32];
#pragma unroll
  for (int i = 0; i < Groups * 4; ++i) partial[warp][i / 4][i % 4][lane] = sums[i / 4][i % 4];
  __syncthreads();

  // A warp finishes the even or the odd tokens of one group.
  const int group = warp / 2, parity = warp % 2, token = 8 * group + 2 * quarter + parity;
  if (group >= Groups || token >= a.tokens) return;
  const auto total = [&](int half, const char* bias, int row) {
    float sum = bias ? widen<float>(reinterpret_cast<const T*>(bias)[row]) : 0;
    for (int w = 0; w < kWarps; ++w) sum += partial[w][group][2 * half + parity][lane];
    return sum;
  };
  const auto store = [&](int row, float value) {
    reinterpret_cast<uint16_t*>(a.out.data + token * a.out.stride)[row] = round_pair<T>(value, 0);
  };
  if (top_row >= a.outputs) return;
  if constexpr (Gated) {
    Elements<float, 1> e;
    e.gate[0] = total(0, a.bias, top_row), e.up[0] = total(1, a.b_up, top_row);
    a.gating.apply<false>(e);
    store(top_row, e.out[0]);
  } else {
    store(top_row, total(0, a.bias, top_row));
    if (bottom_row < a.outputs) store(bottom_row, total(1, a.bias, bottom_row));
  }
}

template <class T, bool Gated>
void enqueue(const Arguments& a, cudaStream_t stream) {
  const auto kernel = a.tokens <= 8 ? few_tokens<T, Gated, 1> : few_tokens<T, Gated, 2>;
  kernel<<<ceil_div(a.outputs, Gated ? 8 : 16), kWarps * 32, 0, stream>>>(a);
}

}  // namespace

const char* project(const Job& job, Queue queue) {
  const bool gated = job.epilogue == Epilogue::Gate;
  const Rows top = job.weight.rows, bottom = gated ? job.w_up.rows : top;
  const Arguments a{job.gating,      job.x,           top,      bottom,
                    job.out,         job.bias,        job.b_up, int(job.tokens),
                    int(job.inputs), int(job.outputs)};
  const auto run = job.dtype == DType::BFloat16
                       ? (gated ? enqueue<BFloat16, true> : enqueue<BFloat16, false>)
                       : (gated ? enqueue<Float16, true> : enqueue<Float16, false>);
  return on_device(queue.device, [&] {
    run(a, static_cast<cudaStream_t>(queue.stream));
    return cudaSuccess;
  });
}

}  // namespace glu::cuda
