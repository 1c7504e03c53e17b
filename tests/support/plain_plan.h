#pragma once

#include <kiln/detail/epilogue.h>
#include <kiln/detail/functor_source.h>
#include <kiln/kernel.h>

// Runs an `EpiloguePlan` outside a compiled step, with a store that only writes, so that `check_op` can take it.
namespace kiln::test {

/// A store for a kernel that holds its tiles.
inline constexpr const char* plain_held_store = R"(
template <class T>
struct PlainHeldStore {
  T* c;
  int columns;

  template <class Held>
  void finish(const Held& held) const {
    for (int i = threadIdx.x; i < Held::rows * Held::columns; i += Held::threads) {
      const int row = i / Held::columns, column = i % Held::columns;
      if (held.top + row < held.all_rows && held.left + column < columns)
        c[(held.top + row) * columns + held.left + column] = Held::values()[row * Held::pitch + column];
    }
  }
};
)";

/// A kernel "plain0", "plain1" and so on for each body.
inline detail::rtc::Source plain_source(const std::string& header, const std::vector<detail::KernelBody>& bodies,
                                        DType dtype, bool holds = false) {
  const char* const type = detail::type_in_source(dtype);
  std::string text =
      detail::concat("#include \"", header, "\"\nnamespace kiln::detail {\n", holds ? plain_held_store : "");
  const std::string store = holds ? detail::concat("PlainHeldStore<", type, ">{c, arguments.product.b.count}")
                                  : detail::concat("PlainStore<", type, ">{c, packs}");
  for (size_t i = 0; i < bodies.size(); ++i) {
    text += detail::concat("extern \"C\" __global__ void __launch_bounds__(", bodies[i].threads, ", 1) ",
                           bodies[i].cluster > 1 ? "__cluster_dims__(2) " : "", "plain", i, "(const __grid_constant__ ",
                           bodies[i].arguments, " arguments, ", type, "* c, bool packs) {", bodies[i].function,
                           "(arguments, ", store, "); }\n");
  }
  return {.text = text + "}\n", .headers = detail::device_headers()};
}

class PlainEpilogue final : public detail::Epilogue {
 public:
  PlainEpilogue(const Call& call, detail::EpiloguePlan plan) : call_(call), plan_(std::move(plan)) {
    const detail::rtc::Source source =
        plain_source(plan_.header, plan_.bodies, call.output().dtype(), plan_.held_tiles > 0);
    for (size_t i = 0; i < plan_.bodies.size(); ++i)
      functions_.push_back(detail::rtc::load(source, call.device(), detail::concat("plain", i).c_str()));
  }

  size_t scratch() const { return plan_.scratch; }
  void run() const { plan_.run(call_, *this); }

  Finisher finisher() const override { return {}; }
  void launch(size_t body, const detail::BlockGrid& grid, const void* arguments) const override {
    void* c = call_.output().raw_data();
    bool takes_packs = is_aligned(call_.output(), 16) && plan_.width >= (body == 0 ? 8 : 4);
    void* all[] = {const_cast<void*>(arguments), static_cast<void*>(&c), &takes_packs};
    const auto shared_bytes = static_cast<unsigned>(grid.shared_bytes);
    detail::rtc::launch(functions_[body], {{grid.x, grid.y, 1}, {plan_.bodies[body].threads, 1, 1}, shared_bytes}, all,
                        call_.stream());
  }

 private:
  const Call& call_;
  detail::EpiloguePlan plan_;
  std::vector<detail::rtc::Function> functions_;
};

/// A kernel that comes after all of an op's own.
inline Kernel plain_kernel(std::optional<detail::EpiloguePlan> (*plan_of)(const Call&),
                           const char* name = "pipelined") {
  return {.name = name,
          .device = DeviceType::cuda,
          .priority = -1,
          .strided = true,
          .accepts = [=](const Call& call) { return plan_of(call).has_value(); },
          .scratch = [=](const Call& call) { return PlainEpilogue(call, plan_of(call).value()).scratch(); },
          .run = [=](const Call& call) { PlainEpilogue(call, plan_of(call).value()).run(); }};
}

}  // namespace kiln::test
