#include "index/row_sums.cuh"
#include "kiln/detail/early_launch.cuh"

namespace kiln::detail {
namespace {

constexpr int warps = 16;
/// Entries that a warp looks through at a time.
constexpr int chunk = 8 * cuda::warp_size;

/// Lists, in order, which entries of the chunk at `first` name `row`, and returns how many do. The warp calls it.
__device__ __forceinline__ int find_entries(const Selection& selection, int64_t first, int64_t row, uint32_t* found) {
  const unsigned lane = threadIdx.x % cuda::warp_size;
  bool matches[chunk / cuda::warp_size];
#pragma unroll
  for (int i = 0; i < chunk / cuda::warp_size; ++i) {
    const int64_t entry = first + i * cuda::warp_size + lane;
    matches[i] = (entry < selection.count ? selection[entry] : -1) == row;
  }
  __syncwarp();  // other lanes may still be reading the last list
  int count = 0;
#pragma unroll
  for (int i = 0; i < chunk / cuda::warp_size; ++i) {
    const unsigned voters = __ballot_sync(0xFFFFFFFFU, matches[i]);
    if (matches[i]) found[count + __popc(voters & ((1U << lane) - 1))] = i * cuda::warp_size + lane;
    count += __popc(voters);
  }
  __syncwarp();
  return count;
}

/// For a small table, one launch and no sort: a block takes a unit, and its warps share a search of the whole index.
template <class T, int Pack>
__global__ void __launch_bounds__(warps* cuda::warp_size)
    scan_kernel(const T* grad, T* out, Selection selection, RowUnits units) {
  cuda::wait_for_earlier_kernels();
  __shared__ uint32_t found[warps][chunk];
  const unsigned warp = threadIdx.x / cuda::warp_size;
  for (int64_t unit = blockIdx.x; unit < units.count; unit += gridDim.x) {
    ColumnSum<T, Pack> column(selection, units, unit);
    const int64_t row = units.row_of(unit);
    for (int64_t first = warp * chunk; first < selection.count; first += warps * chunk) {
      column.add(grad + first * selection.inner, found[warp], find_entries(selection, first, row, found[warp]));
    }
    column.template join_warps_and_write<warps>(out);
  }
  for (int64_t i = cuda::thread_index(); i < selection.count; i += cuda::thread_count()) selection.checked(i);
}

/// Whether searching costs less than the launches of a sort. A block costs as much as one chunk for each warp.
bool search_is_short(const Call& call) {
  const int64_t size = call.attrs<SelectAttrs>().size;
  const int64_t units = size * ceil_div(call.output().numel() / std::max<int64_t>(size, 1), 4 * cuda::warp_size);
  return !can_sort(call) || units <= (1 << 24) / std::max<int64_t>(call.input(1).numel(), warps * chunk);
}

void scan(const Call& call) {
  const Selection selection(call);
  with_columns(call, selection, [&]<class T, int Pack>() {
    const RowUnits units(selection, Pack);
    cuda::launch_early(call, scan_kernel<T, Pack>, {cuda::blocks_for(units.count, 1), warps * cuda::warp_size},
                       call.in<T>(0), call.out<T>(), selection, units);
  });
}

const Kernel& scan_cuda = add_kernel("index_select_grad", {.name = "scan",
                                                           .device = DeviceType::cuda,
                                                           .priority = 1,
                                                           .suits = search_is_short,
                                                           .run = scan,
                                                           .may_overlap = true});

}  // namespace
}  // namespace kiln::detail
