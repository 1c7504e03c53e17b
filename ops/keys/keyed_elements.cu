// A thread moves one element. Before a write, a launch finds the last entry for each place that the indices name, in a
// hash table with room for twice as many entries. So the work does not grow with the tensor that is written.
#include <bit>

#include "keys/keyed_elements.h"

namespace kiln {
namespace {

using detail::KeyedElements;

constexpr int keyed_threads = 256;

/// Each slot holds 1 plus the last entry so far with some offset, or 0. The word after the slots marks a bad index.
class LastWriters {
 public:
  using Slot = unsigned long long;

  explicit LastWriters(const Call& call) : slots_(call.scratch<Slot>()), size_(slot_count(call)) {}

  static size_t bytes(const Call& call) { return (slot_count(call) + 1) * sizeof(Slot); }

  __device__ void add(const KeyedElements& keyed, int64_t entry) const {
    const int64_t offset = keyed.offset_of(entry);
    if (offset < 0) {
      slots_[size_] = 1;
      return;
    }
    const auto mark = static_cast<Slot>(entry + 1);
    for (Slot slot = first_slot(offset);; slot = next_slot(slot)) {
      const Slot held = atomicCAS(slots_ + slot, Slot{0}, mark);
      if (held == 0) return;
      if (keyed.offset_of(static_cast<int64_t>(held) - 1) != offset) continue;
      atomicMax(slots_ + slot, mark);
      return;
    }
  }

  __device__ bool has_bad_index() const { return slots_[size_] != 0; }

  __device__ bool is_last(const KeyedElements& keyed, int64_t entry, int64_t offset) const {
    for (Slot slot = first_slot(offset);; slot = next_slot(slot)) {
      const int64_t held = static_cast<int64_t>(slots_[slot]) - 1;
      if (held == entry || keyed.offset_of(held) == offset) return held == entry;
    }
  }

 private:
  static Slot slot_count(const Call& call) {
    return std::bit_ceil(2 * static_cast<Slot>(call.input(detail::first_key_input).numel()));
  }

  __device__ Slot first_slot(int64_t offset) const {
    return __umul64hi(static_cast<Slot>(offset) * 0x9E3779B97F4A7C15ULL, size_);  // 2^64 over the golden ratio
  }
  __device__ Slot next_slot(Slot slot) const { return (slot + 1) & (size_ - 1); }

  Slot* slots_;
  Slot size_;
};

/// The picked elements in row-major order.
struct PickedOrder {
  struct Place {
    int64_t outer, entry, inner;
  };

  int64_t count;
  cuda::Divider by_inner, by_entries;

  explicit PickedOrder(const KeyedElements& keyed)
      : count(keyed.outer.count * keyed.entries * keyed.inner.count),
        by_inner(keyed.inner.count),
        by_entries(keyed.entries) {}

  __device__ Place operator[](int64_t i) const {
    const auto [row, inner] = by_inner(i);
    const auto [outer, entry] = by_entries(row);
    return {outer, entry, inner};
  }
};

template <class Bits>
__global__ void __launch_bounds__(keyed_threads)
    read_keyed_kernel(const __grid_constant__ KeyedElements keyed, PickedOrder order, const Bits* x, Bits* picked) {
  for (int64_t i = cuda::thread_index(); i < order.count; i += cuda::thread_count()) {
    const auto [outer, entry, inner] = order[i];
    const int64_t offset = keyed.offset_of(entry);
    picked[keyed.picked_offset(outer, entry, inner)] =
        offset < 0 ? Bits{0} : x[keyed.outer.offset_of(outer) + offset + keyed.inner.offset_of(inner)];
  }
}

__global__ void __launch_bounds__(keyed_threads)
    find_last_writers(const __grid_constant__ KeyedElements keyed, LastWriters writers) {
  for (int64_t i = cuda::thread_index(); i < keyed.entries; i += cuda::thread_count()) writers.add(keyed, i);
}

template <class Bits>
__global__ void __launch_bounds__(keyed_threads)
    write_keyed_kernel(const __grid_constant__ KeyedElements keyed, PickedOrder order, LastWriters writers, Bits* x,
                       const Bits* picked) {
  if (writers.has_bad_index()) return;
  for (int64_t i = cuda::thread_index(); i < order.count; i += cuda::thread_count()) {
    const auto [outer, entry, inner] = order[i];
    const int64_t offset = keyed.offset_of(entry);
    if (!writers.is_last(keyed, entry, offset)) continue;
    x[keyed.outer.offset_of(outer) + offset + keyed.inner.offset_of(inner)] =
        picked[keyed.picked_offset(outer, entry, inner)];
  }
}

cuda::LaunchShape keyed_launch(int64_t count) { return {cuda::blocks_for(count, keyed_threads), keyed_threads}; }

void read_on_cuda(const Call& call) {
  const KeyedElements keyed(call);
  const PickedOrder order(keyed);
  with_bits(call.input(0).dtype(), [&]<class Bits>() {
    cuda::launch(call, read_keyed_kernel<Bits>, keyed_launch(order.count), keyed, order,
                 static_cast<const Bits*>(call.input(0).raw_data()), static_cast<Bits*>(call.output().raw_data()));
  });
}

void write_on_cuda(const Call& call) {
  const KeyedElements keyed(call);
  const PickedOrder order(keyed);
  const LastWriters writers(call);
  cuda::check(cudaMemsetAsync(call.scratch(), 0, LastWriters::bytes(call), cuda::stream_of(call)), "clearing scratch");
  cuda::launch(call, find_last_writers, keyed_launch(keyed.entries), keyed, writers);
  with_bits(call.input(0).dtype(), [&]<class Bits>() {
    cuda::launch(call, write_keyed_kernel<Bits>, keyed_launch(order.count), keyed, order, writers,
                 static_cast<Bits*>(call.input(0).raw_data()), static_cast<const Bits*>(call.input(1).raw_data()));
  });
}

const Kernel& read_keyed_cuda = add_kernel(
    "index",
    {.name = "strided", .device = DeviceType::cuda, .strided = true, .run = read_on_cuda, .may_overlap = true});

const Kernel& write_keyed_cuda = add_kernel("index_put_", {.name = "strided",
                                                           .device = DeviceType::cuda,
                                                           .strided = true,
                                                           .scratch = LastWriters::bytes,
                                                           .run = write_on_cuda,
                                                           .may_overlap = true});

}  // namespace
}  // namespace kiln
