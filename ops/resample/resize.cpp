#include "resample/resize.h"

#include <algorithm>
#include <array>
#include <span>
#include <vector>

namespace kiln::resize {
namespace {

void infer(Call& call) {
  const Tensor& x = call.input(0);
  const auto own = call.attrs<Attributes>();
  const DType dtype = own.dtype.value_or(x.dtype());
  require(is_floating(x.dtype()) && is_floating(dtype), "needs floating dtypes but got ", x.dtype(), " and ", dtype);
  require(dtype == x.dtype() || dtype == compute_dtype(x.dtype()) || compute_dtype(dtype) == x.dtype(), "cannot give ",
          dtype, " from ", x.dtype());
  const auto [sources, entries] = own.is_transposed ? std::pair(own.to, own.from) : std::pair(own.from, own.to);
  Shape shape = x.shape();
  require(own.dim >= 0 && own.dim < x.rank() && shape[own.dim] == sources && std::min(sources, entries) > 0,
          "cannot resize dimension ", own.dim, " of ", shape, " from ", sources, " to ", entries, " entries");
  shape[own.dim] = entries;
  call.add_output(shape, dtype);
}

/// The terms of all entries, found once for all lines.
template <class C>
struct Terms {
  explicit Terms(const Sizes& sizes) {
    for (int64_t entry = 0; entry < sizes.entries; ++entry) {
      sizes.attributes.for_each_term<C>(
          entry, [&](int64_t source, C weight) { all.emplace_back(source * sizes.inner, weight); });
      starts.push_back(all.size());
    }
  }
  std::span<const std::pair<int64_t, C>> of(int64_t entry) const {
    return {all.data() + starts[entry], all.data() + starts[entry + 1]};
  }

  std::vector<std::pair<int64_t, C>> all;  // offsets and weights
  std::vector<size_t> starts{0};
};

template <class C, class In, class Out>
void mix_rows(std::span<const std::pair<int64_t, C>> terms, const In* x, Out* y, int64_t inner) {
  constexpr int64_t chunk = 256;
  if (inner == 1) {
    C sum = 0;
    for (const auto& [offset, weight] : terms) sum += weight * convert<C>(x[offset]);
    *y = convert<Out>(sum);
    return;
  }
  for (int64_t first = 0; first < inner; first += chunk) {
    const int64_t count = std::min(chunk, inner - first);
    std::array<C, chunk> sums;
    std::fill_n(sums.begin(), count, C{0});
    for (const auto& [offset, weight] : terms) {
      for (int64_t i = 0; i < count; ++i) sums[i] += weight * convert<C>(x[offset + first + i]);
    }
    for (int64_t i = 0; i < count; ++i) y[first + i] = convert<Out>(sums[i]);
  }
}

void run_on_cpu(const Call& call) {
  const Sizes sizes(call);
  with_types(call, [&]<class In, class Out>() {
    const Terms<Compute<In>> terms(sizes);
    const In* const x = call.in<In>(0);
    Out* const y = call.out<Out>();
    parallel_for(call.output().numel() / sizes.inner, parallel_grain / sizes.inner + 1,
                 [&](int64_t begin, int64_t end) {
                   const In* line = x + begin / sizes.entries * sizes.sources * sizes.inner;
                   for (int64_t row = begin, entry = begin % sizes.entries; row < end; ++row) {
                     mix_rows(terms.of(entry), line, y + row * sizes.inner, sizes.inner);
                     if (++entry < sizes.entries) continue;
                     entry = 0;
                     line += sizes.sources * sizes.inner;
                   }
                 });
  });
}

std::vector<Sample> samples() {
  const auto sample = [](const Shape& shape, const Attributes& attributes) {
    return Sample{{randn(shape, {DType::f64})}, attributes};
  };
  return {sample({2, 3, 8}, {.dim = 1, .from = 3, .to = 7, .step = 3.0 / 7}),
          sample({2, 7, 4}, {.dim = 1, .from = 3, .to = 7, .step = 3.0 / 7, .is_transposed = true}),
          sample({3, 9}, {.dim = 1, .from = 9, .to = 3, .step = 4, .align_corners = true}),
          sample({2, 3}, {.dim = 0, .from = 11, .to = 2, .step = 5.5, .is_transposed = true}),
          sample({5, 2}, {.dim = 0, .from = 1, .to = 5, .step = 0, .align_corners = true, .is_transposed = true}),
          sample({0, 2}, {.dim = 1, .from = 2, .to = 4, .step = 0.5})};
}

const Op& resize_op = define_op({
    .name = "resize",
    .infer = infer,
    .kernels = {{.name = "terms", .run = run_on_cpu}},
    .backward = [](const Backward& b) -> TensorList {
      Attributes transposed = b.attrs<Attributes>();
      transposed.is_transposed = !transposed.is_transposed;
      transposed.dtype = b.input_dtype(0);
      return {resize_op({b.grad()}, transposed)};
    },
    .samples = samples,
});

}  // namespace

Tensor apply(const Tensor& x, const Attributes& attributes) { return resize_op({x}, attributes); }

}  // namespace kiln::resize
