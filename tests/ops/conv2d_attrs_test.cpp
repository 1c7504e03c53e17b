// What a kernel from outside kiln learns of a convolution's call.
#include <kiln/kernel/conv2d_attrs.h>
#include <kiln/kernel/op.h>

#include "support/support.h"

namespace kiln::test {
namespace {

TEST(Conv2dAttrs, CallAllThreeOpsAsConv2dDoes) {
  const Conv2dOptions options = {.stride = {2, 1}, .padding = {1, 2}, .dilation = {1, 2}, .groups = 2};
  const Tensor x = randn({2, 4, 7, 6}).requires_grad_(), weight = randn({6, 2, 3, 2}).requires_grad_();
  const Tensor y = conv2d(x, weight, {}, options), dy = randn(y.shape());
  const TensorList grads = grad(sum(y * dy), {x, weight});

  const Attrs attrs = conv2d_attrs(x.shape(), weight.shape(), options);
  EXPECT_TRUE(is_close(find_op("conv2d")({x, weight}, attrs), y));
  EXPECT_TRUE(is_close(find_op("conv2d_input_grad")({dy, weight}, attrs), grads[0]));
  EXPECT_TRUE(is_close(find_op("conv2d_weight_grad")({x, dy}, attrs), grads[1]));
  EXPECT_TRUE(fails_with([&] { conv2d_attrs(x.shape(), weight.shape()); }, {"conv2d", "needs 2 channels"}));
}

TEST(Conv2dAttrs, GiveTheOptionsBack) {
  static Conv2dOptions seen;
  static const Op& look = define_op({.name = "test_conv2d_options", .infer = [](Call& call) {
                                       seen = conv2d_options(call);
                                       call.add_view(call.input(0).shape(), call.input(0).strides());
                                     }});
  const Tensor x = zeros({1, 4, 9, 9});
  look({x},
       conv2d_attrs(x.shape(), {2, 2, 2, 2}, {.stride = {1, 2}, .padding = {3, 4}, .dilation = {5, 6}, .groups = 2}));
  EXPECT_EQ(seen.stride, Size2d(1, 2));
  EXPECT_EQ(seen.padding.size(), Size2d(3, 4));
  EXPECT_EQ(seen.dilation, Size2d(5, 6));
  EXPECT_EQ(seen.groups, 2);

  look({x}, conv2d_attrs(x.shape(), {2, 4, 5, 4}, {.padding = Padding::same}));
  EXPECT_EQ(seen.padding.size(), Size2d(2, 1));
}

}  // namespace
}  // namespace kiln::test
