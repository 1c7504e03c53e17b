#pragma once

#include "pool/average.h"
#include "view/greatest_offset.h"

namespace kiln::detail {

/// Whether the call's tensors hold their channels in aligned packs of `pack` neighbours, and any positions are bytes.
inline bool has_channel_packs(const Call& call, int pack) {
  const auto packed = [&](const Tensor& tensor) {
    for (int dim = 0; dim < tensor.rank(); ++dim) {
      const int64_t size = tensor.shape()[dim], stride = tensor.strides()[dim];
      const bool fits = dim == tensor.rank() - 3 ? stride == 1 && size % pack == 0 : size == 1 || stride % pack == 0;
      if (!fits) return false;
    }
    return is_aligned(tensor, 16) && tensor.dtype() != DType::i32 &&
           std::max(tensor.numel(), greatest_offset(tensor)) <= INT32_MAX;
  };
  return all_tensors(call, packed);
}

/// Makes kernels of the functors of pixels.h and average.h. A `Walk` is a device's part in them:
///
///     static constexpr DeviceType device;
///     static constexpr int pack(size_t element_bytes);                // the channels that move together
///     template <int Pack> static void for_each(call, shape, functor);  // runs it over the pixels of `shape`
template <class Walk>
class PixelKernels {
 public:
  static bool add_all() {
    add("max_pool2d", run_strided<FindMaxima>, run_packed_maxima);
    add("max_pool2d_grad", run_strided<GatherGradient>, run_packed_gradient);
    add("max_pool2d_pick", run_strided<PickWinners>, nullptr);
    add("avg_pool2d", run_average<false, false>, run_average<true, false>);
    add("avg_pool2d_grad", run_average<false, true>, run_average<true, true>);
    return true;
  }

 private:
  static void add(const char* op, void (*strided)(const Call&), void (*packed)(const Call&)) {
    Kernel kernel{.name = "strided", .device = Walk::device, .strided = true, .run = strided, .may_overlap = true};
    add_kernel(op, kernel);
    if (packed == nullptr) return;
    kernel.name = "channels_last";
    kernel.priority = 1;
    kernel.accepts = can_pack;
    kernel.run = packed;
    add_kernel(op, kernel);
  }

  static bool can_pack(const Call& call) {
    return call.attrs<PoolAttrs>().channels_last && has_channel_packs(call, Walk::pack(size_of(call.input(0).dtype())));
  }

  template <template <class, class, int> class Functor>
  static void run_strided(const Call& call) {
    with_floating(call.input(0).dtype(), [&]<class T>() {
      if (call.attrs<PoolAttrs>().position_dtype() == DType::u8) {
        Walk::template for_each<1>(call, call.output().shape(), Functor<T, uint8_t, 1>(call));
      } else {
        Walk::template for_each<1>(call, call.output().shape(), Functor<T, int32_t, 1>(call));
      }
    });
  }

  template <template <class, class, int> class Functor>
  static void run_packed(const Call& call, const Shape& shape) {
    with_floating(call.input(0).dtype(), [&]<class T>() {
      constexpr int pack = Walk::pack(sizeof(T));
      Walk::template for_each<pack>(call, shape, Functor<T, uint8_t, pack>(call));
    });
  }

  static void run_packed_maxima(const Call& call) { run_packed<FindMaxima>(call, call.output().shape()); }

  static void run_packed_gradient(const Call& call) {
    if (call.attrs<PoolAttrs>().is_tiling()) return run_packed<ScatterGradient>(call, call.input(0).shape());
    run_packed<GatherGradient>(call, call.output().shape());
  }

  template <bool is_packed, bool is_gradient>
  static void run_average(const Call& call) {
    with_floating(call.input(0).dtype(), [&]<class T>() {
      constexpr int pack = is_packed ? Walk::pack(sizeof(T)) : 1;
      Walk::template for_each<pack>(call, call.output().shape(), Average<T, pack, is_gradient>(call));
    });
  }
};

}  // namespace kiln::detail
