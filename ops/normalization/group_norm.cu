// A launch for each stage. In the passes over x, a team of threads within a warp takes one slice of one column. A
// column is a channel of a planar x, whose packs hold neighbouring pixels, and else a pack of neighbouring channels.
#include <bit>

#include "kiln/detail/early_launch.cuh"
#include "normalization/group_norm.h"

namespace kiln::normalization {
namespace {

constexpr int group_threads = 128;
/// The packs that a thread takes, and how many of them it loads before it uses one.
constexpr int group_turns = 8, group_in_flight = 4;

struct GroupTeams {
  int width;     ///< Elements in a pack: 16 bytes if the sizes and addresses allow it, or else 1.
  int lanes;     ///< Threads in a team.
  int lane_bit;  ///< A team's threads are this far apart in their warp.
  int64_t columns, warps;
  cuda::Divider by_tiles, by_sample;
  GroupExtent extent;

  explicit GroupTeams(const Call& call) : extent(call) {
    const auto is_wide = [](const Tensor& t) { return !t.defined() || t.rank() < 2 || is_aligned(t, 16); };
    width = static_cast<int>(16 / size_of(call.input(0).dtype()));
    const bool fits = (extent.is_planar ? extent.pixels : extent.channels) % width == 0;
    if (!fits || !std::ranges::all_of(call.inputs(), is_wide) || !is_wide(call.output())) width = 1;

    // Across channels, four teams or more stand side by side, so that a warp reads whole sectors of each pixel.
    const int pack_pixels = extent.is_planar ? width : 1, most = extent.is_planar ? cuda::warp_size : width > 1 ? 8 : 4;
    lanes = static_cast<int>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(extent.pixels / pack_pixels, 1, most)));
    lane_bit = extent.is_planar ? 1 : cuda::warp_size / lanes;
    extent.cut(lanes * group_turns * pack_pixels);
    const int64_t of_sample = extent.is_planar ? extent.channels : extent.channels / width;
    columns = extent.samples * of_sample;
    const int64_t tiles = ceil_div(columns, cuda::warp_size / lanes);
    warps = tiles * extent.slices;
    by_tiles = cuda::Divider(tiles);
    by_sample = cuda::Divider(of_sample);
  }
};

/// One thread's part of a slice.
template <class T, int width>
struct GroupWalk {
  using Pack = cuda::Pack<Compute<T>, width>;

  int64_t sample, channel, part;
  int64_t start, step;  ///< The offset of the slice's first pack, and from one pack to the next.
  int lane, lanes, packs = 0;

  __device__ __forceinline__ explicit GroupWalk(const GroupTeams& teams) : lanes(teams.lanes) {
    const GroupExtent& all = teams.extent;
    const int thread = static_cast<int>(threadIdx.x) % cuda::warp_size;
    const auto place = teams.by_tiles(cuda::thread_index() / cuda::warp_size);
    const int team = all.is_planar ? thread / lanes : thread % teams.lane_bit;
    const int64_t column = place.remainder * (cuda::warp_size / lanes) + team;
    const auto within = teams.by_sample(column);
    lane = thread / teams.lane_bit % lanes;
    part = place.quotient;
    sample = within.quotient;
    channel = within.remainder * (all.is_planar ? 1 : width);
    const int64_t pixel = part * all.slice;
    start = all.is_planar ? column * all.pixels + pixel : (sample * all.pixels + pixel) * all.channels + channel;
    step = all.is_planar ? width : all.channels;
    if (column < teams.columns && part < all.slices)
      packs = static_cast<int>(all.pixels_in(part)) / (all.is_planar ? width : 1);
  }

  /// Calls body(offset, x, dy) with each of the thread's packs. Where there is no dy, it gets zeros.
  template <class Body>
  __device__ __forceinline__ void for_each(const T* x, const T* dy, Body body) const {
#pragma unroll 1
    for (int first = lane; first < packs; first += group_in_flight * lanes) {
      cuda::Word<sizeof(T) * width> words[group_in_flight][2] = {};
      using Word = std::remove_all_extents_t<decltype(words)>;
#pragma unroll
      for (int i = 0; i < group_in_flight; ++i) {
        const int pack = first + i * lanes;
        if (pack < packs) words[i][0] = *reinterpret_cast<const Word*>(x + start + pack * step);
        if (pack < packs && dy != nullptr) words[i][1] = *reinterpret_cast<const Word*>(dy + start + pack * step);
      }
      const auto widen = [](Word word) {
        return cuda::convert_pack<Compute<T>>(detail::bit_cast<cuda::Pack<T, width>>(word));
      };
#pragma unroll
      for (int i = 0; i < group_in_flight; ++i) {
        const int pack = first + i * lanes;
        if (pack < packs) body(start + pack * step, widen(words[i][0]), widen(words[i][1]));
      }
    }
  }
};

