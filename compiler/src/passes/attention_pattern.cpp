#include "attention_pattern.h"

#include <algorithm>

#include "kiln/detail/op_attrs.h"
#include "kiln/kernel/builtin_attrs.h"
#include "kiln/kernel/elementwise.h"

namespace kiln::detail {
namespace {

/// More calls than any model puts between a product and a softmax. It bounds the search.
constexpr int longest_score_chain = 10;

Tensor with_matrices_transposed(const Tensor& x) {
  Layout layout = impl_of(x);
  std::swap(layout.shape[-1], layout.shape[-2]);
  std::swap(layout.strides[-1], layout.strides[-2]);
  return make_tensor(layout, impl_of(x).storage);
}

MatrixProduct product_at(const Rewriter& rewriter, int step, bool is_transposed = false) {
  const Link matmul = link_at(rewriter, step, "matmul");
  if (!matmul) return {};
  const Tensor &a = matmul->input(slot::Matmul::a), &b = matmul->input(slot::Matmul::b);
  if (!is_transposed) return {step, a, b, matmul->output()};
  return {step, with_matrices_transposed(b), with_matrices_transposed(a), with_matrices_transposed(matmul->output())};
}

/// Whether both are all of one storage as the same matrices, whatever the shapes of their batches.
bool are_same_matrices(const Tensor& a, const Tensor& b) {
  return is_same_whole(a, b) && a.rank() >= 2 && b.rank() >= 2 && a.size(-1) == b.size(-1) && a.size(-2) == b.size(-2);
}

/// Follows a tensor back through elementwise calls to a call of `source`.
std::optional<ScoreChain> chain_from(const Rewriter& rewriter, std::string_view source, const Reading& end,
                                     int most = longest_score_chain) {
  const std::optional<Producer> producer = rewriter.producer(end.step, end.tensor);
  if (!producer || most == 0 || !is_floating(end.tensor.dtype())) return {};
  const Link link{producer->step, rewriter.call(producer->step)};
  if (!are_same_matrices(link->output(producer->index), end.tensor)) return {};
  const std::string& op = link->op().name();
  if (op == source) return ScoreChain{link};
  if (op != "copy" && op != "dropout" && op != "mul" && op != "div" && op != "add" && op != "where") return {};
  for (size_t i = 0; i < (op == "div" ? 1 : link->inputs().size()); ++i) {
    if (!link->has_input(i) || link->input(i).shape() != link->output().shape()) continue;
    std::optional<ScoreChain> chain = chain_from(rewriter, source, {link.step, link->input(i)}, most - 1);
    if (!chain) continue;
    if (op != "copy") chain->stages.push_back({link, i});
    chain->steps.push_back(link.step);
    return chain;
  }
  return {};
}

/// Whether `backward` is the gradient of `forward`. For all but `where`, that is the same call again.
bool is_gradient_of(const Rewriter& rewriter, const ScoreStage& forward, const ScoreStage& backward) {
  if (forward.op() != backward.op() || forward.link->output().shape() != backward.link->output().shape()) return false;
  if (forward.op() == "where") {
    return forward.through == backward.through && is_same_view(forward.link->input(0), backward.link->input(0)) &&
           number_in(rewriter, backward) == 0;
  }
  const bool has_other = forward.other().defined() || backward.other().defined();
  if (has_other && !is_same_view(forward.other(), backward.other())) return false;
  if (forward.op() != "dropout") return number_in(rewriter, forward) == number_in(rewriter, backward);
  const DropoutAttrs &a = forward.link->attrs<DropoutAttrs>(), &b = backward.link->attrs<DropoutAttrs>();
  return a.p == b.p && a.state.seed == b.state.seed && a.state.draw == b.state.draw;
}

bool is_gradient_of(const Rewriter& rewriter, const ScoreChain& forward, const ScoreChain& backward) {
  std::vector<ScoreStage> stages(forward.stages.rbegin(), forward.stages.rend());
  std::erase_if(stages, [](const ScoreStage& stage) { return stage.op() == "add"; });
  return std::ranges::equal(stages, backward.stages,
                            [&](const ScoreStage& a, const ScoreStage& b) { return is_gradient_of(rewriter, a, b); });
}

bool is_along_rows(const Link& softmax) { return softmax->attrs<SoftmaxAttrs>().dim == softmax->output().rank() - 1; }

/// Finds one attention, part by part.
class AttentionSearch {
 public:
  AttentionSearch(const Rewriter& rewriter, const Link& softmax) : rewriter_(rewriter), softmax_(softmax) {}

