// The values of these layers and functions are compared with PyTorch's in tests/python/parity.
#include <cmath>

#include "support/support.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(SequenceLayers);

/// Checks the derivatives of both orders, at normal inputs of these shapes.
void expect_derivatives(const char* what, const GradcheckFunction& function, const std::vector<Shape>& shapes,
                        Device device) {
  TensorList inputs;
  for (const Shape& shape : shapes) inputs.push_back(randn(shape, {DType::f64, device}).requires_grad_());
  for (const GradcheckReport& report :
       {gradcheck(function, inputs, {.fast_mode = true}), gradgradcheck(function, inputs, {.fast_mode = true})})
    EXPECT_TRUE(report.ok()) << what << ": " << report.text();
}

template <class M>
M in_f64(M module, Device device) {
  module.to(DType::f64);
  module.to(device);
  return module;
}

TEST_P(SequenceLayers, HaveDerivativesOfBothOrders) {
  const auto lstm = in_f64(nn::LSTM(2, 3, {.num_layers = 2, .bidirectional = true}), device());
  const auto gru = in_f64(nn::GRU(2, 3, {.batch_first = true}), device());
  const auto encoder = in_f64(
      nn::TransformerEncoderLayer(4, 2, {.dim_feedforward = 5, .dropout = 0, .activation = nn::Activation::gelu}),
      device());
  const Tensor lengths = indices({3, 1});
  expect_derivatives(
      "LSTM",
      [&](const TensorList& in) {
        return lstm(in[0], {in[1], in[2]}, lengths).output;
      },
      {{3, 2, 2}, {4, 2, 3}, {4, 2, 3}}, device());
  expect_derivatives(
      "GRU", [&](const Tensor& x) { return gru(x, {}, lengths).state; }, {{2, 3, 2}}, device());
  expect_derivatives(
      "encoder", [&](const Tensor& x) { return encoder(x, {.is_causal = true}); }, {{4, 2, 4}}, device());
  expect_derivatives(
      "weights", [&](const Tensor& x) { return encoder.self_attn(x, x, x).weights; }, {{3, 4}}, device());
}

TEST_P(SequenceLayers, ComposedFunctionsHaveDerivativesOfBothOrders) {
  using In = const TensorList&;
  const auto check = [](const char* what, const std::vector<Shape>& shapes, Tensor (*function)(In)) {
    expect_derivatives(what, function, shapes, device());
  };
  check("nearest", {{1, 2, 3, 2}}, [](In in) { return interpolate(in[0], {.scale_factor = 2}); });
  check("bilinear", {{1, 2, 3, 4}}, [](In in) {
    return interpolate(in[0], {.size = {5, 3}, .mode = Interpolation::bilinear});
  });
  check("grid_sample", {{2, 2, 3, 4}, {2, 2, 3, 2}},
        [](In in) { return grid_sample(in[0], in[1], {.padding_mode = GridPadding::reflection}); });
  check("pixel_shuffle", {{1, 4, 2, 3}}, [](In in) { return pixel_unshuffle(sin(pixel_shuffle(in[0], 2)), 2); });
  check("conv3d", {{2, 2, 3, 3, 3}, {2, 1, 2, 2, 2}, {2}},
        [](In in) { return conv3d(in[0], in[1], in[2], {.padding = Padding::same, .groups = 2}); });
  check("conv_transpose1d", {{2, 4}, {2, 3, 2}},
        [](In in) { return conv_transpose1d(in[0], in[1], {}, {.stride = 2}); });
  check("pooling", {{2, 12}}, [](In in) { return adaptive_avg_pool1d(avg_pool1d(max_pool1d(in[0], 2), 2), 2); });
  check("rotary_embedding", {{3, 4}, {3}}, [](In in) { return rotary_embedding(in[0], in[1]); });
  check("huber_loss", {{9}, {9}},
        [](In in) { return huber_loss(in[0], in[1]) + smooth_l1_loss(in[0], in[1], {.beta = 2}); });
  check("kl_div", {{2, 3}, {2, 3}}, [](In in) { return kl_div(in[0], sigmoid(in[1]), {KlReduction::batchmean}); });
  check("cross_entropy", {{2, 3}, {2, 3}}, [](In in) { return cross_entropy(in[0], softmax(in[1], 1)); });
  check("binary_cross_entropy", {{5}, {5}}, [](In in) { return binary_cross_entropy(sigmoid(in[0]), sigmoid(in[1])); });
}

