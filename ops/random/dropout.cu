#include "kiln/detail/kernel_tools.h"
#include "random/distributions.h"

namespace kiln {
namespace {

constexpr int block_size = 256;

/// Elements for each thread of dropout: whole counters, and at least 16 bytes.
template <class T>
constexpr int drop_size = cuda::pack_size<T> > 4 ? cuda::pack_size<T> : 4;

template <class T>
__global__ void dropout_kernel(const T* x, T* out, int64_t total, bool aligned, detail::Drop<T> drop, RandomState state,
                               const int64_t* base) {
  constexpr int size = drop_size<T>;
  const Philox philox(state, base);
  for (int64_t first = cuda::thread_index() * size; first < total; first += cuda::thread_count() * size) {
    const bool whole = aligned && first + size <= total;
    cuda::Pack<T, size> values;
    if (whole) {
      values = cuda::load<size>(x + first);
    } else {
#pragma unroll
      for (int i = 0; i < size; ++i) values[i] = first + i < total ? x[first + i] : T{};
    }

    cuda::Pack<Compute<T>, size> kept;
#pragma unroll
    for (int i = 0; i < size; i += 4) {
      const Philox::Bits bits = philox(static_cast<uint64_t>(first + i) / 4);
#pragma unroll
      for (int word = 0; word < 4; ++word) kept[i + word] = drop(values[i + word], bits.word[word]);
    }
    values = cuda::convert_pack<T>(kept);

    if (whole) {
      cuda::store(out + first, values);
    } else {
#pragma unroll
      for (int i = 0; i < size; ++i) {
        if (first + i < total) out[first + i] = values[i];
      }
    }
  }
}

void drop_elements(const Call& call) {
  const Tensor& x = call.input(0);
  const auto& attrs = call.attrs<detail::DropoutAttrs>();
  with_floating(x.dtype(), [&]<class T>() {
    cuda::launch(call, dropout_kernel<T>, {cuda::blocks_for(x.numel(), block_size * drop_size<T>), block_size},
                 call.in<T>(0), call.out<T>(), x.numel(), is_aligned(x, 16) && is_aligned(call.output(), 16),
                 detail::Drop<T>(attrs.p), attrs.state, call.in<int64_t>(1));
  });
}

const Kernel& dropout_cuda = add_kernel(
    "dropout",
    {.name = "philox", .device = DeviceType::cuda, .run = drop_elements, .may_overlap = true, .may_fuse = true});

}  // namespace
}  // namespace kiln
