#include "conv2d/common/repack.h"

#include "conv2d/common/images.h"
#include "kiln/kernel/cuda.cuh"

namespace kiln::detail::conv {
namespace {

constexpr int repack_threads = 256;

template <class T>
struct Bias {
  const T* data;
  int64_t stride;

  explicit Bias(const Tensor& bias)
      : data(bias.defined() ? bias.data<T>() : nullptr), stride(bias.defined() ? bias.stride(0) : 0) {}

  template <class From>
  __device__ T added_to(From value, int64_t channel) const {
    if (data == nullptr) return convert<T>(value);
    return convert<T>(convert<Compute<T>>(value) + convert<Compute<T>>(data[channel * stride]));
  }
};

/// Threads follow the order of `to` in memory, if that is contiguous or channels-last.
template <class To, class From>
__global__ void repack_elements(Images<To> to, Images<From> from, Bias<To> bias, int64_t count, bool channels_last,
                                cuda::Divider by_channels, cuda::Divider by_height, cuda::Divider by_width) {
  for (int64_t i = cuda::thread_index(); i < count; i += cuda::thread_count()) {
    const auto inner = by_channels(i);
    const auto [line, column] = by_width(channels_last ? inner.quotient : i);
    const auto [plane, row] = by_height(line);
    const auto outer = by_channels(plane);
    const int64_t image = channels_last ? plane : outer.quotient;
    const int64_t channel = channels_last ? inner.remainder : outer.remainder;
    *to.at(image, channel, row, column) = bias.added_to(*from.at(image, channel, row, column), channel);
  }
}

/// A thread takes `N` neighbours: `same_channel` says whether they are pixels of one channel or channels of one pixel.
template <class T, int N>
__global__ void add_bias_to_packs(T* y, Bias<T> bias, int64_t packs, bool same_channel, cuda::Divider by_channel_stride,
                                  cuda::Divider by_channels) {
  for (int64_t i = cuda::thread_index(); i < packs; i += cuda::thread_count()) {
    const int64_t channel = by_channels(by_channel_stride(i * N).quotient).remainder;
    auto pack = cuda::load<N>(y + i * N);
#pragma unroll
    for (int j = 0; j < N; ++j) pack[j] = bias.added_to(pack[j], same_channel ? channel : channel + j);
    cuda::store(y + i * N, pack);
  }
}

template <class To, class From>
void repack_as(const Call& call, const Shape& shape, const ImageBuffer& to, const ImageBuffer& from,
               const Tensor& bias) {
  cuda::launch(call, repack_elements<To, From>, {cuda::blocks_for(shape.numel(), repack_threads), repack_threads},
               Images<To>(static_cast<To*>(to.data), to.strides),
               Images<From>(static_cast<From*>(from.data), from.strides), Bias<To>(bias), shape.numel(),
               to.strides[1] == 1, cuda::Divider(shape[1]), cuda::Divider(shape[2]), cuda::Divider(shape[3]));
}

}  // namespace

void repack(const Call& call, const Shape& shape, const ImageBuffer& to, const ImageBuffer& from, const Tensor& bias) {
  if (shape.numel() == 0) return;
  with_floating(to.dtype, [&]<class T>() {
    if (from.dtype == to.dtype) return repack_as<T, T>(call, shape, to, from, bias);
    repack_as<T, Compute<T>>(call, shape, to, from, bias);
  });
}

void add_bias(const Call& call, const Shape& shape, const ImageBuffer& y, const Tensor& bias) {
  with_floating(y.dtype, [&]<class T>() {
    constexpr int n = cuda::pack_size<T>;
    const bool same_channel = y.strides[1] != 1;
    if ((same_channel ? y.strides[1] : shape[1]) % n != 0) return repack(call, shape, y, y, bias);
    const int64_t packs = shape.numel() / n;
    cuda::launch(call, add_bias_to_packs<T, n>, {cuda::blocks_for(packs, repack_threads), repack_threads},
                 static_cast<T*>(y.data), Bias<T>(bias), packs, same_channel, cuda::Divider(y.strides[1]),
                 cuda::Divider(shape[1]));
  });
}

}  // namespace kiln::detail::conv
