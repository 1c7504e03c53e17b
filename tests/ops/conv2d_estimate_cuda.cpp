// The estimates by which a GPU's kernel for a convolution is chosen.
#include <set>

#include "conv2d/estimate/work.h"
#include "support/support.h"

namespace kiln::test {
namespace {

using namespace detail::conv;

Layer wide_layer(ConvPass pass, int64_t batch) {
  return {{batch, 128, 256, 1, 16, 16, 3, 3, 8, 8, 2, 2, 1, 1, 1, 1}, pass, 2, true, true, 132};
}

TEST(ConvEstimate, EachPassIsAProductOfTheSameWork) {
  for (const ConvPass pass : {ConvPass::forward, ConvPass::input_grad, ConvPass::weight_grad}) {
    const ProductSizes product = product_of(wide_layer(pass, 4));
    EXPECT_EQ(product.rows * product.columns * product.terms, 4 * 8 * 8 * 256 * 128 * 9);
  }
}

TEST(ConvEstimate, ATileMoreThanFillsTheGpuTakesASecondWave) {
  const Layer layer = wide_layer(ConvPass::forward, 1);
  const auto products = [&](int64_t tiles) {
    Work work;
    count_tiles(work, layer, {tiles * 64, 64, 512}, {});
    return work.products;
  };
  EXPECT_EQ(products(1), products(132));
  EXPECT_EQ(products(133), 2 * products(132));
}

class ConvEstimateOnGpu : public OnGpu {};

TEST_F(ConvEstimateOnGpu, EachOfKilnsKernelsHasRatesForEachPass) {
  const TensorOptions like{DType::f16, Device::cuda()};
  std::set<std::string> methods;
  for (const auto& [groups, filter] : {std::pair<int64_t, int64_t>{1, 1}, {16, 3}, {1, 9}}) {
    const int64_t side = 13 - filter;
    const ConvAttrs attrs{{2, 16, 16, groups, 12, 12, filter, filter, side, side, 1, 1, 1, 1, 0, 0}, true, true};
    const Tensor x = to_channels_last(zeros({2, 16, 12, 12}, like)),
                 y = to_channels_last(zeros({2, 16, side, side}, like));
    const Tensor weight = to_channels_last(zeros({16, 16 / groups, filter, filter}, like));
    const std::pair<const char*, TensorList> calls[] = {
        {"conv2d", {x, weight}}, {"conv2d_input_grad", {y, weight}}, {"conv2d_weight_grad", {x, y}}};
    for (const auto& [op, inputs] : calls) {
      for (const auto& [kernel, work] : work_of_kernels(find_op(op), inputs, attrs)) {
        EXPECT_TRUE(work.microseconds() > 1 && work.microseconds() < 1000) << work.method << ' ' << work.microseconds();
        methods.insert(work.method);
      }
    }
  }
  EXPECT_GE(methods.size(), 11);  // three more where `window` has its instructions
}

}  // namespace
}  // namespace kiln::test
