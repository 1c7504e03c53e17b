#include "index/entry_sort.h"
#include "index/gather.h"

// With no atomics: of the entries of a line that name one place, the first adds up all of them in a fixed order.
namespace kiln::detail {
namespace {

constexpr int threads = 256;

/// The index and the source are [outer, count, inner]. A line is their `count` entries at one outer and inner place.
struct Lines {
  Selection index;
  int64_t entries;
  cuda::Divider by_count, by_inner;

  explicit Lines(const Call& call)
      : index(scatter_selection(call)), entries(call.input(1).numel()), by_count(index.count), by_inner(index.inner) {}

  /// Where entry `i` of a line lies in a tensor whose lines have `length` entries.
  __device__ __forceinline__ int64_t offset_of(int64_t line, int64_t i, int64_t length) const {
    const auto [outer, inner] = by_inner(line);
    return (outer * length + i) * index.inner + inner;
  }
  /// Where an entry lies in the index, given its number when they are counted line by line.
  __device__ __forceinline__ int64_t offset_of(int64_t entry) const {
    const auto [line, i] = by_count(entry);
    return offset_of(line, i, index.count);
  }
};

template <class T>
__device__ __forceinline__ void add_to(T& sum, Compute<T> total) {
  sum = convert<T>(convert<Compute<T>>(sum) + total);
}

/// For short lines: a thread takes an entry, and searches its line for the others.
template <class T>
__global__ void __launch_bounds__(threads) search_kernel(const T* __restrict__ source, T* out, Lines lines) {
  const int64_t own = cuda::thread_index();
  if (own >= lines.entries) return;
  const Selection& index = lines.index;
  const int64_t row = index.checked(own);
  if (row == index.size) return;
  const auto [rest, inner] = lines.by_inner(own);
  const auto [outer, place] = lines.by_count(rest);
  Compute<T> total = 0;
  for (int64_t i = 0, at = own - place * index.inner; i < index.count; ++i, at += index.inner) {
    if (index[at] != row) continue;
    if (i < place) return;
    total += convert<Compute<T>>(source[at]);
  }
  add_to(out[(outer * index.size + row) * index.inner + inner], total);
}

bool search_is_short(const Call& call) {
  const int64_t count = call.input(1).size(call.attrs<SelectAttrs>().dim);
  return !can_sort(call) || count <= 32 || (count <= 256 && call.input(1).numel() * count <= 1 << 26);
}

void search(const Call& call) {
  const Lines lines(call);
  start_sums(call);
  with_dtype(call.output().dtype(), [&]<class T>() {
    cuda::launch(call, search_kernel<T>, {cuda::blocks_for(lines.entries, threads), threads}, call.in<T>(0),
                 call.out<T>(), lines);
  });
}

// For long lines, a stable sort by row makes the entries of each place a run. The sorted values are then summed in
// aligned groups of 32 and of 1024, whatever runs they belong to, so that a long run takes few additions.

constexpr int fan = cuda::warp_size;

template <class Total>
struct Pyramid {
  Total *ones, *groups, *blocks;

  static int64_t totals_for(int64_t entries) { return entries + ceil_div(entries, fan) + ceil_div(entries, fan * fan); }
  Pyramid(void* memory, int64_t entries)
      : ones(static_cast<Total*>(memory)), groups(ones + entries), blocks(groups + ceil_div(entries, fan)) {}