  std::optional<WrittenAttention> run() && {
    if (!is_along_rows(softmax_) || !list_users(softmax_) || !find_forward() || !find_backward()) return {};
    last_step_ =
        std::max({found_.out.step, found_.dvalue.step, found_.dscores.step, found_.dquery.step, found_.dkey.step});
    for (const Reading& operand : operands_) {
      if (operand.tensor.defined() && !holds_to_the_end(operand)) return {};
    }
    found_.query = before_copies({found_.dots.step, found_.dots.left});
    found_.key = before_copies({found_.dots.step, with_matrices_transposed(found_.dots.right)});
    found_.value = before_copies({found_.out.step, found_.out.right});
    for (const Reading& dout : douts_) {
      const Tensor source = before_copies(dout);
      if (found_.dout.defined() && !is_same_view(source, found_.dout)) return {};
      found_.dout = source;
    }
    return std::move(found_);
  }

 private:
  /// Lists the products and the softmax's gradients that read the weights. False if anything else needs them.
  bool list_users(const Link& maker) {
    if (rewriter_.is_visible(maker->output())) return false;
    for (const int step : rewriter_.readers(maker.step, maker->output())) {
      const Link user{step, rewriter_.call(step)};
      const std::string_view op = user ? std::string_view(user->op().name()) : "";
      if (op == "matmul") {
        products_.push_back(step);
      } else if (op == "softmax_grad" && !found_.dscores) {
        found_.dscores = user;
      } else if ((op != "copy" && op != "dropout") || !list_users(user)) {
        return false;
      }
    }
    return true;
  }

  bool find_forward() {
    if (products_.empty() || products_.size() > 2) return false;
    std::ranges::sort(products_);
    found_.out = product_at(rewriter_, products_.front());
    const auto weights = chain_from(rewriter_, "softmax", {found_.out.step, found_.out.left});
    const auto scores = chain_from(rewriter_, "matmul", {softmax_.step, softmax_->input(0)});
    if (!weights || weights->source.step != softmax_.step || !scores) return false;
    found_.weights = *weights;
    found_.scores = *scores;
    found_.dots = product_at(rewriter_, scores->source.step);
    operands_ = {{found_.dots.step, found_.dots.left},
                 {found_.dots.step, found_.dots.right},
                 {found_.out.step, found_.out.right},
                 {found_.out.step, found_.out.left}};
    for (const ScoreChain* chain : {&*scores, &*weights}) {
      for (const ScoreStage& stage : chain->stages) {
        operands_.push_back({stage.link.step, stage.other()});
        if (stage.op() == "where") operands_.push_back({stage.link.step, stage.link->input(0)});
      }
    }
    return true;
  }

