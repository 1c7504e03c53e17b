#include "ops.h"

#include <kiln/kernel/named_attrs.h>

#include <algorithm>

using namespace kiln;

namespace example {

// An elementwise op. The functor gives it both kernels: on a GPU, NVRTC compiles it at first use.

KILN_FUNCTOR(Squareplus, floating, (T x), { return (x + math::sqrt(x * x + 4)) / 2; });

const Op& squareplus_op = define_elementwise<Squareplus>({
    .name = "squareplus",
    .keeps = {keep_output()},
    .backward = [](const Backward& b) -> TensorList {
      const Tensor square = b.output() * b.output();
      return {b.grad() * square / (square + 1)};
    },
    .samples = [] { return elementwise_samples(1, -3, 3); },
    .reference = [](const TensorList& in, const Attrs&) -> TensorList {
      return {(in[0] + sqrt(in[0] * in[0] + 4)) / 2};
    },
});

Tensor squareplus(const Tensor& x) { return squareplus_op({x}); }

// A row-wise op, with a kernel for each device. The other one is in unit_rows.cu.

namespace {

void infer(Call& call) {
  const Tensor& x = call.input(0);
  require(x.rank() == 2 && is_floating(x.dtype()), "needs a floating matrix but got ", x.dtype(), ' ', x.shape());
  require(call.attrs<UnitRows>().eps >= 0, "eps is negative: ", call.attrs<UnitRows>().eps);
  call.add_output(x.shape(), x.dtype());
}

template <class T>
void scale_rows(const Call& call) {
  const auto x = call.in_view<T, 2>(0);
  const auto y = call.out_view<T, 2>();
  const auto eps = static_cast<Compute<T>>(call.attrs<UnitRows>().eps);
  parallel_for(x.size(0), grain_for(x.size(1)), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      Compute<T> squares = 0;
      for (int64_t j = 0; j < x.size(1); ++j) squares += x(i, j) * x(i, j);
      const Compute<T> scale = 1 / math::sqrt(squares + eps);
      for (int64_t j = 0; j < x.size(1); ++j) y(i, j) = convert<T>(x(i, j) * scale);
    }
  });
}

void run_on_cpu(const Call& call) {
  with_floating(call.output().dtype(), [&]<class T>() { scale_rows<T>(call); });
}

Tensor lengths(const Tensor& x, const Attrs& attrs) {
  return sqrt(sum(x * x, 1, {.keepdim = true}) + attrs.as<UnitRows>().eps);
}

/// Written in ops, so it runs on either device and differentiates again.
TensorList backward(const Backward& b) {
  const Tensor y = b.output();
  const Tensor along_y = sum(b.grad() * y, 1, {.keepdim = true});
  return {(b.grad() - y * along_y) / lengths(b.input(0), b.raw_attrs())};
}

/// Rows that are shorter than a warp, and longer than a block.
std::vector<Sample> samples() {
  return {{{randn({5, 7}, {DType::f64})}, UnitRows{}}, {{randn({1, 140}, {DType::f64})}, UnitRows{.eps = 0.5}}};
}

}  // namespace

const Op& unit_rows_op = define_op({
    .name = "unit_rows",
    .infer = infer,
    .kernels = {{.name = "rows", .strided = true, .run = run_on_cpu}},
    .keeps = {keep_input(0), keep_output()},
    .backward = backward,
    .samples = samples,
    .reference = [](const TensorList& in, const Attrs& attrs) -> TensorList { return {in[0] / lengths(in[0], attrs)}; },
});

// So that Python can write unit_rows(x, eps=0.5).
const Op& named_unit_rows_op = name_attrs<UnitRows>({{"eps", &UnitRows::eps}}, unit_rows_op);

bool unit_rows_has_cuda_kernel() {
  return std::ranges::any_of(unit_rows_op.kernels(), [](const Kernel& k) { return k.device == DeviceType::cuda; });
}

Tensor unit_rows(const Tensor& x, const UnitRows& attrs) {
  if (unit_rows_has_cuda_kernel()) return unit_rows_op({x}, attrs);
  return unit_rows_op({x.to(Device::cpu())}, attrs).to(x.device());
}

}  // namespace example
