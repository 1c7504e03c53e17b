#include "kiln/optim/lbfgs.h"

#include "kiln/detail/trace.h"
#include "kiln/grad_mode.h"
#include "kiln/ops.h"
#include "optim/line_search.h"
#include "optim/options.h"
#include "state_loading.h"

namespace kiln::optim {
namespace {

constexpr const char* iterations_key = "param_groups.0.n_iter";

Tensor dot_of(const Tensor& a, const Tensor& b) { return sum(a * b); }
double largest_of(const Tensor& vector) { return vector.numel() == 0 ? 0 : amax(abs(vector)).item<double>(); }

/// `part(parameter)` of each parameter, in one row.
Tensor in_a_row(const TensorList& parameters, const std::function<Tensor(const Tensor&)>& part) {
  TensorList parts;
  parts.reserve(parameters.size());
  for (const Tensor& parameter : parameters) parts.push_back(part(parameter).reshape({parameter.numel()}));
  return cat(parts);
}

Shape with_rows(int64_t rows, Shape shape) {
  shape.insert(0, rows);
  return shape;
}

/// The columns of a matrix that belong to each parameter, as [rows, the parameter's shape...].
TensorList columns_for(const TensorList& parameters, const Tensor& matrix) {
  TensorList parts;
  int64_t start = 0;
  for (const Tensor& parameter : parameters) {
    const Tensor columns = matrix.slice(1, start, start + parameter.numel());
    parts.push_back(columns.reshape(with_rows(matrix.size(0), parameter.shape())));
    start += parameter.numel();
  }
  return parts;
}

/// It takes no memory.
void assign_row(const TensorList& parameters, const Tensor& row) {
  const TensorList values = columns_for(parameters, row.unsqueeze(0));
  for (size_t i = 0; i < parameters.size(); ++i) parameters[i].copy_(values[i][0]);
}

void require_one_kind(const TensorList& parameters) {
  for (size_t i = 0; i < parameters.size(); ++i) {
    const Tensor &first = parameters[0], &each = parameters[i];
    require_in("LBFGS", size_of(each.dtype()) >= 4, "needs f32 or f64 parameters, but parameter ", i, " is ",
               each.dtype());
    require_in("LBFGS", each.dtype() == first.dtype() && each.device() == first.device(), "parameter ", i, " is ",
               each.dtype(), " on ", each.device(), " but parameter 0 is ", first.dtype(), " on ", first.device());
  }
}

}  // namespace

LBFGS::LBFGS(const TensorList& parameters, const LBFGSOptions& options) : Optimizer("LBFGS"), options_(options) {
  require_in(name(), !parameters.empty(), "got no parameters");
  require_in(name(), options.max_iter > 0 && options.max_eval.value_or(1) > 0 && options.history_size > 0,
             "max_iter, max_eval and history_size must be positive, but are ", options.max_iter, ", ",
             options.max_eval.value_or(options.max_iter), " and ", options.history_size);
  check_option(name(), "tolerance_grad", options.tolerance_grad);
  check_option(name(), "tolerance_change", options.tolerance_change);
  add_group(parameters, options.lr);
  require_one_kind(parameters);
}

void LBFGS::step_unless(const Tensor& /*skip*/) {
  detail::fail_in(
      name(),
      "a step needs a closure that finds the loss and its gradients: call step(closure). With a GradScaler, "
      "scale the loss and call unscale_ in the closure");
}

Tensor LBFGS::step(const std::function<Tensor()>& closure) {
  require_in(name(), detail::current_tracer() == nullptr,
             "cannot step inside a compiled step, since it decides by the loss's value. Compile its closure instead");
  const NoGrad no_grad;
  const TensorList weights = parameters();
  require_one_kind(weights);
  const Tensor start = in_a_row(weights, [](const Tensor& weight) { return weight; });
  History history = history_;
  const auto follow = [&](Tensor& row) { row = row.defined() ? row.to(start.device()).to(start.dtype()) : row; };
  follow(history.gradient);
  follow(history.move);
  std::ranges::for_each(history.moves, follow);
  std::ranges::for_each(history.changes, follow);
  try {
    Tensor loss = iterate(closure, start, history);
    history_ = std::move(history);
    return loss;
  } catch (...) {
    assign_row(weights, start);
    throw;
  }
}

/// Remembers the last iteration, and multiplies the gradient by the inverse Hessian that the remembered ones imply.
Tensor LBFGS::direction_from(const Tensor& gradient, History& history) const {
  if (history.iterations == 0) return -gradient;
  const Tensor change = gradient - history.gradient;
  // Only a pair with positive curvature keeps the estimate positive definite.
  if (const auto curvature = dot_of(change, history.move).item<double>(); curvature > 1e-10) {
    history.moves.push_back(history.move);
    history.changes.push_back(change);
    history.curvatures.push_back(curvature);
  }
  const auto forget = [&](auto& list) {
    list.erase(list.begin(), list.end() - std::min(std::ssize(list), options_.history_size));
  };
  forget(history.moves);
  forget(history.changes);
  forget(history.curvatures);

  Tensor direction = -gradient;
  if (history.moves.empty()) return direction;
  TensorList shares(history.moves.size());
  for (size_t i = shares.size(); i-- > 0;) {
    shares[i] = dot_of(history.moves[i], direction) / history.curvatures[i];
    direction -= shares[i] * history.changes[i];
  }
  direction *= history.curvatures.back() / dot_of(history.changes.back(), history.changes.back());
  for (size_t i = 0; i < shares.size(); ++i)
    direction += (shares[i] - dot_of(history.changes[i], direction) / history.curvatures[i]) * history.moves[i];
  return direction;
}

Tensor LBFGS::iterate(const std::function<Tensor()>& closure, const Tensor& start, History& history) const {
  const TensorList weights = parameters();
  const int64_t most_calls = options_.max_eval.value_or(options_.max_iter + options_.max_iter / 4);
  int64_t calls = 0;
  Tensor first_loss;
  const auto evaluate = [&]() -> LinePoint {
    const Tensor loss = [&] {
      const GradMode recording(true);
      return closure();
    }();
    require_in(name(), loss.defined() && loss.numel() == 1, "the closure must return the loss, as one number");
    if (calls++ == 0) first_loss = loss.detach();
    const auto gradient_of = [](const Tensor& weight) {
      return weight.grad().defined() ? weight.grad() : zeros_like(weight);
    };
    return {0, loss.item<double>(), 0, in_a_row(weights, gradient_of)};
  };

  Tensor position = start;
  LinePoint here = evaluate();
  for (int64_t iteration = 1;; ++iteration) {
    const double steepest = largest_of(here.gradient);
    require_in(name(), std::isfinite(here.loss) && std::isfinite(steepest), "the loss is ", here.loss,
               " and the gradient's largest element ", steepest, " after ", iteration - 1,
               " iterations, so the step is undone. Try the line search strong_wolfe, or a lower lr");
    if (steepest <= options_.tolerance_grad) break;
    const Tensor direction = direction_from(here.gradient, history);
    const bool is_first = history.iterations++ == 0;
    double length = lr() * (is_first ? std::min(1.0, 1 / sum(abs(here.gradient)).item<double>()) : 1);
    const LinePoint origin{0, here.loss, dot_of(here.gradient, direction).item<double>(), here.gradient};
    history.gradient = here.gradient;
    history.move = zeros_like(direction);
    if (origin.slope > -options_.tolerance_change) break;

    const double reach = largest_of(direction);
    if (options_.line_search_fn == LineSearch::strong_wolfe) {
      const auto along = [&](double trial) {
        assign_row(weights, position + trial * direction);
        const LinePoint point = evaluate();
        return LinePoint{trial, point.loss, dot_of(point.gradient, direction).item<double>(), point.gradient};
      };
      here = search_strong_wolfe(along, origin, length, most_calls - calls, options_.tolerance_change / reach);
      length = here.length;
    }
    history.move = length * direction;
    position = position + history.move;
    assign_row(weights, position);
    if (iteration == options_.max_iter) break;
    if (options_.line_search_fn == LineSearch::none) here = evaluate();
    const bool has_settled =
        length * reach <= options_.tolerance_change || std::abs(here.loss - origin.loss) < options_.tolerance_change;
    if (std::isfinite(here.loss) && (has_settled || calls >= most_calls)) break;
  }
  return first_loss;
}

// Each parameter has its own columns, so that the state follows it by name. Row 0 is the last iteration's.
void LBFGS::add_other_state(StateDict& state, const std::vector<std::string>& labels) const {
  if (history_.iterations == 0) return;
  state.emplace(iterations_key, full({}, history_.iterations));
  const auto add = [&](const char* ending, const Tensor& last, TensorList rows) {
    rows.insert(rows.begin(), last);
    const TensorList parts = columns_for(parameters(), stack(rows));
    for (size_t i = 0; i < parts.size(); ++i) state.emplace(labels[i] + ending, parts[i].contiguous());
  };
  add(".moves", history_.move, history_.moves);
  add(".gradients", history_.gradient, history_.changes);
}

void LBFGS::stage_other_state(detail::StateLoader& loader, const std::vector<std::string>& labels) {
  History history;
  if (loader.has(iterations_key)) {
    const TensorList weights = parameters();
    require_one_kind(weights);
    const auto largest = std::ranges::max_element(weights, {}, &Tensor::numel);
    const Tensor given = loader.optional(labels[largest - weights.begin()] + ".moves");
    const int64_t rows =
        given.defined() ? std::max<int64_t>(given.numel() / std::max<int64_t>(largest->numel(), 1), 1) : 1;
    const auto read = [&](const char* ending, Tensor& last, TensorList& earlier) {
      TensorList parts;
      for (size_t i = 0; i < weights.size(); ++i) {
        const Tensor like = empty(with_rows(rows, weights[i].shape()), weights[i].options());
        parts.push_back(loader.copy(labels[i] + ending, like).reshape({rows, weights[i].numel()}));
      }
      const Tensor matrix = cat(parts, 1);
      last = matrix[0].clone();
      for (int64_t row = 1; row < rows; ++row) earlier.push_back(matrix[row].clone());
    };
    history.iterations = loader.integer(iterations_key, 1);
    read(".moves", history.move, history.moves);
    read(".gradients", history.gradient, history.changes);
    for (size_t i = 0; i < history.moves.size(); ++i)
      history.curvatures.push_back(dot_of(history.changes[i], history.moves[i]).item<double>());
  }
  loader.then([this, history]() mutable { std::swap(history_, history); });
}

}  // namespace kiln::optim
