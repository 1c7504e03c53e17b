#pragma once

#include "pool/average.h"
#include "view/greatest_offset.h"

namespace kiln::detail {

/// Whether the call's channels make whole packs, its offsets fit a `PixelIndex`, and any positions are bytes.
inline bool can_take_packs(const Call& call, int pack) {
  return all_tensors(call, [&](const Tensor& tensor) {
    return tensor.size(-3) % pack == 0 && tensor.dtype() != DType::i32 &&
           std::max(tensor.numel(), greatest_offset(tensor)) <= INT32_MAX;
  });
}

/// The same, where each pack also moves in one access.
inline bool lies_in_packs(const Call& call, int pack) {
  return call.attrs<PoolAttrs>().channels_last && can_take_packs(call, pack) &&
         all_tensors(call, [&](const Tensor& tensor) { return has_channel_packs(tensor, pack); });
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
    add<run_strided<FindMaxima>, run_packed_maxima>("max_pool2d");
    add<run_strided<GatherGradient>, run_packed_gradient>("max_pool2d_grad");
    add_kernel("max_pool2d_pick", strided_kernel(run_strided<PickWinners>));
    add<run_average<false, false>, run_average<true, false>>("avg_pool2d");
    add<run_average<false, true>, run_average<true, true>>("avg_pool2d_grad");
    return true;
  }

 private:
  using Run = void (*)(const Call&);

  static int pack_of(const Call& call) { return Walk::pack(size_of(call.input(0).dtype())); }

  template <Run single, Run packed>
  static void add(const char* op) {
    const Run any = [](const Call& call) {
      const bool has_small_windows =
          call.input(0).numel() <= 16 * call.output().numel();  // large ones need the threads
      (Walk::device == DeviceType::cuda && has_small_windows && can_take_packs(call, pack_of(call)) ? packed
                                                                                                    : single)(call);
    };
    add_kernel(op, strided_kernel(any));
    Kernel kernel = strided_kernel(packed);
    kernel.name = "channels_last";
    kernel.priority = 1;
    kernel.accepts = [](const Call& call) { return lies_in_packs(call, pack_of(call)); };
    add_kernel(op, kernel);
  }

  static Kernel strided_kernel(Run run) {
    return {.name = "strided", .device = Walk::device, .strided = true, .run = run, .may_overlap = true};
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
