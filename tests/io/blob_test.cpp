#include <kiln/blob.h>

#include <array>

#include "support/support.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(Blob);

TEST(HostBlob, SharesTheBufferAndCallsItsDeleterAfterTheLastUse) {
  std::array<double, 6> values = {1, 2, 3, 4, 5, 6};
  std::vector<void*> deleted;
  Tensor x =
      from_blob(values.data(), {2, 2}, {.strides = Strides{1, 3}, .deleter = [&](void* p) { deleted.push_back(p); }});
  EXPECT_EQ(x.dtype(), DType::f64);
  EXPECT_TRUE(has_values(x, {1, 4, 2, 5}));
  x[1].fill_(0);
  EXPECT_EQ(values, (std::array<double, 6>{1, 0, 3, 4, 0, 6}));

  const Tensor weight = ones({2}, {DType::f64}).requires_grad_();
  const Tensor loss = sum(x[0] * weight);
  x = {};
  EXPECT_TRUE(deleted.empty()) << "the tape still needs it";
  loss.backward();
  EXPECT_TRUE(has_values(weight.grad(), {1, 4}));
  EXPECT_EQ(deleted, std::vector<void*>{values.data()});
}

TEST(HostBlob, RefusesBadBuffersAndLeavesThemToTheCaller) {
  std::array<float, 4> values{};
  int deleted = 0;
  const auto wrap = [&](void* data, const Shape& shape, const Strides& strides) {
    return [=, &deleted] { from_blob(data, shape, {.strides = strides, .deleter = [&](void*) { ++deleted; }}); };
  };
  EXPECT_TRUE(fails_with(wrap(nullptr, {2}, {1}), {"from_blob", "null"}));
  EXPECT_TRUE(fails_with(wrap(values.data(), {-2}, {1}), {"negative size"}));
  EXPECT_TRUE(fails_with(wrap(values.data(), {2}, {-1}), {"stride", "[-1]"}));
  EXPECT_TRUE(fails_with(wrap(values.data(), {2, 2}, {1}), {"needs 2 strides"}));
  EXPECT_TRUE(fails_with(wrap(values.data(), {3}, {INT64_MAX}), {"spans more than"}));
  EXPECT_TRUE(fails_with(wrap(reinterpret_cast<char*>(values.data()) + 2, {2}, {1}), {"multiple of 4"}));
  EXPECT_TRUE(fails_with([&] { compile(wrap(values.data(), {2}, {1}))(); }, {"from_blob", "outside"}));
  EXPECT_EQ(deleted, 0);
  wrap(nullptr, {0, 2}, {-7, 5})();
  EXPECT_EQ(deleted, 1);
}

/// The same values in a wrapped buffer that starts one element past an aligned address.
Tensor misaligned(const Tensor& values) {
  const Tensor buffer = zeros({values.numel() + 1}, values.options());
  return from_blob(buffer.slice(0, 1).raw_data(), values.shape(),
                   {.dtype = values.dtype(), .device = values.device(), .deleter = [buffer](void*) {}})
      .copy_(values);
}

TEST_P(Blob, KernelsTakeBuffersThatAreAlignedOnlyToAnElement) {
  const auto results = [](const Tensor& x, const Tensor& w) {
    const Tensor images = x.view({2, 8, 8, 32}), heads = x.view({1, 2, 64, 32});
    return TensorList{x * x + 1,
                      sum(x, 0),
                      cumsum(x, 1),
                      softmax(x, 1),
                      linear(x, w, w[0].slice(0, 0, 16)),
                      layer_norm(x, {64}, w[0], w[1]),
                      conv2d(images, w.view({32, 8, 2, 2})),
                      max_pool2d(images, 2),
                      scaled_dot_product_attention(heads, heads, heads),
                      cat({x, w}, 0),
                      x.transpose(0, 1).contiguous()};
  };
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const Tensor x = rand({64, 64}, on_device(dtype)), w = rand({16, 64}, on_device(dtype));
    const TensorList wanted = results(x, w), actual = results(misaligned(x), misaligned(w));
    for (size_t i = 0; i < wanted.size(); ++i) EXPECT_TRUE(is_close(actual[i], wanted[i])) << dtype << " result " << i;
  }
}

TEST_P(Blob, ACompiledStepReadsAndWritesWrappedBuffersWhereTheyLie) {
  const Tensor buffer = ones({65}, on_device()), values = buffer.slice(0, 1);
  const Tensor captured = from_blob(values.data<float>(), {64}, {.device = device()});
  auto step = compile([&](const Tensor& x) {
    captured.copy_(captured * 2 + x);
    return sum(captured);
  });
  const Tensor argument = misaligned(ones({64}, on_device()));
  EXPECT_TRUE(has_values(step(argument), {3 * 64}));
  values.fill_(10);
  EXPECT_TRUE(has_values(step(argument), {21 * 64}));
  EXPECT_TRUE(is_close(values, full({64}, 21.0)));
}

}  // namespace
}  // namespace kiln::test
