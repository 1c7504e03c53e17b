// A language model's logits, and their gradient, can outweigh all else in its step. Neither need be in memory whole.
// The loss takes three numbers from each short run of logits, which a product's epilogue can find. The backward pass
// makes the logits again, some classes at a time, and uses their gradient at once.
//
// Only the calls that give results are replaced, so the program is right after each replacement. The rest are then
// dead.
#include <algorithm>
#include <cfloat>

#include "../formula/fusion.h"
#include "kiln/kernel/builtin_attrs.h"
#include "kiln/ops.h"
#include "passes.h"
#include "product_parts.h"

namespace kiln::detail {
namespace {

using Forward = slot::CrossEntropy;
using Gradient = slot::CrossEntropyGrad;

constexpr int64_t logits_in_run = 128;

/// The logits as `product` makes them, in ranges of classes.
struct Logits {
  Product product;
  std::vector<int64_t> ends;  // of the ranges. Each is whole runs, or less than one
  CrossEntropyAttrs attrs;

  int64_t classes() const { return product.result.size(1); }
  Tensor numbers() const { return arange(classes(), {DType::f32, product.result.device()}); }
  Tensor range(int64_t begin, int64_t end) const {
    const Tensor bias = product.bias.defined() ? product.bias.slice(0, begin, end) : Tensor();
    return multiply(product.left, product.right.slice(1, begin, end), bias);
  }
  double spread() const { return attrs.smoothing / static_cast<double>(classes()); }
};

/// All three outputs of `cross_entropy`. Selecting each target's number also reports one that is no class.
TensorList loss_of(const Logits& logits, const Tensor& target, DType dtype) {
  const auto [options, smoothing, is_wide] = logits.attrs;
  const Tensor counts = target != options.ignore_index;
  const Tensor numbers = logits.numbers(), wanted = index_select(numbers, 0, where(counts, target, 0));
  const Tensor parts = empty({3, ceil_div(logits.classes(), logits_in_run), target.numel()}, wanted.options());
  int64_t begin = 0;
  for (const int64_t end : logits.ends) {
    const Shape runs{target.numel(), -1, std::min(end - begin, logits_in_run)};
    const Tensor is_wanted = numbers.slice(0, begin, end).view(runs.slice(1, 3)) == wanted.view({-1, 1, 1});
    const Tensor x = logits.range(begin, end).view(runs).to(DType::f32), picked = where(is_wanted, x, 0);
    const Tensor top = maximum(amax(x, 2), -FLT_MAX);  // finite, since an infinity minus itself is NaN
    const Tensor own = parts.slice(1, begin / logits_in_run, ceil_div(end, logits_in_run)).transpose(1, 2);
    const TensorList found{top, sum(exp(x - top.unsqueeze(2)), 2),
                           sum(smoothing == 0 ? picked : picked * (1 - smoothing) + x * logits.spread(), 2)};
    for (int64_t i = 0; i < 3; ++i) own[i].copy_(found[i]);
    begin = end;
  }
  const Tensor top = amax(parts[0], 0), log_sum = log(sum(parts[1] * exp(parts[0] - top), 0));
  const Tensor log_probs = (sum(parts[2], 0) - top - log_sum).unsqueeze(1);
  const TensorList loss =
      find_op("nll_loss").call({log_probs, counts.to(DType::i64) - 1}, NllLossAttrs{-1, options.reduction});
  const Tensor weights = full_like(loss[1], smoothing == 0 ? 0 : logits.classes());
  return {loss[0].to(dtype), stack({loss[1], weights}), stack({top, log_sum}, 1).view({-1, 1, 1, 2})};
}

/// A product that reads the logits' gradient, and which of its dimensions counts the classes.
struct GradientUse {
  enum class Along { terms, rows, columns };
  Product product;
  Along along;
};

std::optional<GradientUse> use_at(const Rewriter& rewriter, int step, const Tensor& gradient) {
  const std::optional<Product> found = product_at(rewriter, step);
  if (!found || found->bias.defined()) return {};
  const Product product = with_cast(rewriter, *found);
  const bool is_left = product.left.defined() && shares_storage(product.left, gradient);
  if (is_left == shares_storage(product.right, gradient)) return {};
  if (is_same_view(product.left, gradient)) return GradientUse{product, GradientUse::Along::terms};
  if (is_same_view(product.left, gradient.transpose(0, 1))) return GradientUse{product, GradientUse::Along::rows};
  if (is_same_view(product.right, gradient)) return GradientUse{product, GradientUse::Along::columns};
  return {};
}

void run_uses(const Logits& logits, const Link& gradient, const std::vector<GradientUse>& uses) {
  const Tensor target = gradient->input(Gradient::target).unsqueeze(1), divisor = gradient->input(Gradient::totals)[0];
  const Tensor counts = (target != logits.attrs.loss.ignore_index) & (divisor != 0);
  const Tensor factor = where(counts, gradient->input(Gradient::dy).to(DType::f32).reshape({-1, 1}) / divisor, 0);
  const TensorList normaliser =
      chunk(gradient->input(Gradient::normalisers).view({-1, 2}), 2, 1);  // the top, and log_sum
  const Tensor share = where(counts, factor * exp(-normaliser[1]), 0),
               at_target = factor * (1 - logits.attrs.smoothing);
  const Tensor numbers = logits.numbers(), wanted = target.to(DType::f32);
  std::vector<TensorList> terms(uses.size());
  int64_t begin = 0;
  for (const int64_t end : logits.ends) {
    const Tensor is_wanted = numbers.slice(0, begin, end) == wanted;
    // Another kernel may round a logit upwards, which must not give a probability above 1.
    Tensor own = exp(minimum(logits.range(begin, end).to(DType::f32) - normaliser[0], 0)) * share;
    if (logits.attrs.smoothing != 0) own = own - factor * logits.spread();
    own = where(share == 0, 0, where(is_wanted, own - at_target, own)).to(logits.product.result.dtype());
    for (size_t i = 0; i < uses.size(); ++i) {
      const auto& [product, along] = uses[i];
      if (along == GradientUse::Along::terms) terms[i].push_back(multiply(own, product.right.slice(0, begin, end)));
      if (along == GradientUse::Along::rows)
        product.result.slice(0, begin, end).copy_(multiply(own.transpose(0, 1), product.right));
      if (along == GradientUse::Along::columns) product.result.slice(1, begin, end).copy_(multiply(product.left, own));
    }
    begin = end;
  }
  for (size_t i = 0; i < uses.size(); ++i) {
    Tensor total;
    for (const Tensor& term : terms[i]) total = total.defined() ? total + term : term.to(DType::f32);
    if (total.defined()) uses[i].product.result.copy_(total);
  }
}

/// The products that are all that reads a gradient, perhaps after its cast to the logits' dtype.
std::vector<GradientUse> uses_of(const Rewriter& rewriter, const Link& gradient, const Tensor& logits,
                                 std::vector<int>& steps) {
  const Link cast =
      plain_link_at(rewriter, rewriter.only_reader(gradient.step, gradient->output()).value_or(-1), "copy");
  const Link& maker = cast ? cast : gradient;
  steps = {gradient.step, maker.step};
  const Tensor& made = maker->output();
  if (made.dtype() != logits.dtype() || !is_whole(made) || rewriter.is_visible(made)) return {};
  std::vector<GradientUse> uses;
  for (const int reader : rewriter.readers(maker.step, made)) {
    const std::optional<GradientUse> use = use_at(rewriter, reader, storage_as(made, logits.shape()));
    if (!use) return {};
    uses.push_back(*use);
    steps.insert(steps.end(), use->product.steps.begin(), use->product.steps.end());
  }
  std::ranges::sort(steps);
  return uses;
}

/// The product that makes a loss's logits, perhaps before their cast to f32.
std::optional<Product> product_behind(const Rewriter& rewriter, const Link& loss) {
  const Tensor& logits = loss->input(Forward::logits);
  const Link cast = maker_of(rewriter, loss.step, logits, "copy");
  std::optional<Product> product =
      product_at(rewriter, rewriter.last_writer(cast ? cast.step : loss.step, cast ? cast->input(0) : logits));
  if (!product || !product->left.defined() || !is_same_view(with_cast(rewriter, *product).result, logits)) return {};
  return size_of(product->result.dtype()) <= 4 ? product : std::nullopt;
}

}  // namespace

void split_loss(Rewriter& rewriter, const Link& loss, int64_t classes_at_once) {
  constexpr int64_t most_classes = 1 << 24;  // that f32 can number
  const std::optional<Product> product = product_behind(rewriter, loss);
  const Tensor scores = loss->input(Forward::logits), target = loss->input(Forward::target);
  if (!product || loss->has_input(Forward::weight) || rewriter.is_visible(scores) || scores.size(1) > most_classes)
    return;
  const std::vector<int> readers = rewriter.readers(rewriter.last_writer(loss.step, scores), scores);
  const Link gradient = link_at(rewriter, readers.back(), "cross_entropy_grad");
  if (readers.size() != (gradient ? 2U : 1U) || readers.front() != loss.step) return;
  const Tensor& normalisers = loss->output(Forward::normalisers);
  if (rewriter.is_visible(normalisers) || rewriter.readers(loss.step, normalisers).size() != readers.size() - 1) return;

  std::vector<int> steps{loss.step};
  std::vector<GradientUse> uses;
  if (gradient) {
    uses = uses_of(rewriter, gradient, product->result, steps);
    if (uses.empty() || !is_same_view(gradient->input(Gradient::normalisers), normalisers)) return;
    if (!rewriter.meeting_place(steps)) return;
  }
  for (const Tensor& operand : {product->left, product->right, product->bias}) {
    if (operand.defined() && !rewriter.is_unchanged(operand, product->steps[0], steps.back() + 1)) return;
  }

  Logits logits{*product, {}, loss->attrs<CrossEntropyAttrs>()};
  const int64_t runs = logits.classes() / logits_in_run, ranges = ceil_div(runs * logits_in_run, classes_at_once);
  for (int64_t i = 1; i <= std::min(ranges, runs); ++i)
    logits.ends.push_back(runs * i / std::min(ranges, runs) * logits_in_run);
  if (logits.classes() % logits_in_run != 0) logits.ends.push_back(logits.classes());
  const DType dtype = loss->output().dtype();
  if (!rewriter.replace({loss.step}, loss->outputs(), [&] { return loss_of(logits, target, dtype); })) return;
  if (gradient) rewriter.replace(steps, [&] { run_uses(logits, gradient, uses); });
}

// A fourth product makes the loss up to a third slower, which only much memory is worth. Each range leaves a term of
// the input's gradient, so it must be far wider than that.
void split_large_loss(Rewriter& rewriter, const Link& loss) {
  constexpr int64_t least_bytes = int64_t{512} << 20, bytes_at_once = int64_t{128} << 20;
  const Tensor& logits = loss->input(Forward::logits);
  const auto bytes = static_cast<int64_t>(logits.nbytes());
  if (!logits.device().is_cuda() || bytes < least_bytes || !KernelLoader().why_unavailable(logits.device()).empty())
    return;
  const std::optional<Product> product = product_behind(rewriter, loss);
  if (!product) return;
  const int64_t classes_at_once = std::max(bytes_at_once / (bytes / logits.size(1)), 8 * product->left.size(1));
  if (logits.size(1) >= 2 * classes_at_once) split_loss(rewriter, loss, classes_at_once);
}

}  // namespace kiln::detail
