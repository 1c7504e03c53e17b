#include <utility>

#include "copy/elements.h"
#include "kiln/detail/op_attrs.h"
#include "kiln/kernel.h"
#include "remap/remap.h"

namespace kiln {
namespace {

using detail::FlipAttrs;

void run_flip(const Call& call) {
  detail::AxisMaps axes;
  for (int dim = 0; dim < max_rank; ++dim) axes[dim].reversed = call.attrs<FlipAttrs>().reverses[dim];
  detail::run_remap(call, axes, 0);
}

const Op& flip_op = define_op({
    .name = "flip",
    .infer =
        [](Call& call) {
          const Tensor& x = call.input(0);
          call.add_output(x.shape(), x.dtype(), strides_like(x.shape(), x));
        },
    .kernels = detail::copying_kernels(run_flip),
    .backward = [](const Backward& b) -> TensorList { return {flip_op({b.grad()}, b.raw_attrs())}; },
    .samples = []() -> std::vector<Sample> {
      return {{{randn({2, 3, 8}, {DType::f64})}, FlipAttrs{{true, false, true}}},
              {{randn({3, 4}, {DType::f64})}, FlipAttrs{{true}}},
              {{randn({}, {DType::f64})}, FlipAttrs{{true}}}};
    },
});

}  // namespace

Tensor flip(const Tensor& x, const Dims& dims) {
  FlipAttrs attrs;
  for (const int64_t given : dims) {
    const int dim = wrap_dim("flip", given, x.rank());
    require_in("flip", !std::exchange(attrs.reverses[dim], true), "dimension ", dim, " appears twice in ", dims);
  }
  return flip_op({x}, attrs);
}

}  // namespace kiln
