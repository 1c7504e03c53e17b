#include "index/entry_sort.h"
#include "index/row_sums.cuh"

// For a large table: a stable sort brings together the entries that name each row, and warps then add them up.
namespace kiln::detail {
namespace {

constexpr int warps = 8;
constexpr int block_size = warps * cuda::warp_size;
/// A row that is named more often than this, such as a padding token's, gets a whole block.
constexpr int most_for_a_warp = 64;

__global__ void list_entries_kernel(Selection selection, uint32_t* rows, uint32_t* entries) {
  const int64_t i = cuda::thread_index();
  if (i >= selection.count) return;
  rows[i] = static_cast<uint32_t>(selection.checked(i));  // a bad one sorts after every row
  entries[i] = static_cast<uint32_t>(i);
}

/// For each row up to and with `size`, bisects for the first entry that names it or a later one.
__global__ void find_starts_kernel(const uint32_t* sorted_rows, int count, int64_t size, int* starts) {
  const int64_t row = cuda::thread_index();
  if (row > size) return;
  int low = 0, high = count;
  while (low < high) {
    const int middle = (low + high) / 2;
    if (sorted_rows[middle] < row) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  starts[row] = low;
}

/// Each warp takes a unit. Those with too many entries are left until the end, when the block shares each in turn.
template <class T, int Pack>
__global__ void __launch_bounds__(block_size)
    add_rows_kernel(const T* grad, T* out, Selection selection, RowUnits units, const int* starts,
                    const uint32_t* entries) {
  const int warp = static_cast<int>(threadIdx.x) / cuda::warp_size;
  const auto span_of = [&](int64_t unit) {
    const int64_t row = units.row_of(unit);
    return int2{starts[row], starts[row + 1] - starts[row]};
  };
  // A block's units lie far apart, so that the tiles of a crowded row go to different blocks.
  const int64_t spacing = ceil_div(units.count, warps);
  for (int64_t first = blockIdx.x; first < spacing; first += gridDim.x) {
    bool crowded = false;
    if (const int64_t unit = first + warp * spacing; unit < units.count) {
      const auto [start, count] = span_of(unit);
      crowded = count > most_for_a_warp;
      if (!crowded) {
        ColumnSum<T, Pack> column(selection, units, unit);
        column.add(grad, entries + start, count);
        column.write(out);
      }
    }
    if (__syncthreads_or(crowded) == 0) continue;

    for (int64_t unit = first; unit < units.count; unit += spacing) {
      const auto [start, count] = span_of(unit);
      if (count <= most_for_a_warp) continue;
      const int share = ceil_div(count, warps);
      ColumnSum<T, Pack> column(selection, units, unit);
      column.add(grad, entries + start + warp * share, min(share, count - warp * share));
      column.template join_warps_and_write<warps>(out);
    }
  }
}

/// Its spare memory holds the starts.
EntrySort sort_of(const Call& call) {
  const int64_t size = call.attrs<SelectAttrs>().size;
  return {call.input(1).numel(), size, (size + 1) * sizeof(int)};
}

void sort_and_add(const Call& call) {
  const Selection selection(call);
  const EntrySort sort = sort_of(call);
  const EntrySort::Lists unsorted = sort.unsorted(call);
  cuda::launch(call, list_entries_kernel, {cuda::blocks_for(selection.count, block_size), block_size}, selection,
               unsorted.rows, unsorted.entries);
  const EntrySort::Lists sorted = sort.run(call);
  auto* starts = static_cast<int*>(sort.spare(call));
  cuda::launch(call, find_starts_kernel, {cuda::blocks_for(selection.size + 1, block_size), block_size}, sorted.rows,
               static_cast<int>(selection.count), selection.size, starts);
  with_columns(call, selection, [&]<class T, int Pack>() {
    const RowUnits units(selection, Pack);
    cuda::launch(call, add_rows_kernel<T, Pack>, {cuda::blocks_for(units.count, warps), block_size}, call.in<T>(0),
                 call.out<T>(), selection, units, starts, sorted.entries);
  });
}

const Kernel& sorted_cuda =
    add_kernel("index_select_grad", {.name = "sorted",
                                     .device = DeviceType::cuda,
                                     .accepts = can_sort,
                                     .scratch = [](const Call& call) { return sort_of(call).scratch_bytes(); },
                                     .run = sort_and_add,
                                     .may_overlap = true});

}  // namespace
}  // namespace kiln::detail
