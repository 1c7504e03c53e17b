#pragma once

#include <algorithm>

#include "compiler/launches.h"

// Compares small networks, forward and backward, with eager.
namespace kiln::test {

/// Gives an output to differentiate, and then any other results, from leaves.
using ImageNet = std::function<TensorList(const TensorList&)>;

/// Channels-last, if they are images. Their sums are exact, and most windows have ties.
inline Tensor few_integers(const Shape& shape, const TensorOptions& options) {
  const Tensor values = randint(-2, 3, shape).to(options.dtype.value()).to(options.device);
  return shape.rank() == 4 ? to_channels_last(values) : values;
}

/// Expects eager's results and gradients, and returns the compiled step's calls, each between spaces.
inline std::string calls_like_eager(const ImageNet& net, TensorList leaves, double tolerance = 0) {
  const Tensor like = net(leaves)[0];
  const Tensor upstream = (-like).copy_(randint(-2, 3, like.shape()));  // in its layout
  for (Tensor& leaf : leaves) leaf = leaf.detach().requires_grad_();
  const auto step = [&] {
    TensorList results = net(leaves);
    std::ranges::copy(grad(results[0], leaves, {.grad_outputs = {upstream}}), std::back_inserter(results));
    return results;
  };
  auto compiled = compile(step);
  const std::string calls = " " + Launches::of(compiled) + " ";
  manual_seed(5);
  const TensorList wanted = step();
  manual_seed(5);
  const TensorList actual = compiled();
  for (size_t i = 0; i < wanted.size(); ++i)
    EXPECT_TRUE(is_close(actual.at(i), wanted[i].detach(), tolerance)) << "result " << i << " of" << calls;
  return calls;
}

/// Whether an op runs as a call of its own.
inline bool has_call(const std::string& calls, const std::string& op) {
  return calls.find(" " + op + " ") != std::string::npos;
}

}  // namespace kiln::test
