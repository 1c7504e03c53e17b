// Work that moves to the small side of a pooling.
#include "kiln/detail/pooling.h"
#include "kiln/detail/op_attrs.h"
#include "passes.h"

namespace kiln::detail {
namespace {

/// A function that never falls, whose gradient is an op of its output and of the upstream gradient.
struct Monotonic {
  std::string_view op, gradient;
  /// Whether it gives different inputs the same output only where it is flat. The others also do so by rounding, which
  /// in 16 bits would often move the gradient to another pixel.
  bool ties_only_where_flat;
};
constexpr Monotonic monotonic_functions[] = {
    {"relu", "relu_grad", true}, {"tanh", "tanh_grad", false}, {"sigmoid", "sigmoid_grad", false}};

/// Ops that share each value of input 0 out among the pixels of its own image.
constexpr std::string_view spreading_ops[] = {"max_pool2d_grad", "avg_pool2d_grad"};

/// Whether it rewrote `reader`, a step that reads the pooling's positions.
bool mask_before_unpooling(Rewriter& rewriter, const Monotonic& function, const Link& activation, const Link& pool,
                           int reader) {
  const Link unpool = link_at(rewriter, reader, "max_pool2d_grad");
  if (source_of(rewriter, unpool, slot::MaxPoolGrad::positions, "max_pool2d", slot::MaxPool::positions).step !=
      pool.step)
    return false;
  const Link mask = link_at(rewriter, rewriter.next_user(reader, unpool->output()), function.gradient);
  if (private_source_of(rewriter, mask, slot::ReluGrad::dy, "max_pool2d_grad").step != reader) return false;
  const Tensor& maxima = pool->output(slot::MaxPool::maxima);
  if (source_of(rewriter, mask, slot::ReluGrad::y, function.op).step != activation.step ||
      !has_same_windows(*pool.call, *unpool.call) || mask->output().shape() != pool->input(0).shape() ||
      !rewriter.is_unchanged(maxima, pool.step, mask.step))
    return false;
  return rewriter.replace({reader, mask.step}, {mask->output()}, [&] {
    const Tensor masked = mask->op()({maxima, unpool->input(slot::MaxPoolGrad::dy)});
    return unpool->op().call({masked, unpool->input(slot::MaxPoolGrad::positions)}, unpool.attrs());
  });
}

// A window's maximum is the function's output at the winning tap, so its gradient can be applied before the unpooling.
// That is right whichever way the forward calls run. Pooling first then changes the winner only among ties, such as in
// windows with nothing above a relu's 0, whose gradient is cleared: so it waits until every use of the winners has
// that.
void pool_before(Rewriter& rewriter, const Link& pool, const Monotonic& function, const Link& activation) {
  if (!is_same_layout(activation->input(0), activation->output()) || has_empty_window(*pool.call)) return;
  if (pool->output().numel() >= pool->input(0).numel()) return;
  if (!function.ties_only_where_flat && size_of(pool->output().dtype()) < 4) return;
  const Tensor& positions = pool->output(slot::MaxPool::positions);
  bool are_winners_free = !rewriter.is_visible(positions);
  for (const int reader : rewriter.readers(pool.step, positions))
    are_winners_free &= mask_before_unpooling(rewriter, function, activation, pool, reader);
  if (!are_winners_free || !private_source_of(rewriter, pool, 0, function.op)) return;
  rewriter.replace({activation.step, pool.step}, pool->outputs(), [&] {
    TensorList outputs = pool->op().call({activation->input(0)}, pool.attrs());
    outputs[slot::MaxPool::maxima] = activation->op()({outputs[slot::MaxPool::maxima]});
    return outputs;
  });
}

}  // namespace

void pool_before_monotonic(Rewriter& rewriter, const Link& pool) {
  for (const Monotonic& function : monotonic_functions) {
    if (const Link activation = source_of(rewriter, pool, 0, function.op))
      return pool_before(rewriter, pool, function, activation);
  }
}

// An image's sum stays the same to rounding.
void sum_before_unpooling(Rewriter& rewriter, const Link& sum) {
  Link unpool;
  for (const std::string_view op : spreading_ops) unpool = unpool ? unpool : source_of(rewriter, sum, 0, op);
  if (!unpool || !keeps_sums(*unpool.call)) return;
  const Tensor& pooled = unpool->input(0);
  const uint32_t reduced = sum->attrs<ReduceAttrs>().reduced;
  if (!has_dim(reduced, pooled.rank() - 2) || !has_dim(reduced, pooled.rank() - 1)) return;
  if (rewriter.last_writer(sum.step, pooled) >= unpool.step) return;
  rewriter.replace({sum.step}, sum->outputs(), [&] { return sum->op().call({pooled}, sum.attrs()); });
}

}  // namespace kiln::detail
