// recurrence(a, b) gives y[i] = a[i] * y[i - 1] + b[i] along a dimension, starting from 0. Without b it starts from 1,
// and is the running product. Its gradient is a recurrence from the other end, which needs no division, and so is right
// where a is 0.
#include <array>

#include "cumsum/segments.h"
#include "elementwise/widened.h"
#include "kiln/autocast.h"
#include "kiln/kernel.h"

namespace kiln {
namespace scan {
namespace {

void infer_recurrence(Call& call) {
  const Tensor& a = call.input(0);
  require(is_floating(a.dtype()) || a.dtype() == DType::i64, "input is ", a.dtype(), " but must be floating or i64");
  wrap_dim("recurrence", call.attrs<Attributes>().dim, a.rank());
  require(!call.has_input(1) || (call.input(1).shape() == a.shape() && call.input(1).dtype() == a.dtype()),
          "the terms must be like the factors, ", a.dtype(), ' ', a.shape());
  call.add_output(a.shape(), a.dtype());
}

/// Takes `width` neighbouring lines side by side. Integers are unsigned, so that overflow wraps.
template <int64_t most, class T>
void recur(const AroundDim extent, bool reverse, int64_t width, const T* a, const T* b, T* y) {
  using Total = std::conditional_t<std::is_integral_v<T>, uint64_t, double>;
  std::array<Total, most> totals;
  totals.fill(b != nullptr ? 0 : 1);
  for (int64_t i = 0; i < extent.size; ++i) {
    const int64_t at = (reverse ? extent.size - 1 - i : i) * extent.inner;
#pragma omp simd
    for (int64_t lane = 0; lane < (most == 1 ? 1 : width); ++lane) {
      const Total product = totals[lane] * convert<Total>(a[at + lane]);
      totals[lane] = b != nullptr ? product + convert<Total>(b[at + lane]) : product;
      y[at + lane] = convert<T>(totals[lane]);
    }
  }
}

void recur_on_cpu(const Call& call) {
  constexpr int64_t panel = 64;
  const AroundDim extent = extent_of(call);
  const int64_t panels = ceil_div(extent.inner, panel), work = extent.size * std::min(panel, extent.inner);
  const bool reverse = call.attrs<Attributes>().reverse;
  with_element(call, [&]<class T>() {
    const T *a = call.in<T>(0), *b = call.in<T>(1);
    T* y = call.out<T>();
    parallel_for(extent.outer * panels, grain_for(work), [&](int64_t begin, int64_t end) {
      for (int64_t at = begin * extent.size; extent.inner == 1 && at < end * extent.size; at += extent.size)
        recur<1>(extent, reverse, 1, a + at, b != nullptr ? b + at : nullptr, y + at);
      for (int64_t task = begin; extent.inner > 1 && task < end; ++task) {
        const int64_t column = task % panels * panel, at = task / panels * extent.size * extent.inner + column;
        recur<panel>(extent, reverse, std::min(panel, extent.inner - column), a + at, b != nullptr ? b + at : nullptr,
                     y + at);
      }
    });
  });
}

/// For each element, the one that a recurrence in this direction passes before it, or else `first`.
Tensor elements_before(const Tensor& x, const Attributes& attributes, int first) {
  const auto [dim, reverse] = attributes;
  if (x.rank() == 0 || x.size(dim) <= 1) return full_like(x, first);
  const Tensor start = full_like(x.slice(dim, 0, 1), first);
  return reverse ? cat({x.slice(dim, 1), start}, dim) : cat({start, x.slice(dim, 0, -1)}, dim);
}

const Op& recurrence_op = define_op({
    .name = "recurrence",
    .infer = infer_recurrence,
    .kernels = {{.name = "lines", .run = recur_on_cpu}},
    .keeps = {keep_input(0), keep_output(0, 0)},
    .backward = [](const Backward& b) -> TensorList {
      const Attributes forward = b.attrs<Attributes>(), back{forward.dim, !forward.reverse};
      const Tensor carried = recurrence_op({elements_before(b.input(0), back, 0), b.grad()}, back);
      TensorList grads = {b.needs(0) ? carried * elements_before(b.output(), forward, b.has_input(1) ? 0 : 1)
                                     : Tensor()};
      if (b.has_input(1)) grads.push_back(carried);
      return grads;
    },
    .samples = []() -> std::vector<Sample> {
      const auto values = [](const Shape& shape) { return rand(shape, {DType::f64}) * 2 - 1; };
      return {{{values({5, 3})}, Attributes{1, false}},
              {{values({1, 37}), values({1, 37})}, Attributes{1, true}},
              {{values({2, 4, 3}), values({2, 4, 3})}, Attributes{1, false}},
              {{values({})}, Attributes{0, false}},
              {{randint(-9, 9, {3, 5})}, Attributes{0, true}}};
    },
});

}  // namespace
}  // namespace scan

Tensor cumprod(const Tensor& x, int64_t dim) {
  const scan::Attributes attributes{wrap_dim("cumprod", dim, x.rank()), false};
  const Tensor input = is_floating(x.dtype()) ? autocast_up(x) : x.to(DType::i64);
  return scan::recurrence_op({widened(input)}, attributes).to(input.dtype());
}

}  // namespace kiln