TEST_P(SequenceLayers, CellsTakeTheStepsOfTheirLayers) {
  const auto lstm = in_f64(nn::LSTM(2, 3), device());
  const auto gru = in_f64(nn::GRU(2, 3), device());
  const auto lstm_cell = in_f64(nn::LSTMCell(2, 3), device());
  const auto gru_cell = in_f64(nn::GRUCell(2, 3), device());
  for (size_t i = 0; i < 4; ++i) {
    lstm_cell.parameters()[i].detach().copy_(lstm.parameters()[i].detach());
    gru_cell.parameters()[i].detach().copy_(gru.parameters()[i].detach());
  }
  const Tensor x = randn({4, 5, 2}, on_device(DType::f64));
  nn::LSTMState state;
  Tensor h;
  for (const Tensor& row : unbind(x)) {
    state = lstm_cell(row, state);
    h = gru_cell(row, h);
  }
  EXPECT_TRUE(is_close(lstm(x).output[-1], state.h, 1e-12));
  EXPECT_TRUE(is_close(lstm(x).state.c[0], state.c, 1e-12));
  EXPECT_TRUE(is_close(gru(x).state[0], h, 1e-12));
}

TEST_P(SequenceLayers, PaddingCountsForNothingCompiledToo) {
  const auto gru = in_f64(nn::GRU(2, 3, {.bidirectional = true}), device());
  const Tensor x = randn({4, 2, 2}, on_device(DType::f64));
  x[3].fill_(NAN);
  auto gradient =
      compile([&](const Tensor& lengths) { return grad(sum(gru(x, {}, lengths).output), gru.parameters())[0]; });
  for (const int64_t length : {1, 3}) {
    const Tensor alone = gru(x.slice(0, 0, length).select(1, 0)).output;
    EXPECT_TRUE(is_close(gradient(indices({length, 0})), grad(sum(alone), gru.parameters())[0], 1e-12));
  }
  EXPECT_TRUE(fails_with([&] { gru(x, {}, indices({1, 57})); }, {"57"}));
  EXPECT_TRUE(fails_with([&] { gradient(indices({-2, 1})); }, {"-2"}));
}

TEST_P(SequenceLayers, TheEncoderIsItsPartsAndAQueryMaySeeNothing) {
  const Tensor x = randn({3, 2, 4}, on_device(DType::f64)), hidden = floats({0, 0, 1, 1, 1, 1}, {2, 3}, DType::boolean);
  for (const bool norm_first : {false, true}) {
    auto layer = in_f64(nn::TransformerEncoderLayer(4, 2, {.dim_feedforward = 5, .norm_first = norm_first}), device());
    layer.eval();
    const Tensor in = norm_first ? layer.norm1(x) : x;
    const auto [attended, weights] = layer.self_attn(in, in.clone(), in, {.key_padding_mask = hidden});
    EXPECT_TRUE(has_values(sum(weights, -1), {1, 1, 1, 0, 0, 0}, 1e-12));
    const Tensor y = norm_first ? x + attended : layer.norm1(x + attended);
    const Tensor z = y + layer.linear2(relu(layer.linear1(norm_first ? layer.norm2(y) : y)));
    EXPECT_TRUE(is_close(layer(x, {.src_key_padding_mask = hidden}), norm_first ? z : layer.norm2(z), 1e-12));
  }
}

TEST(SequenceLayer, AttentionHasPyTorchsNames) {
  const auto names = [](const nn::Module& module) {
    std::string text;
    for (const auto& [name, tensor] : module.named_parameters()) text += name + ' ';
    return text;
  };
  EXPECT_EQ(names(nn::MultiheadAttention(4, 2)), "in_proj_weight in_proj_bias out_proj.weight out_proj.bias ");
  EXPECT_EQ(names(nn::MultiheadAttention(4, 2, {.bias = false, .kdim = 3})),
            "q_proj_weight k_proj_weight v_proj_weight out_proj.weight ");
  EXPECT_EQ(
      names(nn::TransformerEncoderLayer(4, 2, {.bias = false})),
      "self_attn.in_proj_weight self_attn.out_proj.weight linear1.weight linear2.weight norm1.weight norm2.weight ");
}

/// The matrix that resizes a line, from the definition.
Tensor resizing_matrix(int64_t from, int64_t to, bool align_corners) {
  std::vector<double> weights(to * from);
  for (int64_t i = 0; i < to; ++i) {
    const double place = align_corners ? static_cast<double>(i * (from - 1)) / std::max<int64_t>(to - 1, 1)
                                       : std::clamp((i + 0.5) * from / to - 0.5, 0.0, from - 1.0);
    for (int64_t j = 0; j < from; ++j) weights[i * from + j] = std::max(1 - std::abs(place - j), 0.0);
  }
  return tensor(weights, {to, from}, {DType::f64});
}