  bool find_backward() {
    if (products_.size() == 2 && !find_dvalue(products_.back())) return false;
    if (!found_.dscores) return true;
    const Link& dscores = found_.dscores;
    if (source_of(rewriter_, dscores, 0, "softmax").step != softmax_.step || !is_along_rows(dscores)) return false;
    const auto dweights = chain_from(rewriter_, "matmul", {dscores.step, dscores->input(1)});
    if (!dweights || !is_gradient_of(rewriter_, found_.weights, *dweights)) return false;
    const MatrixProduct product = product_at(rewriter_, dweights->source.step);
    if (!is_same_view(product.right, with_matrices_transposed(found_.out.right))) return false;
    note_dout({product.step, product.left});

    std::vector<int> steps{dscores.step};
    found_.dquery = product_of_dscores(with_matrices_transposed(found_.dots.right), false, steps);
    found_.dkey = product_of_dscores(found_.dots.left, true, steps);
    const auto is_known = [&](int step) {
      return step == found_.dquery.step || step == found_.dkey.step || std::ranges::count(steps, step) > 0;
    };
    found_.is_dscores_read = !std::ranges::all_of(steps, [&](int step) {
      const Tensor& made = rewriter_.call(step)->output();
      return !rewriter_.is_visible(made) && std::ranges::all_of(rewriter_.readers(step, made), is_known);
    });
    return true;
  }

  bool find_dvalue(int step) {
    for (const bool is_transposed : {false, true}) {
      const MatrixProduct product = product_at(rewriter_, step, is_transposed);
      if (!is_same_view(product.left, with_matrices_transposed(found_.out.left))) continue;
      found_.dvalue = product;
      note_dout({step, product.right});
      return product.right.shape() == found_.out.result.shape();
    }
    return false;
  }

  void note_dout(const Reading& dout) {
    douts_.push_back(dout);
    operands_.push_back(dout);
  }

  /// The product of the dots' gradient, or of its transpose, with `right`. The calls that lead to it join `steps`.
  MatrixProduct product_of_dscores(const Tensor& right, bool transposes_dscores, std::vector<int>& steps) const {
    for (const int step : rewriter_.readers(found_.dscores.step, right)) {
      for (const bool is_transposed : {false, true}) {
        MatrixProduct product = product_at(rewriter_, step, is_transposed);
        if (!product || !is_same_view(product.right, right)) continue;
        const Tensor ddots = transposes_dscores ? with_matrices_transposed(product.left) : product.left;
        const auto chain = chain_from(rewriter_, "softmax_grad", {step, ddots});
        if (!chain || chain->source.step != found_.dscores.step || !is_gradient_of(rewriter_, found_.scores, *chain))
          continue;
        steps.insert(steps.end(), chain->steps.begin(), chain->steps.end());
        return product;
      }
    }
    return {};
  }

  bool holds_to_the_end(const Reading& reading) const {
    return rewriter_.is_unchanged(reading.tensor, reading.step - 1, last_step_ + 1);
  }

  /// The same values where they lay before any plain copies. The fused kernels follow strides.
  Tensor before_copies(const Reading& reading) const {
    const Link copy = plain_copy_behind(rewriter_, reading);
    if (!copy || !holds_to_the_end({copy.step, copy->input(0)})) return reading.tensor;
    const std::optional<Tensor> source = same_elements(reading.tensor, copy->output(), copy->input(0));
    return source ? before_copies({copy.step, *source}) : reading.tensor;
  }

  const Rewriter& rewriter_;
  Link softmax_;
  WrittenAttention found_;
  std::vector<int> products_;
  std::vector<Reading> operands_, douts_;
  int last_step_ = -1;
};

}  // namespace

std::optional<WrittenAttention> find_written_attention(const Rewriter& rewriter, const Link& softmax) {
  return AttentionSearch(rewriter, softmax).run();
}

std::optional<double> number_in(const Rewriter& rewriter, const ScoreStage& stage) {
  const Tensor other = stage.other();
  if (!other.defined()) return stage.link->attrs<Numbers>().values[stage.other_slot()].as<double>();
  const Link fill = link_at(rewriter, rewriter.last_writer(stage.link.step, other), "fill");
  if (!fill || other.numel() != 1 || !is_same_whole(fill->input(0), other) || !is_floating(other.dtype())) return {};
  return with_floating(other.dtype(),
                       [&]<class T>() { return convert<double>(fill->attrs<FillAttrs>().value.as<T>()); });
}

}  // namespace kiln::detail
