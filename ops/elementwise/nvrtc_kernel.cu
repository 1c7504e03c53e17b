// Host code only. It is a .cu file because it fills the structs of the device headers.
#include <map>
#include <memory>
#include <mutex>

#include "elementwise/functor_kernels.h"
#include "kiln/detail/functor_source.h"
#include "kiln/kernel/elementwise.cuh"

namespace kiln::detail {
namespace {

struct Loaded {
  rtc::Function flat, rows, general;
};

/// One functor's kernels, for each GPU and dtype that it has met.
class LoadedKernels {
 public:
  explicit LoadedKernels(const FunctorText& functor) : functor_(functor) {}

  Loaded get(Device device, DType dtype) {
    std::unique_lock lock(mutex_);
    const std::pair key(device.index(), dtype);
    if (const auto found = loaded_.find(key); found != loaded_.end()) return found->second;
    lock.unlock();
    const Loaded made = load(device, dtype);
    lock.lock();
    return loaded_.emplace(key, made).first->second;
  }

 private:
  Loaded load(Device device, DType dtype) const {
    const rtc::Source source = elementwise_source(functor_, dtype);
    try {
      const rtc::Function general = rtc::load(source, device, "elementwise_general");
      if (!is_floating(dtype)) return {{}, {}, general};
      return {rtc::load(source, device, "elementwise_flat"), rtc::load(source, device, "elementwise_rows"), general};
    } catch (const OutOfMemory&) {
      throw;
    } catch (const Error& error) {
      fail("cannot make a CUDA kernel for ", dtype,
           " from its functor. Unless add_elementwise_cuda_kernel is called in a .cu file, the body is compiled at run "
           "time, and sees only kiln::math and <cmath>. ",
           error.what());
    }
  }

  FunctorText functor_;
  std::mutex mutex_;
  std::map<std::pair<int, DType>, Loaded> loaded_;
};

template <class T, int Arity>
void launch_loop(const Call& call, const Loaded& kernels, const ElementwiseLoop& loop, Packing packing, int width) {
  const auto launch = [&](rtc::Function function, auto argument) {
    void* arguments[] = {&argument};
    const unsigned blocks = cuda::blocks_for(loop.count / width, elementwise_threads);
    rtc::launch(function, {{blocks, 1, 1}, {elementwise_threads, 1, 1}}, arguments, call.stream());
  };
  if (packing == Packing::flat) return launch(kernels.flat, flat_operands<T, Arity>(loop));
  launch(packing == Packing::rows ? kernels.rows : kernels.general, device_loop<T, Arity>(loop, width));
}

template <class T>
auto launcher_for(int arity) {
  static_assert(max_operands == 4);
  return std::array{launch_loop<T, 1>, launch_loop<T, 2>, launch_loop<T, 3>, launch_loop<T, 4>}[arity - 1];
}

void run_loaded(const Call& call, Domain domain, LoadedKernels& kernels) {
  const DType dtype = operand_dtype(call, domain);
  const ElementwiseLoop loop = loop_of(call, domain);
  const Packing packing =
      is_floating(dtype) ? packing_of(loop, dtype, loop.out.dtype, packed_width(dtype)) : Packing::none;
  const auto launcher = loop.compute == DType::f32   ? launcher_for<float>(loop.arity)
                        : loop.compute == DType::f64 ? launcher_for<double>(loop.arity)
                                                     : launcher_for<int64_t>(loop.arity);
  launcher(call, kernels.get(call.device(), dtype), loop, packing, packing == Packing::none ? 1 : packed_width(dtype));
}

}  // namespace

std::optional<Kernel> nvrtc_kernel(const FunctorText& functor) {
  const auto kernels = std::make_shared<LoadedKernels>(functor);
  const Domain domain = functor.domain;
  const auto prepare = [kernels, domain](const Call& call) {
    kernels->get(call.device(), operand_dtype(call, domain));
    return size_t{0};
  };
  return Kernel{.name = nvrtc_kernel_name,
                .device = DeviceType::cuda,
                .priority = -1,
                .strided = true,
                .scratch = prepare,
                .run = [kernels, domain](const Call& call) { run_loaded(call, domain, *kernels); },
                .may_overlap = true,
                .may_fuse = true};
}

}  // namespace kiln::detail
