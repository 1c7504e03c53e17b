#pragma once

#include "kiln/detail/kernel_tools.h"

#include "reduce/plan.h"

namespace kiln::detail {

/// The kernel that runs `Engine<Reducer<T>>`, where T is the element of input 0: floating, i64, or u8, as which bools
/// are read too.
template <template <class> class Engine, template <class> class Reducer, class Mode>
Kernel reduction_kernel(const char* name, DeviceType device, Mode mode) {
  const auto with_engine = [mode](const Call& call, const auto& body) {
    const auto typed = [&]<class T>() { return body(Engine<Reducer<T>>(call, mode)); };
    const DType dtype = call.input(0).dtype();
    if (dtype == DType::i64) return typed.template operator()<int64_t>();
    return size_of(dtype) == 1 ? typed.template operator()<uint8_t>() : with_floating(dtype, typed);
  };
  Kernel kernel{.name = name, .device = device, .strided = true, .may_overlap = true, .may_fuse = true};
  kernel.scratch = [=](const Call& call) {
    return with_engine(call, [](const auto& engine) { return engine.scratch_bytes(); });
  };
  kernel.run = [=](const Call& call) { with_engine(call, [&](const auto& engine) { engine.run(call); }); };
  return kernel;
}

}  // namespace kiln::detail