TEST_P(SequenceLayers, BilinearInterpolationIsAProductWithTwoMatrices) {
  const auto between = [](int64_t low, int64_t high) { return randint(low, high + 1, {}).item<int64_t>(); };
  const std::pair<DType, double> dtypes[] = {{DType::f64, 1e-12}, {DType::f32, 1e-4}, {DType::bf16, 4e-3}};
  for (int i = 0; i < case_count(36, 360); ++i) {
    const auto [dtype, tolerance] = dtypes[i % 3];
    const bool align_corners = i % 4 < 2;
    const Shape shape{2, i % 5 < 2 ? 8 : between(1, 5), between(1, 30), between(1, 30)};
    const int64_t height = between(1, 70), width = i % 7 == 0 ? shape[3] : between(1, 70);
    const Tensor x = randn(shape).to(dtype), dy = randn({2, shape[1], height, width}).to(dtype);
    const Tensor down = resizing_matrix(shape[2], height, align_corners);
    const Tensor across = resizing_matrix(shape[3], width, align_corners);
    SCOPED_TRACE(testing::Message() << dtype << ' ' << shape << " to " << dy.shape() << ", corners " << align_corners);

    const Tensor leaf = (i % 2 == 0 ? x : to_channels_last(x)).to(device()).requires_grad_();
    const Tensor y =
        interpolate(leaf, {.size = {height, width}, .mode = Interpolation::bilinear, .align_corners = align_corners});
    const Tensor dx = grad(y, {leaf}, {.grad_outputs = {dy.to(device())}})[0];
    EXPECT_EQ(y.dtype(), dtype);
    EXPECT_TRUE(
        is_close(y.detach().to(DType::f64), matmul(matmul(down, x.to(DType::f64)), across.transpose(0, 1)), tolerance));
    EXPECT_TRUE(
        is_close(dx.to(DType::f64), matmul(matmul(down.transpose(0, 1), dy.to(DType::f64)), across), tolerance));
  }
}

TEST(SequenceLayer, ImagesStayChannelsLast) {
  const Tensor x = to_channels_last(randn({2, 8, 4, 6}));
  for (const Tensor& y :
       {interpolate(x, {.scale_factor = 2}), interpolate(x, {.size = 5}), pixel_shuffle(x, 2), pixel_unshuffle(x, 2),
        interpolate(x, {.size = {3, 9}, .mode = Interpolation::bilinear}), dropout2d(x)})
    EXPECT_TRUE(to_channels_last(y).is_same(y)) << y.shape() << " has strides " << y.strides();
}

TEST(SequenceLayer, SaturatedProbabilitiesHaveAFiniteLossAndGradient) {
  const Tensor x = tensor<float>({0, 1, 0, 1}).requires_grad_();
  const Tensor losses = binary_cross_entropy(x, tensor<float>({0, 1, 1, 0}), {.reduction = Reduction::none});
  EXPECT_TRUE(has_values(losses, {0, 0, 100, 100}));
  EXPECT_TRUE(has_values(grad(sum(losses), {x})[0], {0, 0, -1e12, 1e12}));
}

TEST(SequenceLayer, ErrorsNameTheCause) {
  const Tensor x = ones({4, 3, 2}), image = ones({1, 3, 4, 4});
  EXPECT_TRUE(fails_with([&] { nn::LSTM(5, 3)(x); }, {"LSTM", "[4, 3, 2]", "[steps, batch, 5]"}));
  EXPECT_TRUE(fails_with([&] { nn::GRU(2, 3)(x, ones({3, 3})); }, {"GRU", "state is [3, 3]", "[1, 3, 3]"}));
  EXPECT_TRUE(fails_with([&] { nn::GRU(2, 3)(x, {}, ones({3})); }, {"lengths is f32 [3]"}));
  EXPECT_TRUE(fails_with([] { nn::MultiheadAttention(5, 2); }, {"5", "2 heads"}));
  EXPECT_TRUE(fails_with(
      [&] {
        nn::MultiheadAttention(2, 1)(x, x, x, {.key_padding_mask = ones({4, 3})});
      },
      {"key_padding_mask is [4, 3]", "[3, 4]"}));
  EXPECT_TRUE(fails_with([&] { interpolate(image, {}); }, {"size or scale_factor", "neither"}));
  EXPECT_TRUE(fails_with([&] { interpolate(image, {.size = {1, 2, 3}}); }, {"size needs one number or 2", "3"}));
  EXPECT_TRUE(fails_with([&] { interpolate(image, {.size = 2, .mode = Interpolation::linear}); }, {"bilinear"}));
  EXPECT_TRUE(fails_with([&] { grid_sample(image, image); }, {"grid is [1, 3, 4, 4]", "[1, P, Q, 2]"}));
  EXPECT_TRUE(fails_with([&] { pixel_shuffle(image, 2); }, {"[1, 3, 4, 4]", "multiple of 4"}));
  EXPECT_TRUE(fails_with([&] { max_pool1d(x, 3); }, {"max_pool1d", "[4, 3, 2]", "too small"}));
  EXPECT_TRUE(fails_with([&] { conv3d(image, ones({1, 1, 4, 1, 1})); }, {"conv3d", "[4, 1, 1]", "does not fit"}));
}

}  // namespace
}  // namespace kiln::test
