#pragma once

#include "links.h"

/// How attention that a model writes out is found among the calls:
///
///   weights = softmax(scaled and masked(query key^T))      out = dropout(weights) value
///
/// Each part is checked for what it computes, so a backward pass matches only if it is the true one.
namespace kiln::detail {

/// A call of `matmul`, or the same product with both sides transposed.
struct MatrixProduct {
  int step = -1;
  Tensor left = {}, right = {}, result = {};

  explicit operator bool() const { return step >= 0; }
};

/// An elementwise call on the scores, the weights or a gradient of one, which is its input `through`.
struct ScoreStage {
  Link link;
  size_t through;

  std::string_view op() const { return link->op().name(); }
  /// The other operand of `add`, `mul` or `div`, the other choice of `where`, or the base of a dropout's draw.
  size_t other_slot() const { return op() == "where" ? 3 - through : 1 - through; }
  Tensor other() const { return link.optional_input(other_slot()); }
};

/// The calls that lead from `source` to a tensor, in their order. Copies and casts are only among the `steps`.
struct ScoreChain {
  Link source;
  std::vector<ScoreStage> stages = {};
  std::vector<int> steps = {};
};

struct WrittenAttention {
  ScoreChain scores, weights;  // from the first product to the softmax, and from there to the second
  MatrixProduct dots, out;
  Tensor query, key, value;  // from before the copies that `matmul` makes

  // The backward pass. Any part may be absent.
  Tensor dout = {};
  MatrixProduct dquery = {}, dkey = {}, dvalue = {};
  Link dscores = {};             // the softmax's gradient
  bool is_dscores_read = false;  // for more than `dquery` and `dkey`, such as a bias's gradient
};

/// Nothing if the softmax is no part of attention, if anything else needs its result, or if an operand changes before
/// the backward pass is over.
std::optional<WrittenAttention> find_written_attention(const Rewriter& rewriter, const Link& softmax);

/// The stage's other operand, if that is a number, or a single element that was filled with one.
std::optional<double> number_in(const Rewriter& rewriter, const ScoreStage& stage);

}  // namespace kiln::detail
