#include "engine.h"

#include <algorithm>
#include <memory>
#include <numeric>
#include <vector>

#include "threads.h"

namespace glu::cpu {
namespace {

// Work of about a microsecond, which is what waking the threads costs: weights times groups of four
// tokens, and inputs to pack. Past that every thread is used, as OpenMP wakes them all in any case.
constexpr double kSerialProduct = 1 << 16, kSerialPacking = 1 << 16;
// With fewer outputs each, threads spend their time fetching the tokens, and so divide those too.
constexpr int64_t kEnoughOutputs = 48;
// A tile is halved if its packed tokens would take more than this, and so leave the shared cache.
constexpr int64_t kMostPackedBytes = int64_t{16} << 20;

// One of `parts` even parts of [0, count), which meet at multiples of `step`.
Range part_of(int64_t count, int64_t step, int part, int parts) {
  const int64_t steps = ceil_div(count, step);
  return {lesser(part * steps / parts * step, count),
          lesser((part + 1) * steps / parts * step, count)};
}

int token_parts_of(const Matmul& matmul, const Job& job, int threads) {
  if (job.outputs >= kEnoughOutputs * threads) return 1;
  // Threads that had the same outputs would each copy the same weights.
  if (!matmul.reads_in_place(job)) return 1;
  const int most = std::gcd(int64_t{threads}, ceil_div(job.tokens, matmul.panel_tokens));
  for (int parts = 2; parts < most; ++parts) {
    if (most % parts == 0 && job.outputs * parts >= kEnoughOutputs * threads) return parts;
  }
  return most;
}

// The tokens of `job` from `top` on, `most` at most.
Job tile_of(Job job, int64_t top, int64_t most) {
  job.tokens = lesser(most, job.tokens - top);
  job.x.data = job.x_is_transposed ? job.x.data + top * size_of(job.dtype) : job.x.at(top);
  for (Rows* rows : {&job.out, &job.gate, &job.up}) {
    if (rows->data) rows->data = rows->at(top);
  }
  return job;
}

bool shares_tokens(const Job* jobs, int index) {
  if (index == 0) return false;
  const Job &job = jobs[index], &last = jobs[index - 1];
  return job.x.data == last.x.data && job.x.stride == last.x.stride && job.tokens == last.tokens &&
         job.inputs == last.inputs && job.x_is_transposed == last.x_is_transposed;
}

// Each thread keeps its own, which is under a megabyte, so that it is warm and near.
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

// Calls body(thread, threads) for each thread. Inside another parallel region, one does them all.
template <class F>
void on_threads(bool is_worth_it, F body) {
  const int threads = is_worth_it ? thread_count() : 1;
  parallel_for(threads, 1, [&](int64_t begin, int64_t end) {
    for (int64_t thread = begin; thread < end; ++thread) body(thread, threads);
  });
}

const Matmul& required(const Matmul* kernel) {
  if (!kernel) throw std::logic_error("this instruction set has no kernel for these weights");
  return *kernel;
}

}  // namespace

Share Engine::share_of(const Job& job, int thread, int threads) const {
  const int token_parts = token_parts_of(matmul, job, threads);
  return {part_of(job.inputs, kPackedInputs, thread, threads),
          part_of(job.outputs, matmul.output_step, thread / token_parts, threads / token_parts),
          thread % token_parts, token_parts};
}

Engine::Engine(const Matmul* kernel) : matmul(required(kernel)) {}

int64_t Engine::tile_tokens(const Job* jobs, int count) const {
  int64_t tokens = 0, inputs = 0;
  for (const Job* job = jobs; job < jobs + count; ++job) {
    tokens = std::max(tokens, job->tokens);
    inputs = std::max(inputs, job->inputs);
  }
  if (tokens <= matmul.panel_tokens) return tokens;
  int64_t most = matmul.most_tokens;
  if (matmul.packed_bytes(most, inputs) > kMostPackedBytes) most /= 2;
  const int64_t even = ceil_div(tokens, ceil_div(tokens, most));
  return lesser(ceil_div(even, matmul.panel_tokens) * matmul.panel_tokens, tokens);
}

int64_t Engine::workspace_bytes(const Job* jobs, int count) const {
  const int64_t tile = tile_tokens(jobs, count);
  int64_t bytes = 0;
  for (int i = 0; i < count; ++i) {
    if (shares_tokens(jobs, i)) continue;
    bytes += matmul.packed_bytes(lesser(tile, jobs[i].tokens), jobs[i].inputs);
  }
  return bytes;
}

void Engine::pack(const Job& job, char* packed_x) const {
  on_threads(double(job.tokens) * job.inputs > kSerialPacking, [&](int thread, int threads) {
    const Range inputs = share_of(job, thread, threads).inputs;
    if (inputs.size()) matmul.pack(job, inputs, packed_x);
  });
}

void Engine::multiply(const Task* tasks, int count) const {
  double work = 0;
  for (const Task* task = tasks; task < tasks + count; ++task) {
    work += double(task->job->outputs) * task->job->inputs * ceil_div(task->job->tokens, 4);
  }
  on_threads(work > kSerialProduct, [&](int thread, int threads) {
    for (int i = 0; i < count; ++i) {
      Task task = tasks[i];
      const Share share = share_of(*task.job, thread, threads);
      if (share.outputs.size() == 0) continue;
      task.outputs = share.outputs;
      task.token_part = share.token_part;
      task.token_parts = share.token_parts;
      task.scratch = thread_scratch(matmul.scratch_bytes(*task.job));
      matmul.multiply(task);
    }
  });
}

void Engine::run(const Job* jobs, int count, char* workspace) const {
  const int64_t tile = tile_tokens(jobs, count);
  std::vector<Job> tiles(count);
  std::vector<Task> tasks;
  for (int64_t top = 0;; top += tile) {
    tasks.clear();
    char* unused = workspace;
    for (int i = 0; i < count; ++i) {
      if (jobs[i].tokens <= top) continue;
      const Job& job = tiles[i] = tile_of(jobs[i], top, tile);
      if (shares_tokens(jobs, i)) {
        tasks.push_back({&job, tasks.back().packed_x});
        continue;
      }
      pack(job, unused);
      tasks.push_back({&job, unused});
      unused += matmul.packed_bytes(job.tokens, job.inputs);
    }
    if (tasks.empty()) return;
    multiply(tasks.data(), tasks.size());
  }
}

void Engine::run_layer(const Job& gate, const Job& down, char* workspace) const {
  const Job both[] = {gate, down};
  const int64_t tile = tile_tokens(both, 2);
  char* hidden = workspace + matmul.packed_bytes(tile, gate.inputs);
  for (int64_t top = 0; top < gate.tokens; top += tile) {
    const Job first = tile_of(gate, top, tile), second = tile_of(down, top, tile);
    const Task to_hidden{&first, workspace, hidden}, from_hidden{&second, hidden};
    pack(first, workspace);
    multiply(&to_hidden, 1);
    multiply(&from_hidden, 1);
  }
}

}  // namespace glu::cpu
