#include "softmax/softmax.h"

#include "elementwise/widened.h"
#include "kiln/autocast.h"
#include "kiln/kernel.h"
#include "softmax/rows_cpu.h"

namespace kiln {
namespace rows {
namespace {

void infer(Call& call) {
  const Tensor& x = call.input(0);
  require(is_floating(x.dtype()), "input is ", x.dtype(), " but must be floating");
  const int dim = call.attrs<Attributes>().dim;
  require(dim >= 0 && dim < std::max(x.rank(), 1), "dimension ", dim, " is out of range for ", x.shape());
  call.add_output(x.shape(), x.dtype());
}

void infer_grad(Call& call) {
  const Tensor& y = call.input(0);
  const Tensor& dy = call.input(1);
  require(dy.shape() == y.shape() && dy.dtype() == y.dtype(), "dy is ", dy.dtype(), " ", dy.shape(), " but y is ",
          y.dtype(), " ", y.shape());
  infer(call);
}

std::vector<Sample> samples() {
  const auto sample = [](const Shape& shape, int dim) { return Sample{{randn(shape, {DType::f64})}, Attributes{dim}}; };
  return {sample({3, 5}, 1), sample({1, 133}, 1), sample({2, 3, 8}, 1), sample({9, 3}, 0),
          sample({}, 0),     sample({0, 3}, 1),   sample({2, 0}, 1)};
}

template <Tensor (*forward)(const Tensor&, int64_t)>
std::vector<Sample> grad_samples() {
  std::vector<Sample> all = samples();
  for (auto& [inputs, attrs] : all) {
    inputs = {forward(inputs[0], attrs.template as<Attributes>().dim), randn(inputs[0].shape(), {DType::f64})};
  }
  return all;
}

Tensor row_sum(const Tensor& x, const Attrs& attrs) { return sum(x, attrs.as<Attributes>().dim, {.keepdim = true}); }

TensorList log_softmax_grad_backward(const Backward& b) {
  const Tensor weighted = b.grad() * exp(widened(b.input(0)));
  return {b.needs(0) ? -weighted * row_sum(widened(b.input(1)), b.raw_attrs()) : Tensor(),
          b.needs(1) ? b.grad() - row_sum(weighted, b.raw_attrs()) : Tensor()};
}

TensorList softmax_grad_backward(const Backward& b) {
  const Tensor y = widened(b.input(0));
  const Tensor along_y = row_sum(b.grad() * y, b.raw_attrs());
  TensorList grads(2);
  if (b.needs(0)) grads[0] = b.grad() * (b.input(1) - row_sum(y * b.input(1), b.raw_attrs())) - b.input(1) * along_y;
  if (b.needs(1)) grads[1] = y * (b.grad() - along_y);
  return grads;
}

/// Defines the op `name`, and the op `name`_grad of its result and dy.
template <class IsLog>
const Op& define_softmax(const std::string& name, const decltype(OpRecord::reference)& reference = {}) {
  const Op& grad_op = define_op({
      .name = name + "_grad",
      .infer = infer_grad,
      .kernels = {{.name = "rows", .run = run_on_cpu<SoftmaxGrad<IsLog>>, .may_fuse = true}},
      .keeps = {keep_input(0), keep_input(1, 0)},
      .backward = IsLog::value ? log_softmax_grad_backward : softmax_grad_backward,
      .samples = IsLog::value ? grad_samples<log_softmax> : grad_samples<softmax>,
  });
  return define_op({
      .name = name,
      .infer = infer,
      .kernels = {{.name = "rows", .run = run_on_cpu<Softmax<IsLog>>, .may_fuse = true}},
      .keeps = {keep_output()},
      .backward =
          [&grad_op](const Backward& b) {
            return grad_op.call({b.output(), b.grad()}, b.raw_attrs());
          },
      .samples = samples,
      .reference = reference,
  });
}

const Op& log_softmax_op = define_softmax<std::true_type>("log_softmax");
const Op& softmax_op = define_softmax<std::false_type>("softmax", [](const TensorList& in, const Attrs& attrs) {
  return TensorList{exp(in[0]) / row_sum(exp(in[0]), attrs)};
});

}  // namespace
}  // namespace rows

Tensor log_softmax(const Tensor& x, int64_t dim) {
  return rows::log_softmax_op({autocast_up(x)}, rows::Attributes{wrap_dim("log_softmax", dim, x.rank())});
}

Tensor softmax(const Tensor& x, int64_t dim) {
  return rows::softmax_op({autocast_up(x)}, rows::Attributes{wrap_dim("softmax", dim, x.rank())});
}

}  // namespace kiln
