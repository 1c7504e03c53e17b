// Each direction is two launches: one sums over each channel, and one writes the output. The sums walk x from its end,
// which the kernel before left in the L2 cache, and so leave its start there for the second launch.
#include "kiln/detail/early_launch.cuh"
#include "normalization/channel_walk.cuh"

namespace kiln::normalization {
namespace {

/// A thread sums about the first values that it meets, which cannot lie far out among so few. Threads' means are then
/// merged as offsets from the channel's first value, so that a large mean costs no digits.
template <class T, int width>
__global__ void __launch_bounds__(block_threads, 1)
    statistics_kernel(const T* x, ChannelForward<T> forward, ChannelPlan plan, Moments<Compute<T>>* parts,
                      unsigned* tickets) {
  cuda::wait_for_earlier_kernels();
  using C = Compute<T>;
  using Walk = ChannelWalk<T, width>;
  const auto origin_of = [&](int64_t channel) { return plan.steps > 0 ? convert<C>(x[channel * plan.inner]) : C{0}; };
  const Walk walk(plan);
  Moments<C> own[width] = {};
  if (walk.has_channels()) {
    typename Walk::Pack first{}, sums{}, squares{};
    int count = 0;
    walk.template for_each<true>({x}, [&](int64_t /*offset*/, const typename Walk::Pack& values) {
      if (count++ == 0) first = values;
#pragma unroll
      for (int i = 0; i < width; ++i) {
        const C gap = values[i] - first[i];
        sums[i] += gap;
        squares[i] += gap * gap;
      }
    });
#pragma unroll
    for (int i = 0; i < width; ++i) {
      if (count == 0) break;
      const C gap = sums[i] / static_cast<C>(count);
      own[i] = {static_cast<C>(count), first[i] - origin_of(walk.channel(i)) + gap,
                math::max(squares[i] - sums[i] * gap, C{0})};
    }
  }
  sum_over_tile(own, plan, parts, tickets, [&](int64_t channel, const Moments<C>& moments) {
    forward.record(channel, origin_of(channel) + moments.mean, moments.spread);
  });
}

template <class T, int width>
__global__ void __launch_bounds__(block_threads, 1)
    gradient_sums_kernel(const T* x, const T* dy, ChannelGradient<T> gradient, ChannelPlan plan,
                         SumPair<Compute<T>>* parts, unsigned* tickets) {
  cuda::wait_for_earlier_kernels();
  using C = Compute<T>;
  using Pack = typename ChannelWalk<T, width>::Pack;
  const ChannelWalk<T, width> walk(plan);
  SumPair<C> own[width] = {};
  if (walk.has_channels()) {
    C means[width];
#pragma unroll
    for (int i = 0; i < width; ++i) means[i] = gradient.mean.get(walk.channel(i));
    walk.template for_each<true>({x, dy}, [&](int64_t /*offset*/, const Pack& values, const Pack& grad) {
#pragma unroll
      for (int i = 0; i < width; ++i) own[i] = own[i] + SumPair<C>{grad[i], grad[i] * (values[i] - means[i])};
    });
  }
  sum_over_tile(own, plan, parts, tickets,
                [&](int64_t channel, const SumPair<C>& sums) { gradient.record(channel, sums.plain, sums.weighted); });
}

/// Writes y or dx: each channel's map of the inputs. A block finds its tile's maps once.
template <class T, int width, class Channel, class... Inputs>
__global__ void __launch_bounds__(block_threads, 1)
    map_kernel(T* out, Channel channel, ChannelPlan plan, Inputs... inputs) {
  cuda::wait_for_earlier_kernels();
  using Map = decltype(channel.map(0, false));
  __shared__ Map of_tile[ChannelPlan::max_columns(width)];
  const int64_t first = int64_t{blockIdx.x} * plan.columns;
  if (threadIdx.x < plan.columns && first + threadIdx.x < plan.channels)
    of_tile[threadIdx.x] = channel.map(first + threadIdx.x, blockIdx.y == 0);
  __syncthreads();
  const ChannelWalk<T, width> walk(plan);
  if (!walk.has_channels()) return;
  Map maps[width];
#pragma unroll
  for (int i = 0; i < width; ++i) maps[i] = of_tile[walk.channel(i) - first];
  walk.template for_each<false>({inputs...}, [&](int64_t offset, const auto&... values) {
    typename ChannelWalk<T, width>::Pack result;
#pragma unroll
    for (int i = 0; i < width; ++i) result[i] = maps[i](values[i]...);
    cuda::store(out + offset, cuda::convert_pack<T>(result));
  });
}

/// 16 bytes of elements, if the sizes and addresses allow it, or else 1.
int width_of(const Call& call, bool is_gradient) {
  const AroundDim extent = channel_extent(call);
  const int width = static_cast<int>(16 / size_of(call.input(0).dtype()));
  const bool is_wide =
      is_aligned(call.input(0), 16) && is_aligned(call.output(), 16) && (!is_gradient || is_aligned(call.input(2), 16));
  return is_wide && (extent.inner == 1 ? extent.size : extent.inner) % width == 0 ? width : 1;
}

template <class T, int width>
void normalize(const Call& call) {
  const ChannelPlan plan(call, width);
  const ChannelForward<T> forward(call);
  const T* x = call.in<T>(0);
  if (forward.training) {
    cuda::launch_early(call, statistics_kernel<T, width>, plan.shape(), x, forward, plan,
                       call.scratch<Moments<Compute<T>>>(), call.tickets());
  }
  if (!gives_y(call)) return;
  cuda::launch_early(call, map_kernel<T, width, ChannelForward<T>, const T*>, plan.shape(), call.out<T>(), forward,
                     plan, x);
}

template <class T, int width>
void differentiate(const Call& call) {
  const ChannelPlan plan(call, width);
  const ChannelGradient<T> gradient(call);
  const T *x = call.in<T>(0), *dy = call.in<T>(2);
  cuda::launch_early(call, gradient_sums_kernel<T, width>, plan.shape(), x, dy, gradient, plan,
                     call.scratch<SumPair<Compute<T>>>(), call.tickets());
  cuda::launch_early(call, map_kernel<T, width, ChannelGradient<T>, const T*, const T*>, plan.shape(), call.out<T>(),
                     gradient, plan, x, dy);
}

template <bool is_gradient>
Kernel kernel() {
  const auto scratch = [](const Call& call) -> size_t {
    const ChannelPlan plan(call, width_of(call, is_gradient));
    const size_t partial = (is_gradient ? 2 : 3) * size_of(compute_dtype(call.input(0).dtype()));
    return plan.slices > 1 ? partial * plan.tiles * plan.slices * plan.columns : 0;
  };
  const auto run = [](const Call& call) {
    with_floating(call.input(0).dtype(), [&]<class T>() {
      constexpr int pack = cuda::pack_size<T>;
      const bool is_packed = width_of(call, is_gradient) > 1;
      if constexpr (is_gradient) {
        (is_packed ? differentiate<T, pack> : differentiate<T, 1>)(call);
      } else {
        (is_packed ? normalize<T, pack> : normalize<T, 1>)(call);
      }
    });
  };
  return {.name = {}, .device = DeviceType::cuda, .scratch = scratch, .run = run, .may_overlap = true};
}

const bool has_forward = add_channel_kernels({"batch_norm", "batch_statistics"}, {0}, kernel<false>());
const bool has_gradient = add_channel_kernels({"batch_norm_grad"}, {0, 2}, kernel<true>());

}  // namespace
}  // namespace kiln::normalization
