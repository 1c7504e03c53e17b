#include "nll_loss/nll_loss.h"
#include "kiln/autocast.h"
#include "kiln/detail/trace.h"
#include "kiln/kernel.h"

namespace kiln {
namespace nll {

void check_labels(const Call& call, const char* name, const Shape& scores, DType dtype) {
  require(scores.rank() >= 1, name, " is a scalar but must be [C], [N, C] or [N, C, d1, ...]");
  const Tensor& target = call.input(1);
  require(target.dtype() == DType::i64, "target is ", target.dtype(), " but must be i64 class indices");
  Shape positions = scores;
  positions.erase(class_dim(scores));
  require(target.shape() == positions, "target is ", target.shape(), " but ", name, " ", scores, " needs ", positions);

  if (!call.has_input(2)) return;
  const Tensor& weight = call.input(2);
  const Shape classes{scores[class_dim(scores)]};
  require(weight.shape() == classes, "weight is ", weight.shape(), " but ", name, " ", scores, " needs ", classes);
  require(weight.dtype() == dtype, "weight is ", weight.dtype(), " but ", name, " is ", dtype);
}

namespace {

void infer(Call& call) {
  const Tensor& log_probs = call.input(0);
  require(is_floating(log_probs.dtype()), "log_probs is ", log_probs.dtype(), " but must be floating");
  check_labels(call, "log_probs", log_probs.shape(), log_probs.dtype());
  call.add_output(loss_shape(call, call.attrs<Attributes>()), log_probs.dtype());
  call.add_output({}, compute_dtype(log_probs.dtype()));
}

void infer_grad(Call& call) {
  const auto& [loss, shape] = call.attrs<GradAttributes>();
  const Tensor& dy = call.input(0);
  require(is_floating(dy.dtype()), "dy is ", dy.dtype(), " but must be floating");
  check_labels(call, "log_probs", shape, dy.dtype());
  require(dy.shape() == loss_shape(call, loss), "dy is ", dy.shape(), " but the loss is ", loss_shape(call, loss));
  require(call.has_input(3) == (loss.reduction == Reduction::mean), "takes a total weight for a mean, and only then");
  if (call.has_input(3)) {
    const Tensor& total = call.input(3);
    require(total.rank() == 0 && total.dtype() == compute_dtype(dy.dtype()), "the total weight is ", total.dtype(), " ",
            total.shape(), " but must be an ", compute_dtype(dy.dtype()), " scalar");
  }
  call.add_output(shape, dy.dtype());
}

/// Each rank, with and without weights and ignored targets, and an empty batch.
std::vector<Sample> samples_of(Reduction reduction) {
  const auto sample = [&](const Shape& shape, const Shape& target_shape, bool weighted) {
    const int64_t classes = shape[class_dim(shape)];
    const Tensor weight = weighted ? rand({classes}, {DType::f64}) + 0.5 : Tensor();
    return Sample{{-rand(shape, {DType::f64}), randint(0, classes, target_shape), weight},
                  Attributes{weighted ? 1 : -100, reduction}};
  };
  return {sample({4}, {}, false), sample({6, 3}, {6}, true), sample({2, 3, 3}, {2, 3}, false),
          sample({2, 3, 2, 4}, {2, 2, 4}, true), sample({0, 3}, {0}, false)};
}

std::vector<Sample> samples() {
  std::vector<Sample> all;
  for (const Reduction reduction : {Reduction::none, Reduction::mean, Reduction::sum}) {
    for (Sample& sample : samples_of(reduction)) all.push_back(std::move(sample));
  }
  return all;
}

/// A mean's total weight must keep the compute dtype, which a sample cannot. The forward op's samples reach it.
std::vector<Sample> grad_samples() {
  std::vector<Sample> all;
  for (const Reduction reduction : {Reduction::none, Reduction::sum}) {
    for (const auto& [inputs, attrs] : samples_of(reduction)) {
      const Tensor dy = randn(reduction == Reduction::none ? inputs[1].shape() : Shape{}, {DType::f64});
      all.push_back({{dy, inputs[1], inputs[2]}, GradAttributes{attrs.as<Attributes>(), inputs[0].shape()}});
    }
  }
  return all;
}

/// Only one log-probability is read for each target.
Cost cost(const Call& call) {
  const auto count = static_cast<double>(call.input(1).numel());
  const auto bytes_each = static_cast<double>(sizeof(int64_t) + size_of(call.input(0).dtype()));
  return {count * bytes_each + static_cast<double>(call.output().nbytes()), 2 * count};
}

TensorList backward(const Backward& b);
TensorList grad_backward(const Backward& b);

const Op& nll_loss_op = define_op({
    .name = "nll_loss",
    .infer = infer,
    .kernels = {{.name = "gather", .scratch = cpu_scratch, .run = run_on_cpu}},
    .keeps = {keep_input(1), keep_input(2), keep_output(1)},
    .backward = backward,
    .constant_inputs = {2},
    .samples = samples,
    .cost = cost,
});

const Op& nll_loss_grad_op = define_op({
    .name = "nll_loss_grad",
    .infer = infer_grad,
    .kernels = {{.name = "scatter", .run = run_grad_on_cpu, .may_fuse = true}},
    .keeps = {keep_input(1), keep_input(2)},
    .backward = grad_backward,
    .constant_inputs = {2, 3},
    .samples = grad_samples,
});

TensorList backward(const Backward& b) {
  const auto& attributes = b.attrs<Attributes>();
  const Tensor total_weight = attributes.reduction == Reduction::mean ? b.output(1).detach() : Tensor();
  return {
      nll_loss_grad_op({b.grad(), b.input(1), b.input(2), total_weight}, GradAttributes{attributes, b.input_shape(0)})};
}

/// Both ops are linear, and each is the other's transpose.
TensorList grad_backward(const Backward& b) {
  return {nll_loss_op.call({b.grad(), b.input(1), b.input(2)}, b.attrs<GradAttributes>().loss)[0]};
}

}  // namespace

Tensor without_copying(const Tensor& scores, const Tensor& target,
                       const std::function<Tensor(const Tensor&, const Tensor&)>& loss) {
  if (scores.rank() < 2 || scores.is_contiguous() || detail::is_exporting()) return loss(scores, target);
  Tensor classes_last = scores;
  for (int dim = 2; dim < scores.rank(); ++dim) classes_last = classes_last.transpose(dim - 1, dim);
  const Tensor classes_first = scores.transpose(0, 1);
  const bool has_rows = classes_last.is_contiguous();
  const bool has_columns = classes_first.is_contiguous() && scores.device().is_cuda();  // a CPU gains by a copy
  if (target.shape() != classes_last.shape().slice(0, scores.rank() - 1) || !(has_rows || has_columns))
    return loss(scores, target);
  const Tensor result = has_rows ? loss(classes_last.flatten(0, -2), target.flatten())
                                 : loss(classes_first.unsqueeze(0), target.unsqueeze(0));
  return result.rank() == 0 ? result : result.view(target.shape());
}

}  // namespace nll

Tensor nll_loss(const Tensor& input, const Tensor& target, const NllLossOptions& options) {
  const nll::Attributes attributes{options.ignore_index, options.reduction};
  return nll::without_copying(autocast_up(input), target, [&](const Tensor& scores, const Tensor& labels) {
    return nll::nll_loss_op.call({scores, labels, autocast_up(options.weight)}, attributes)[0];
  });
}

}  // namespace kiln
