#include "optimizer/update.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "kiln/detail/cpu_rows.h"
#include "kiln/detail/independent_iterations.h"
#include "kiln/kernel.h"

namespace kiln::optim::rules {
namespace {

void require_like(const Tensor& tensor, const char* what, size_t parameter, DType dtype, const Shape& shape) {
  require(tensor.dtype() == dtype && tensor.shape() == shape, "the ", what, " of parameter ", parameter, " is ",
          tensor.dtype(), ' ', tensor.shape(), " but must be ", dtype, ' ', shape);
}

template <class Rule>
void infer_extras(Call& call) {
  const Places<Rule> at(call);
  if (call.has_input(at.skip())) require_scalar(call.input(at.skip()), "the flag that skips it", DType::boolean);
  if (call.has_input(at.norm())) {
    require(!call.has_input(at.skip()), "cannot both clip and skip");
    gradients::require_number(call.input(at.norm()), "the norm");
    for (size_t i = 0; i < at.count; ++i) call.will_write(at.gradient(i));
  }
  std::optional<DType> dtype;
  for (size_t i = 0; i < at.count; ++i) {
    if (!call.has_input(at.copy(i))) continue;
    const Tensor &parameter = call.input(at.parameter(i)), &copy = call.input(at.copy(i));
    if (!dtype) dtype = copy.dtype() == DType::f16 ? DType::f16 : DType::bf16;
    require_like(parameter, "copied value", i, DType::f32, parameter.shape());
    require_like(copy, "copy", i, *dtype, parameter.shape());
    call.will_write(at.copy(i));
  }
}

template <class Rule>
void infer_update(Call& call) {
  const Places<Rule> at(call);
  const size_t inputs = call.inputs().size();
  require(at.count > 0 && inputs >= at.skip() && inputs <= at.copy(at.count), "needs a learning rate and ",
          3 + at.arrays, " tensors for each parameter, but got ", call.inputs().size(), " inputs");
  const Tensor& lr = call.input(Places<Rule>::lr);
  const DType dtype = call.input(at.parameter(0)).dtype();
  require(is_floating(dtype), "needs floating parameters but got ", dtype);
  require(lr.rank() == 0 && (lr.dtype() == dtype || lr.dtype() == compute_dtype(dtype)), "the learning rate is ",
          lr.dtype(), ' ', lr.shape(), " but must be ", compute_dtype(dtype), " []");
  for (size_t i = 0; i < at.count; ++i) {
    const Shape& shape = call.input(at.parameter(i)).shape();
    require_like(call.input(at.parameter(i)), "value", i, dtype, shape);
    require_like(call.input(at.gradient(i)), "gradient", i, dtype, shape);
    require_like(call.input(at.steps(i)), "step count", i, DType::i64, {});
    call.will_write(at.parameter(i));
    call.will_write(at.steps(i));
    for (int m = 0; m < at.arrays; ++m) {
      require_like(call.input(at.array(i, m)), "state", i, lr.dtype(), shape);
      call.will_write(at.array(i, m));
    }
  }
  infer_extras<Rule>(call);
}

/// `target` and `step` come by value, so that the compiler knows that no store changes them.
template <class Rule, class T, class S, class Step>
void update_range(Target<Rule, T, S> target, Step step, int64_t begin, int64_t end) {
  using C = Compute<T>;
  using Own = Target<Rule, T, S>;
  KILN_INDEPENDENT_ITERATIONS
  for (int64_t i = begin; i < end; ++i) {
    C state[Own::slots];
    for (int m = 0; m < Own::array_count; ++m) state[m] = convert<C>(target.arrays[m][i]);
    const C value = Own::stepped(step, convert<C>(target.parameter[i]), convert<C>(target.gradient[i]), state);
    for (int m = 0; m < Own::array_count; ++m) target.arrays[m][i] = convert<S>(state[m]);
    target.parameter[i] = convert<T>(value);
  }
}

template <class T>
void clip_range(T* values, gradients::Multiply<Compute<T>> clip, int64_t begin, int64_t end) {
  for (int64_t i = begin; i < end; ++i) values[i] = convert<T>(clip(convert<Compute<T>>(values[i])));
}

void copy_range(const float* values, void* copy, DType dtype, int64_t begin, int64_t end) {
  const auto copy_to = [=]<class T>(T* to) { detail::convert_row(to + begin, values + begin, end - begin); };
  if (dtype == DType::bf16) return copy_to(static_cast<BFloat16*>(copy));
  copy_to(static_cast<Half*>(copy));
}

/// Clipping, the rule and the copy each have a loop of their own, over pieces that stay in the cache.
template <class Rule>
void update_on_cpu(const Call& call) {
  const Places<Rule> at(call);
  constexpr int64_t piece = 4096;
  const auto parameter = [&](size_t i) -> const Tensor& { return call.input(at.parameter(i)); };
  const Extras extras = Extras::of<Rule>(call);
  if (extras.is_skipped()) return;
  with_element_types<Rule>(call, [&]<class T, class S>() {
    for (size_t i = 0; i < at.count; ++i) ++*call.input(at.steps(i)).template data<int64_t>();
    const Rule& rule = call.attrs<Settings<Rule>>().rule;
    const auto clip = extras.start_clip<Compute<T>>();
    const auto lr = convert<Compute<T>>(*call.in<S>(Places<Rule>::lr));
    parallel_for_elements(at.count, parameter, grain_for(Rule::operations), [&](size_t i, int64_t begin, int64_t end) {
      const auto target = Target<Rule, T, S>::of(call, at, i);
      const auto step = rule.at(lr, *target.steps);
      for (int64_t first = begin; first < end; first += piece) {
        const int64_t last = std::min(first + piece, end);
        detail::with_vectors_for<T>([&](auto /*bytes*/) {
          if (!clip.is_idle) clip_range(target.gradient, clip, first, last);
          update_range(target, step, first, last);
        });
        if constexpr (std::is_same_v<T, float>) {
          if (target.copy != nullptr) copy_range(target.parameter, target.copy, extras.copy_dtype, first, last);
        }
      }
    });
  });
}

template <class Rule>
Sample sample_of(const Rule& rule) {
  const TensorOptions f64 = {DType::f64};
  TensorList inputs = {full({}, 0.125, f64)};
  int64_t steps = 0;
  for (const Shape& shape : {Shape{3, 7}, Shape{}, Shape{0, 2}, Shape{2100}}) {
    inputs.insert(inputs.end(), {randn(shape, f64), randn(shape, f64), full({}, steps++)});
    for (int m = 0; m < Rule::moments; ++m) inputs.push_back(rand(shape, f64) + 0.5);
  }
  return {inputs, Settings<Rule>{rule, inputs.size() / (3 + Rule::moments), 1}};
}

template <class Rule>
Cost update_cost(const Call& call) {
  const Places<Rule> at(call);
  Cost total;
  for (size_t i = 0; i < call.inputs().size(); ++i) {
    const bool is_rewritten = call.writes(i) && i < at.skip();
    if (call.has_input(i)) total.bytes += static_cast<double>(call.input(i).nbytes()) * (is_rewritten ? 2 : 1);
  }
  for (size_t i = 0; i < at.count; ++i) {
    total.operations += static_cast<double>(call.input(at.parameter(i)).numel()) * Rule::operations;
  }
  return total;
}

template <class Rule>
const Op& define_update(const std::vector<Rule>& sample_rules) {
  const auto samples = [sample_rules] {
    std::vector<Sample> list(sample_rules.size());
    std::transform(sample_rules.begin(), sample_rules.end(), list.begin(), sample_of<Rule>);
    for (const bool skip : {false, true})
      list.emplace_back(sample_of(sample_rules[0])).inputs.push_back(full({}, skip));
    for (const double norm : {0.5, 3.0}) {
      TensorList& inputs = list.emplace_back(sample_of(sample_rules[0])).inputs;
      inputs.insert(inputs.end(), {Tensor(), full({}, norm, {DType::f64})});
    }
    return list;
  };
  return define_op({.name = Rule::op,
                    .infer = infer_update<Rule>,
                    .kernels = flat_kernels(DeviceType::cpu, are_walked_together<Rule>, update_on_cpu<Rule>),
                    .samples = samples,
                    .cost = update_cost<Rule>});
}

template <class Rule>
void call_update(const Op& op, const Rule& rule, TensorList inputs) {
  const Settings<Rule> settings{rule, inputs.size() / (3 + Places<Rule>::arrays_for(inputs[0], inputs[1]))};
  op.call(std::move(inputs), settings);
}

const Op& sgd_op = define_update<Sgd>({{0}, {0.25}});
const Op& sgd_momentum_op = define_update<SgdMomentum>({{{0}, 0.9, 0.5, false}, {{0.25}, 0.5, 0, true}});
const Op& adam_op = define_update<Adam>({Adam(0.9, 0.999, 1e-8, 0.01, true), Adam(0, 0.5, 0.125, 0.25, false)});

}  // namespace

void apply(const Sgd& rule, TensorList inputs) { call_update(sgd_op, rule, std::move(inputs)); }
void apply(const SgdMomentum& rule, TensorList inputs) { call_update(sgd_momentum_op, rule, std::move(inputs)); }
void apply(const Adam& rule, TensorList inputs) { call_update(adam_op, rule, std::move(inputs)); }

}  // namespace kiln::optim::rules
