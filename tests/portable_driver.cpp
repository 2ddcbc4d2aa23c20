// Runs the portable kernels with no Python around them, so that an emulator can. Used by
// test_arm.py. Arguments: the dtype's index, an activation, rows and columns. Input: gate, up and
// grad. Output: out, d_gate and d_up from the staged and then the direct kernel; grad[:21] times
// up.T by the few-token and the many-token kernel, and times up by the same;
// then, with the first column as each row's gate, out, d_up and the float64 sums for the gate.
#include <algorithm>
#include <cstdio>
#include <string>
#include <vector>

#include "../csrc/cpu/kernels.h"

constexpr int64_t kTokens = 21;

void multiply(const glu::cpu::Matmul& matmul, const glu::Job& job) {
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> packed(matmul.packed_bytes(job.tokens, job.inputs) / sizeof(Line) + 1);
  std::vector<Line> scratch(matmul.scratch_bytes(job) / sizeof(Line) + 1);
  matmul.pack(job, {0, job.inputs}, packed[0].bytes);
  matmul.multiply({&job, {0, job.outputs}, packed[0].bytes, nullptr, scratch[0].bytes});
}

int main(int, char** argv) {
  using namespace glu;
  Problem p{};
  p.dtype = DType(std::stoi(argv[1]));
  for (int i = 0; i < math::Activations::size; ++i) {
    math::Activations::with(i, [&](auto a) {
      if (argv[2] == std::string(a.name)) p.gating.activation = i;
    });
  }
  p.gating.in_float = {1, 0.01f, 1, INFINITY, INFINITY, INFINITY, -0.0f};
  p.gating.in_double = {1, 0.01, 1, INFINITY, INFINITY, INFINITY, -0.0};
  const int64_t rows = std::stoi(argv[3]), columns = std::stoi(argv[4]), size = size_of(p.dtype);
  p.ndim = 2, p.size[0] = columns, p.size[1] = rows;

  const size_t bytes = rows * columns * size;
  std::vector<char> memory(6 * bytes);
  if (std::fread(memory.data(), 1, 3 * bytes, stdin) != 3 * bytes) return 1;
  char* at = memory.data();
  for (const int role : {+kGate, +kUp, +kGrad, +kOut, kGateGrad, kUpGrad}) {
    p.operand[role] = {at, {size, columns * size}, p.dtype};
    at += bytes;
  }
  char* results = p.operand[kOut].data;
  const auto flush = [&](size_t count) {
    std::fwrite(results, 1, count, stdout);
    std::fill_n(results, count, 0);
  };

  const Block block = cpu::block_for(columns);
  const int64_t blocks = ceil_div(rows, block.rows) * ceil_div(columns, block.columns);
  cpu::portable::staged(p, 0, blocks);
  flush(3 * bytes);
  cpu::portable::direct(p, 0, rows * columns, false);
  flush(3 * bytes);

  // A square matrix of weights is as good in either order.
  Job job{p.dtype, kTokens, rows, columns};
  job.x = {p.operand[kGrad].data, columns * size};
  job.weight.rows = {p.operand[kUp].data, columns * size};
  job.out = {results, rows * size};
  for (const auto& [find, is_transposed] :
       {std::pair(cpu::portable::few_tokens, false), std::pair(cpu::portable::many_tokens, false),
        std::pair(cpu::portable::few_tokens_transposed, true),
        std::pair(cpu::portable::many_tokens, true)}) {
    job.weight.is_transposed = is_transposed;
    if (const cpu::Matmul* matmul = find(Format::Dense, p.dtype)) multiply(*matmul, job);
    flush(kTokens * rows * size);
  }

  std::vector<double> sums(rows);
  p.operand[kGate].stride[0] = 0;
  p.operand[kUpGrad].data = results + bytes;
  p.operand[kGateGrad] = {
      reinterpret_cast<char*>(sums.data()), {8, 8}, DType::Float64, Sum::Columns};
  if (columns > block.columns || !cpu::shares_gate(p)) return 1;
  cpu::portable::shared(p, 0, blocks);
  flush(2 * bytes);
  std::fwrite(sums.data(), 8, rows, stdout);
}
