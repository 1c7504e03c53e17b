#pragma once

#include "kiln/detail/kernel_tools.h"

#include "reduce/plan.h"

namespace kiln::detail {

template <class Mode>
auto mode_for(const Call& call, const Mode& mode) {
  if constexpr (std::is_invocable_v<Mode, const Call&>) {
    return mode(call);
  } else {
    return mode;
  }
}

/// The kernel that runs `Engine<Reducer<T>>`, where T is the element of input 0: floating, i64, or u8, as which bools
/// are read too. `mode` is the reducer's, or a function that finds it from the call.
template <template <class> class Engine, template <class> class Reducer, class Mode>
Kernel reduction_kernel(const char* name, DeviceType device, Mode mode) {
  const auto with_engine = [mode](const Call& call, const auto& body) {
    const auto typed = [&]<class T>() { return body(Engine<Reducer<T>>(call, mode_for(call, mode))); };
    const DType dtype = call.input(0).dtype();
    if constexpr (!Centred<Reducer<float>>) {
      if (dtype == DType::i64) return typed.template operator()<int64_t>();
      if (size_of(dtype) == 1) return typed.template operator()<uint8_t>();
    }
    return with_floating(dtype, typed);
  };
  Kernel kernel{.name = name, .device = device, .strided = true, .may_overlap = true, .may_fuse = true};
  kernel.scratch = [=](const Call& call) {
    return with_engine(call, [](const auto& engine) { return engine.scratch_bytes(); });
  };
  kernel.run = [=](const Call& call) { with_engine(call, [&](const auto& engine) { engine.run(call); }); };
  return kernel;
}

}  // namespace kiln::detail