template <class T, int width>
__global__ void __launch_bounds__(group_threads) slice_sums_kernel(GroupCall<T> all, GroupTeams teams) {
  cuda::wait_for_earlier_kernels();
  using C = Compute<T>;
  using Pack = typename GroupWalk<T, width>::Pack;
  const GroupWalk<T, width> walk(teams);
  Pack origin{}, plain{}, weighted{};
  if (walk.packs > 0) origin = cuda::convert_pack<C>(cuda::load<width>(all.x + walk.start));
#pragma unroll
  for (int i = 1; i < width; ++i) origin[i] = all.is_planar ? origin[0] : origin[i];
  walk.for_each(all.x, all.dy, [&](int64_t /*offset*/, const Pack& x, const Pack& dy) {
#pragma unroll
    for (int i = 0; i < width; ++i) {
      const C gap = x[i] - origin[i], term = all.dy != nullptr ? dy[i] : gap;
      plain[i] += term;
      weighted[i] += term * gap;
    }
  });
#pragma unroll
  for (int i = 1; i < width; ++i) {
    if (all.is_planar) plain[0] += plain[i], weighted[0] += weighted[i];
  }
#pragma unroll 1
  for (int mask = teams.lane_bit; mask < teams.lane_bit * teams.lanes; mask *= 2) {
#pragma unroll
    for (int i = 0; i < width; ++i) {
      if (i > 0 && all.is_planar) break;
      plain[i] += cuda::shuffle_xor(plain[i], mask);
      weighted[i] += cuda::shuffle_xor(weighted[i], mask);
    }
  }
  if (walk.packs == 0 || walk.lane != 0) return;
  SliceSums<C>* sums = all.of_slice + (walk.sample * all.channels + walk.channel) * all.slices + walk.part;
#pragma unroll
  for (int i = 0; i < width; ++i) {
    if (i == 0 || !all.is_planar) sums[i * all.slices] = {origin[i], plain[i], weighted[i]};
  }
}

/// A block takes a task.
template <class T>
__global__ void __launch_bounds__(1024) group_sums_kernel(GroupCall<T> all) {
  cuda::wait_for_earlier_kernels();
  for (int64_t task = blockIdx.x; task < all.tasks(); task += gridDim.x) {
    const GroupSums total = cuda::block_reduce(all.add_up(task, threadIdx.x, blockDim.x));
    if (threadIdx.x == 0) all.record(task, total);
  }
}

template <class T, int width>
__global__ void __launch_bounds__(group_threads) group_map_kernel(GroupCall<T> all, GroupTeams teams) {
  cuda::wait_for_earlier_kernels();
  using Pack = typename GroupWalk<T, width>::Pack;
  const GroupWalk<T, width> walk(teams);
  if (walk.packs == 0) return;
  GroupMap<Compute<T>> maps[width];
#pragma unroll
  for (int i = 0; i < width; ++i) maps[i] = i > 0 && all.is_planar ? maps[0] : all.map(walk.sample, walk.channel + i);
  walk.for_each(all.x, all.dy, [&](int64_t offset, const Pack& x, const Pack& dy) {
    Pack result;
#pragma unroll
    for (int i = 0; i < width; ++i) result[i] = maps[i](x[i], dy[i]);
    cuda::store(all.out + offset, cuda::convert_pack<T>(result));
  });
}

template <class T, int width>
void launch_group_stages(const Call& call, GroupOp op, const GroupTeams& teams) {
  const GroupCall<T> all(call, op, teams.extent);
  const cuda::LaunchShape pass{cuda::blocks_for(teams.warps, group_threads / cuda::warp_size), group_threads};
  if (op != GroupOp::norm) {
    cuda::launch_early(call, slice_sums_kernel<T, width>, pass, all, teams);
    // A thread adds up about four slices, unless the blocks are many anyway.
    const int64_t slices = std::max(all.per_group, op == GroupOp::gradient ? all.samples : 0) * all.slices;
    const int64_t most_warps = std::clamp<int64_t>(32 * cuda::multiprocessors(call) / all.tasks(), 1, 32);
    const auto warps = static_cast<unsigned>(std::clamp<int64_t>(slices / (4 * cuda::warp_size), 1, most_warps));
    cuda::launch_early(call, group_sums_kernel<T>, {cuda::blocks_for(all.tasks(), 1), warps * cuda::warp_size}, all);
  }
  if (op != GroupOp::statistics) cuda::launch_early(call, group_map_kernel<T, width>, pass, all, teams);
}

void run_groups_on_cuda(const Call& call, GroupOp op) {
  const GroupTeams teams(call);
  with_floating(call.input(0).dtype(), [&]<class T>() {
    (teams.width > 1 ? launch_group_stages<T, cuda::pack_size<T>> : launch_group_stages<T, 1>)(call, op, teams);
  });
}

const bool has_cuda_group_kernels = add_group_kernels(
    DeviceType::cuda, [](const Call& call) { return GroupTeams(call).extent; }, run_groups_on_cuda);

}  // namespace
}  // namespace kiln::normalization
