#include "pool/geometry.h"

// With an even height and width, all the images are one tall matrix of row pairs. A thread takes `Windows`
// neighbouring windows, which is one access to each of the two rows.
namespace kiln::detail {
namespace {

constexpr int block_size = 256;

struct RowPairs {
  int64_t windows, width;
  cuda::Divider by_line;

  /// Where a window starts in the upper row.
  __device__ __forceinline__ int64_t upper(int64_t window) const {
    return 2 * window + by_line(window).quotient * width;
  }
};

template <class T, int Windows>
__global__ void forward_kernel(const T* __restrict__ x, T* __restrict__ out, uint8_t* __restrict__ positions,
                               RowPairs pairs) {
  for (int64_t first = cuda::thread_index() * Windows; first < pairs.windows; first += cuda::thread_count() * Windows) {
    const T* start = x + pairs.upper(first);
    const auto upper = cuda::convert_pack<Compute<T>>(cuda::load<2 * Windows>(start));
    const auto lower = cuda::convert_pack<Compute<T>>(cuda::load<2 * Windows>(start + pairs.width));
    cuda::Pack<Compute<T>, Windows> best;
    cuda::Pack<uint8_t, Windows> winners;
#pragma unroll
    for (int i = 0; i < Windows; ++i) {
      best[i] = max_of_four(upper[2 * i], upper[2 * i + 1], lower[2 * i], lower[2 * i + 1], winners[i]);
    }
    cuda::store(out + first, cuda::convert_pack<T>(best));
    cuda::store(positions + first, winners);
  }
}

template <class T, int Windows>
__global__ void backward_kernel(const T* __restrict__ grad, const uint8_t* __restrict__ positions, T* __restrict__ out,
                                RowPairs pairs) {
  for (int64_t first = cuda::thread_index() * Windows; first < pairs.windows; first += cuda::thread_count() * Windows) {
    const auto values = cuda::load<Windows>(grad + first);
    const auto winners = cuda::load<Windows>(positions + first);
    T* start = out + pairs.upper(first);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      cuda::Pack<T, 2 * Windows> pack;
#pragma unroll
      for (int i = 0; i < 2 * Windows; ++i) pack[i] = winners[i / 2] == 2 * row + i % 2 ? values[i / 2] : T{};
      cuda::store(start + row * pairs.width, pack);
    }
  }
}

template <class T, int Windows>
void launch_pairs(const Call& call) {
  const PoolAxis columns = call.attrs<PoolAttrs>().columns;
  if constexpr (Windows > 1) {
    if (columns.output % Windows != 0) return launch_pairs<T, Windows / 2>(call);
  }
  const bool is_gradient = call.has_input(1);
  const Shape& pooled = (is_gradient ? call.input(0) : call.output()).shape();
  const RowPairs pairs{pooled.numel(), columns.input, cuda::Divider(columns.output)};
  const cuda::LaunchShape shape{cuda::blocks_for(pairs.windows, block_size * Windows), block_size};
  if (is_gradient) {
    cuda::launch(call, backward_kernel<T, Windows>, shape, call.in<T>(0), call.in<uint8_t>(1), call.out<T>(), pairs);
  } else {
    cuda::launch(call, forward_kernel<T, Windows>, shape, call.in<T>(0), call.out<T>(), call.out<uint8_t>(1), pairs);
  }
}

bool has_whole_pairs(const Call& call) {
  const auto& attrs = call.attrs<PoolAttrs>();
  return is_contiguous_2x2(call) && attrs.rows.input % 2 == 0 && attrs.columns.input % 2 == 0 &&
         all_tensors(call, [](const Tensor& tensor) { return is_aligned(tensor, 16); });
}

void run_pairs(const Call& call) {
  with_floating(call.input(0).dtype(), [&]<class T>() { launch_pairs<T, cuda::pack_size<T> / 2>(call); });
}

Kernel two_by_two() {
  return {.name = "2x2",
          .device = DeviceType::cuda,
          .priority = 2,
          .strided = true,
          .accepts = has_whole_pairs,
          .run = run_pairs,
          .may_overlap = true};
}

const Kernel& forward_2x2 = add_kernel("max_pool2d", two_by_two());
const Kernel& grad_2x2 = add_kernel("max_pool2d_grad", two_by_two());

}  // namespace
}  // namespace kiln::detail