  __device__ __forceinline__ Total sum(int begin, int end) const {
    Total total = 0;
    const auto trim = [&](const Total* level) {
      while (begin < end && begin % fan != 0) total += level[begin++];
      while (begin < end && end % fan != 0) total += level[--end];
      begin /= fan;
      end /= fan;
    };
    trim(ones);
    trim(groups);
#pragma unroll 8
    for (int i = begin; i < end; ++i) total += blocks[i];
    return total;
  }
};

__global__ void __launch_bounds__(threads) list_entries_kernel(Lines lines, EntrySort::Lists lists) {
  const int64_t entry = cuda::thread_index();
  if (entry >= lines.entries) return;
  lists.rows[entry] = static_cast<uint32_t>(lines.index.checked(lines.offset_of(entry)));
  lists.entries[entry] = static_cast<uint32_t>(entry);
}

template <class T>
__global__ void __launch_bounds__(fan* fan)
    build_pyramid_kernel(const T* source, Lines lines, const uint32_t* entries, Pyramid<Compute<T>> pyramid) {
  const int64_t i = cuda::thread_index();
  Compute<T> value = 0;
  if (i < lines.entries) pyramid.ones[i] = value = convert<Compute<T>>(source[lines.offset_of(entries[i])]);
  const Compute<T> of_group = cuda::warp_reduce(value), of_block = cuda::block_reduce(value);
  if (i < lines.entries && i % fan == 0) pyramid.groups[i / fan] = of_group;
  if (threadIdx.x == 0) pyramid.blocks[blockIdx.x] = of_block;
}

template <class T>
__global__ void __launch_bounds__(threads)
    add_runs_kernel(T* out, Lines lines, EntrySort::Lists sorted, Pyramid<Compute<T>> pyramid) {
  const int64_t first = cuda::thread_index();
  if (first >= lines.entries) return;
  const uint32_t row = sorted.rows[first], line = lines.by_count(sorted.entries[first]).quotient;
  const auto is_in_run = [&](int64_t i) {
    return i >= 0 && i < lines.entries && sorted.rows[i] == row && lines.by_count(sorted.entries[i]).quotient == line;
  };
  if (row == lines.index.size || is_in_run(first - 1)) return;
  int64_t last = first, step = 1;
  for (; is_in_run(last + step); step *= 2) last += step;
  while ((step /= 2) > 0) last += is_in_run(last + step) ? step : 0;
  add_to(out[lines.offset_of(line, row, lines.index.size)],
         pyramid.sum(static_cast<int>(first), static_cast<int>(last + 1)));
}

/// Its spare memory holds the pyramid.
EntrySort sort_of(const Call& call) {
  const int64_t entries = call.input(1).numel();
  return {entries, call.attrs<SelectAttrs>().size,
          Pyramid<float>::totals_for(entries) * size_of(compute_dtype(call.output().dtype()))};
}

void sort_and_add(const Call& call) {
  const Lines lines(call);
  start_sums(call);
  if (lines.entries == 0) return;
  const EntrySort sort = sort_of(call);
  const cuda::LaunchShape each_entry{cuda::blocks_for(lines.entries, threads), threads};
  cuda::launch(call, list_entries_kernel, each_entry, lines, sort.unsorted(call));
  const EntrySort::Lists sorted = sort.run(call);
  with_dtype(call.output().dtype(), [&]<class T>() {
    const Pyramid<Compute<T>> pyramid(sort.spare(call), lines.entries);
    cuda::launch(call, build_pyramid_kernel<T>, {cuda::blocks_for(lines.entries, fan * fan), fan * fan}, call.in<T>(0),
                 lines, sorted.entries, pyramid);
    cuda::launch(call, add_runs_kernel<T>, each_entry, call.out<T>(), lines, sorted, pyramid);
  });
}

const Kernel& search_cuda = add_kernel("scatter_add", {.name = "search",
                                                       .device = DeviceType::cuda,
                                                       .priority = 1,
                                                       .suits = search_is_short,
                                                       .run = search,
                                                       .may_overlap = true});
const Kernel& sorted_cuda =
    add_kernel("scatter_add", {.name = "sorted",
                               .device = DeviceType::cuda,
                               .accepts = can_sort,
                               .scratch = [](const Call& call) { return sort_of(call).scratch_bytes(); },
                               .run = sort_and_add,
                               .may_overlap = true});

}  // namespace
}  // namespace kiln::detail
