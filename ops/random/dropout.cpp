#include <kiln/kernel.h>

#include "random/drop_batch.h"

namespace kiln {
namespace {

using detail::DropoutAttrs;

template <class T>
void drop_elements(const Call& call) {
  const auto& attrs = call.attrs<DropoutAttrs>();
  const T* x = call.in<T>(0);
  T* out = call.out<T>();
  const detail::Drop<T> drop(attrs.p);
  const auto write = [&](const detail::BitsBatch& batch, int64_t first, int64_t elements) {
    detail::drop_batch(out + first, x + first, elements, drop, batch);
  };
  detail::for_each_batch(attrs.state, call.in<int64_t>(1), call.output().numel(), 4, write);
}

// The mask is a function of the draw, so the gradient is the same op again and no mask is stored.
const Op& dropout_op = define_op({
    .name = "dropout",
    .infer =
        [](Call& call) {
          const Tensor& x = call.input(0);
          require(is_floating(x.dtype()), "needs a floating dtype but got ", x.dtype());
          call.add_output(x.shape(), x.dtype());
        },
    .kernels = {{.name = "philox",
                 .run =
                     [](const Call& call) {
                       with_floating(call.input(0).dtype(), [&]<class T>() { drop_elements<T>(call); });
                     }}},
    .keeps = {keep_input(1)},
    .backward = [](const Backward& b) -> TensorList {
      return {dropout_op({b.grad(), b.input(1)}, b.raw_attrs())};
    },
    .samples =
        [] {
          const auto sample = [](const Shape& shape, double p) {
            return Sample{{randn(shape, {.dtype = DType::f64}), Tensor()}, DropoutAttrs{{1, 2}, p}};
          };
          return std::vector<Sample>{sample({3, 7}, 0.3), sample({4}, 1), sample({}, 0.1), sample({0, 2}, 0.5)};
        },
});

}  // namespace

Tensor dropout(const Tensor& x, double p, bool training) {
  require_in("dropout", p >= 0 && p <= 1, "p must lie in [0, 1] but is ", p);
  if (!training || p == 0) return x;
  const Draw draw = next_draw(x.device());
  return dropout_op({x, draw.base}, DropoutAttrs{draw.state, p});
}

}  // namespace kiln
