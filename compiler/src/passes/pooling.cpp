// Work that moves to the small side of a max pooling, or into it.

#include "kiln/detail/pooling.h"
#include "kiln/detail/op_attrs.h"
#include "passes.h"

namespace kiln::detail {
namespace {

/// Whether it rewrote `reader`, a step that reads the pooling's positions.
bool mask_before_unpooling(Rewriter& rewriter, const Link& activation, const Link& pool, int reader) {
  const Link unpool = link_at(rewriter, reader, "max_pool2d_grad");
  if (source_of(rewriter, unpool, slot::MaxPoolGrad::positions, "max_pool2d", slot::MaxPool::positions).step !=
      pool.step)
    return false;
  const Link mask = link_at(rewriter, rewriter.next_user(reader, unpool->output()), "relu_grad");
  if (private_source_of(rewriter, mask, slot::ReluGrad::dy, "max_pool2d_grad").step != reader) return false;
  const Tensor& maxima = pool->output(slot::MaxPool::maxima);
  if (source_of(rewriter, mask, slot::ReluGrad::y, "relu").step != activation.step ||
      !has_same_windows(*pool.call, *unpool.call) || mask->output().shape() != pool->input(0).shape() ||
      !rewriter.is_unchanged(maxima, pool.step, mask.step))
    return false;
  return rewriter.replace({reader, mask.step}, {mask->output()}, [&] {
    const Tensor masked = mask->op()({maxima, unpool->input(slot::MaxPoolGrad::dy)});
    return unpool->op().call({masked, unpool->input(slot::MaxPoolGrad::positions)}, unpool.attrs());
  });
}

}  // namespace

// A window's maximum is the relu's output at the winning tap, so the gradient can be masked before it is unpooled.
// That is right whichever way the forward calls run. Pooling first then changes the winner only in windows with
// nothing above 0, whose gradient the mask has cleared: so it waits until every use of the winners has such a mask.
void pool_before_relu(Rewriter& rewriter, const Link& pool) {
  const Link activation = source_of(rewriter, pool, 0, "relu");
  if (!activation || !is_same_layout(activation->input(0), activation->output()) || has_empty_window(*pool.call) ||
      pool->output().numel() >= pool->input(0).numel())
    return;
  const Tensor& positions = pool->output(slot::MaxPool::positions);
  bool are_winners_free = !rewriter.is_visible(positions);
  for (const int reader : rewriter.readers(pool.step, positions))
    are_winners_free &= mask_before_unpooling(rewriter, activation, pool, reader);
  if (!are_winners_free || !private_source_of(rewriter, pool, 0, "relu")) return;
  rewriter.replace({activation.step, pool.step}, pool->outputs(), [&] {
    TensorList outputs = pool->op().call({activation->input(0)}, pool.attrs());
    outputs[slot::MaxPool::maxima] = activation->op()({outputs[slot::MaxPool::maxima]});
    return outputs;
  });
}

// The bias is added before the taps are compared, and not to the maxima: its rounding makes ties, and those decide
// where the gradient goes.
void add_bias_in_pooling(Rewriter& rewriter, const Link& pool) {
  const Link conv = private_source_of(rewriter, pool, 0, "conv2d");
  if (!conv || !conv->has_input(slot::Layer::bias) || !conv.kernel().adds_bias_apart) return;
  rewriter.replace({conv.step, pool.step}, pool->outputs(), [&] {
    const Tensor unbiased = conv->op()({conv->input(slot::Layer::x), conv->input(slot::Layer::weight)}, conv.attrs());
    return find_op("biased_max_pool2d").call({unbiased, conv->input(slot::Layer::bias)}, pool.attrs());
  });
}

// Unpooling puts each value somewhere in its own image, among zeros, so an image's sum stays the same to rounding.
void sum_before_unpooling(Rewriter& rewriter, const Link& sum) {
  const Link unpool = source_of(rewriter, sum, 0, "max_pool2d_grad");
  if (!unpool || has_empty_window(*unpool.call)) return;
  const Tensor& pooled = unpool->input(slot::MaxPoolGrad::dy);
  const uint32_t reduced = sum->attrs<ReduceAttrs>().reduced;
  if (!has_dim(reduced, pooled.rank() - 2) || !has_dim(reduced, pooled.rank() - 1)) return;
  if (rewriter.last_writer(sum.step, pooled) >= unpool.step) return;
  rewriter.replace({sum.step}, sum->outputs(), [&] { return sum->op().call({pooled}, sum.attrs()); });
}

}  // namespace kiln::detail
