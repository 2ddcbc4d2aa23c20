#include "engine.h"

#include <algorithm>
#include <memory>

#include "threads.h"

namespace glu::cpu {
namespace {

// Weights times registers of tokens that take a few microseconds, as does sharing them out. Past
// that every thread is used, since OpenMP wakes them all in any case.
constexpr double kSerialProduct = 1 << 16;
// One thread packs this many inputs before the others have woken.
constexpr double kSerialPacking = 1 << 15;
// Tiles shrink if a round's packed tokens would take more than this, and so leave the shared cache.
constexpr int64_t kMostPackedBytes = int64_t{16} << 20;

// One of `parts` even parts of [0, count), which meet at multiples of `step`.
Range part_of(int64_t count, int64_t step, int part, int parts) {
  const int64_t steps = ceil_div(count, step);
  return {lesser(part * steps / parts * step, count),
          lesser((part + 1) * steps / parts * step, count)};
}

Split split_of(const Matmul& matmul, const Job* jobs, int count, int threads) {
  int64_t tokens = 0, inputs = 0, outputs = jobs[0].outputs;
  double work = 0;
  bool copies_weights = false;
  for (const Job* job = jobs; job < jobs + count; ++job) {
    tokens = std::max(tokens, job->tokens);
    inputs = std::max(inputs, job->inputs);
    outputs = lesser(outputs, job->outputs);
    work += double(job->outputs) * job->inputs * ceil_div(job->tokens, 16);
    copies_weights |= !matmul.reads_in_place(*job);
  }
  Split split{work > kSerialProduct ? threads : 1, 1, tokens};
  if (tokens <= matmul.panel_tokens) return split;

  // Weights that are copied are so once for each tile, so no tile is made small for a group's sake.
  const int64_t half = matmul.most_tokens / 2, least = copies_weights ? half : matmul.panel_tokens;
  for (int groups = 2; groups <= split.threads; ++groups) {
    if (split.threads % groups) continue;
    const int64_t outputs_so_far = outputs * split.groups / split.threads;
    if (tokens / groups < std::max(least, outputs_so_far)) break;
    split.groups = groups;
  }
  int64_t most = matmul.most_tokens;
  if (matmul.packed_bytes(most, inputs) * split.groups > kMostPackedBytes) most = half;
  const int64_t tiles = ceil_div(tokens, most * split.groups) * split.groups;
  const int64_t step = matmul.panel_tokens / 2;  // a whole number of registers
  split.tile = lesser(ceil_div(tokens, tiles * step) * step, tokens);
  return split;
}

Job tile_of(Job job, Range tokens) {
  job.tokens = tokens.size();
  const int64_t token_stride = job.x_is_transposed ? size_of(job.dtype) : job.x.stride;
  if (job.x.data) job.x.data += tokens.begin * token_stride;
  for (Rows* rows : {&job.out, &job.gate, &job.up}) {
    if (rows->data) rows->data = rows->at(tokens.begin);
  }
  return job;
}

// Each thread keeps its own, which is about a megabyte at most, so that it is warm and near.
char* thread_scratch(int64_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::unique_ptr<Line[]> lines;
  thread_local int64_t capacity = 0;
  if (bytes > capacity) {
    lines.reset(new Line[ceil_div(bytes, sizeof(Line))]);
    capacity = bytes;
  }
  return reinterpret_cast<char*>(lines.get());
}

// Calls body(thread) for each thread: in parallel, unless this is a parallel region already.
template <class F>
void on_threads(int threads, bool is_parallel, F body) {
  parallel_for(threads, is_parallel ? 1 : threads, [&](int64_t begin, int64_t end) {
    for (int64_t thread = begin; thread < end; ++thread) body(thread);
  });
}

const Matmul& required(const Matmul* kernel) {
  if (!kernel) throw std::logic_error("this instruction set has no kernel for these weights");
  return *kernel;
}

}  // namespace

Engine::Engine(const Matmul* kernel, const Job* all, int how_many, int threads)
    : matmul(required(kernel)),
      jobs(all),
      count(how_many),
      split(split_of(matmul, jobs, count, threads)) {
  for (int i = 0; i < count; ++i) {
    if (!shares_tokens(i)) group_bytes += matmul.packed_bytes(split.tile, jobs[i].inputs);
  }
}

int Engine::rounds() const {
  int64_t tokens = 0;
  for (int i = 0; i < count; ++i) tokens = std::max(tokens, jobs[i].tokens);
  return ceil_div(tokens, split.tile * split.groups);
}

Share Engine::share_of(const Job& job, int round, int thread) const {
  const int members = split.threads / split.groups, member = thread % members;
  const int64_t top = (int64_t{round} * split.groups + thread / members) * split.tile;
  return {{lesser(top, job.tokens), lesser(top + split.tile, job.tokens)},
          part_of(job.inputs, kPackedInputs, member, members),
          part_of(job.outputs, matmul.output_step, member, members)};
}

bool Engine::shares_tokens(int index) const {
  if (index == 0) return false;
  const Job &job = jobs[index], &last = jobs[index - 1];
  return job.x.data == last.x.data && job.x.stride == last.x.stride && job.tokens == last.tokens &&
         job.inputs == last.inputs && job.x_is_transposed == last.x_is_transposed;
}

// The workspace holds a tile for each group and each job that has tokens of its own.
char* Engine::packed_x(char* workspace, int index, int thread) const {
  char* at = workspace + thread / (split.threads / split.groups) * group_bytes;
  for (int i = 1; i <= index; ++i) {
    if (!shares_tokens(i)) at += matmul.packed_bytes(split.tile, jobs[i - 1].inputs);
  }
  return at;
}

void Engine::pack(char* workspace, Range indices, int round) const {
  const bool is_parallel = split.groups > 1 || double(split.tile) * jobs[0].inputs > kSerialPacking;
  on_threads(split.threads, is_parallel, [&](int thread) {
    for (int i = indices.begin; i < indices.end; ++i) {
      const Share share = share_of(jobs[i], round, thread);
      if (shares_tokens(i) || !share.tokens.size() || !share.inputs.size()) continue;
      matmul.pack(tile_of(jobs[i], share.tokens), share.inputs, packed_x(workspace, i, thread));
    }
  });
}

void Engine::multiply(char* workspace, Range indices, int round, bool feeds_next) const {
  on_threads(split.threads, true, [&](int thread) {
    for (int i = indices.begin; i < indices.end; ++i) {
      const Share share = share_of(jobs[i], round, thread);
      if (!share.tokens.size() || !share.outputs.size()) continue;
      const Job tile = tile_of(jobs[i], share.tokens);
      matmul.multiply({&tile, share.outputs, packed_x(workspace, i, thread),
                       feeds_next ? packed_x(workspace, i + 1, thread) : nullptr,
                       thread_scratch(matmul.scratch_bytes(tile))});
    }
  });
}

void Engine::run(char* workspace) const {
  for (int round = 0; round < rounds(); ++round) {
    pack(workspace, {0, count}, round);
    multiply(workspace, {0, count}, round, /*feeds_next=*/false);
  }
}

void Engine::run_chained(char* workspace) const {
  for (int round = 0; round < rounds(); ++round) {
    pack(workspace, {0, 1}, round);
    multiply(workspace, {0, 1}, round, /*feeds_next=*/true);
    multiply(workspace, {1, 2}, round, /*feeds_next=*/false);
  }
}

}  // namespace glu::cpu
