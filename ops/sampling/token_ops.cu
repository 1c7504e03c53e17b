#include "sampling/token_ops.h"

namespace kiln::sampling {
namespace {

using namespace cuda;

constexpr int threads = 256;
constexpr int tokens_in_flight = 4;

/// The rows' addresses travel as a kernel's argument, so nothing is copied to the GPU first. Arguments may take 4 KB,
/// or 32 KB since CUDA 12.1.
constexpr int short_table = 240;
constexpr int long_table = CUDART_VERSION >= 12010 ? 2032 : short_table;

template <class Entry, int size>
struct Table {
  Entry entries[size];
};

/// Calls `body(table, first, count)` with `entry_of(row)` for each row: once, unless even a long table is too short.
template <class EntryOf, class Body>
void for_each_table(int64_t rows, EntryOf entry_of, Body body) {
  using Entry = decltype(entry_of(0));
  const auto fill = [&](auto table) {
    const int64_t size = std::size(table.entries);
    for (int64_t first = 0; first < rows; first += size) {
      const auto count = static_cast<unsigned>(std::min(size, rows - first));
      for (unsigned i = 0; i < count; ++i) table.entries[i] = entry_of(first + i);
      body(table, first, count);
    }
  };
  rows <= short_table ? fill(Table<Entry, short_table>{}) : fill(Table<Entry, long_table>{});
}

/// A row of tokens for each block along y. Integer atomics give the same counts in any order.
template <class Rows>
__global__ void __launch_bounds__(threads)
    record(const __grid_constant__ Rows rows, int64_t first_row, const int64_t* __restrict__ tokens, int64_t length,
           int64_t bins, bool is_mask, IndexError error) {
  if (thread_index() >= length) return;
  const int64_t position = (first_row + blockIdx.y) * length + thread_index();
  const int64_t token = tokens[position];
  void* row = rows.entries[blockIdx.y];
  if (token < 0 || token >= bins) {
    error.report(token, position, bins);
  } else if (is_mask) {
    static_cast<bool*>(row)[token] = true;
  } else {
    atomicAdd(static_cast<int32_t*>(row) + token, 1);
  }
}

/// A row of logits for each block along y.
template <class T, class Rows>
__global__ void __launch_bounds__(threads)
    penalise_rows(const __grid_constant__ Rows rows, const T* __restrict__ logits, int64_t row_stride, int64_t step,
                  T* __restrict__ out, int64_t vocabulary, Penalise<Compute<T>> penalise) {
  const History history = rows.entries[blockIdx.y];
  const int64_t first = int64_t{blockIdx.x} * threads * tokens_in_flight + threadIdx.x;
  T logit[tokens_in_flight];
  int32_t count[tokens_in_flight];
  bool in_prompt[tokens_in_flight];
#pragma unroll
  for (int j = 0; j < tokens_in_flight; ++j) {
    const int64_t token = min(first + j * threads, vocabulary - 1);
    logit[j] = logits[blockIdx.y * row_stride + token * step];
    count[j] = history.counts[token];
    in_prompt[j] = history.in_prompt[token];
  }
#pragma unroll
  for (int j = 0; j < tokens_in_flight; ++j) {
    const int64_t token = first + j * threads;
    if (token >= vocabulary) return;
    out[blockIdx.y * vocabulary + token] = convert<T>(penalise(convert<Compute<T>>(logit[j]), count[j], in_prompt[j]));
  }
}

void run_record(const Call& call) {
  const int64_t length = call.input(0).size(1);
  const auto address = [&](int64_t row) { return call.input(1 + row).raw_data(); };
  for_each_table(call.input(0).size(0), address, [&]<class Rows>(const Rows& rows, int64_t first, unsigned count) {
    launch(call, record<Rows>, {dim3(blocks_for(length, threads), count), threads}, rows, first, call.in<int64_t>(0),
           length, call.input(1).numel(), call.input(1).dtype() == DType::boolean, IndexError(call, "token"));
  });
}

template <class T>
void launch_penalties(const Call& call) {
  const Tensor& logits = call.input(0);
  const int64_t vocabulary = logits.size(1);
  const auto history = [&](int64_t row) { return History::of(call, row); };
  for_each_table(logits.size(0), history, [&]<class Rows>(const Rows& rows, int64_t first, unsigned count) {
    launch(call, penalise_rows<T, Rows>, {dim3(blocks_for(vocabulary, threads * tokens_in_flight), count), threads},
           rows, call.in<T>(0) + first * logits.stride(0), logits.stride(0), logits.stride(1),
           call.out<T>() + first * vocabulary, vocabulary, Penalise<Compute<T>>(call.attrs<Penalties>()));
  });
}

void run_penalties(const Call& call) {
  with_floating(call.output().dtype(), [&]<class T>() { launch_penalties<T>(call); });
}

const Kernel& record_kernel = add_kernel(
    "record_tokens", {.name = "scatter", .device = DeviceType::cuda, .run = run_record, .may_overlap = true});
const Kernel& strided_kernel = add_kernel("apply_penalties", {.name = "strided_logits",
                                                              .device = DeviceType::cuda,
                                                              .priority = 1,
                                                              .strided = true,
                                                              .accepts = has_contiguous_histories,
                                                              .run = run_penalties,
                                                              .may_overlap = true});
const Kernel& contiguous_kernel = add_kernel(
    "apply_penalties", {.name = "contiguous", .device = DeviceType::cuda, .run = run_penalties, .may_overlap = true});

}  // namespace
}  // namespace kiln::sampling
