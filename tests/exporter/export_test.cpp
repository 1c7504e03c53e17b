// What needs no program that runs ONNX. tests/python/export compares results with onnxruntime's.
#include <algorithm>

#include "io/files.h"
#include "kiln/detail/registry.h"
#include "src/model.h"
#include "support/support.h"

namespace kiln::test {
namespace {

using detail::OnnxModel;
using detail::OnnxNode;

struct Tagger : nn::Module {
  nn::Conv2d& conv = add_module("conv", nn::Conv2d(3, 8, 3, {.padding = 1}));
  nn::BatchNorm2d& norm = add_module("norm", nn::BatchNorm2d(8));
  nn::GRU& gru = add_module("gru", nn::GRU(8, 8, {.batch_first = true}));
  nn::Dropout& drop = add_module("drop", nn::Dropout(0.5));

  nn::GRUResult operator()(const Tensor& images) const {
    const Tensor x = max_pool2d(norm(conv(images)), 2).flatten(2).transpose(1, 2);
    return gru(drop(scaled_dot_product_attention(x, x, x)) + tensor({0.5}, x.options()));
  }
};

OnnxModel model_of(const Tagger& tagger, const Tensor& images) {
  const auto function = [&](const TensorList& x) { return TensorList{tagger(x[0]).output.to(Device::cpu())}; };
  return exporter::make_model(function, {images}, {.dynamic_axes = {{"input", {{3, "width"}}}}, .module = &tagger});
}

/// Without the nodes that only arrange tensors, or compute their sizes.
std::vector<std::string> work_of(const OnnxModel& model) {
  std::vector<std::string> types;
  for (const OnnxNode& node : model.nodes) {
    const bool is_work = node.type != "Transpose" && node.type != "Reshape" && !node.outputs[0].starts_with("/sizes");
    if (is_work) types.push_back(node.type);
  }
  return types;
}

Tensor constant_of(const OnnxModel& model, const std::string& name) {
  const auto found = std::ranges::find(model.constants, name, &std::pair<std::string, Tensor>::first);
  return found != model.constants.end() ? found->second : Tensor();
}

TEST(Export, EachOpHasARuleOrAReason) {
  for (const Op* op : all_ops()) {
    EXPECT_NE(exporter::rule_for(*op) != nullptr, !exporter::why_no_rule(op->name()).empty())
        << op->name() << " needs either a rule in exporter/src/*_rules.cpp, or a reason in exporter/src/rules.cpp";
  }
}

KILN_DEVICE_SUITE(ExportFrom);

TEST_P(ExportFrom, NeitherDeviceNorLayoutNorAutocastChangesTheModel) {
  Tagger tagger;
  const Tensor images = randn({2, 3, 4, 6});
  const OnnxModel plain = model_of(tagger, images);
  tagger.to(device());
  tagger.to_channels_last();
  const Autocast autocast(DType::bf16);
  const OnnxModel moved = model_of(tagger, to_channels_last(images.to(device())));
  EXPECT_EQ(work_of(moved), work_of(plain));
  for (const auto& [name, weight] : tagger.named_parameters())
    EXPECT_TRUE(has_same_bits(constant_of(moved, name), weight.detach().to(Device::cpu()))) << name;
}

TEST(Export, AModuleKeepsEachOfItsModes) {
  Tagger tagger;
  tagger.gru.eval();
  const OnnxModel model = model_of(tagger, randn({1, 3, 4, 4}));
  EXPECT_EQ(std::ranges::count(model.nodes, "GRU", &OnnxNode::type), 1);
  EXPECT_TRUE(has_same_bits(constant_of(model, "norm.running_var"), ones({8})));
  EXPECT_TRUE(tagger.is_training() && tagger.drop.is_training() && !tagger.gru.is_training());
}

TEST(Export, ABufferThatTheModelReplacesIsRefusedAndPutBack) {
  nn::Module module;
  Tensor& total = module.add_buffer("total", ones({3}));
  const auto add_up = [&](const TensorList& x) { return TensorList{total = total + x[0]}; };
  EXPECT_TRUE(fails_with(
      [&] {
        exporter::make_model(add_up, {ones({2, 3})}, {.module = &module});
      },
      {"replaces total"}));
  EXPECT_TRUE(has_values(total, {1, 1, 1}));
}

TEST(Export, ACustomOpIsNamedWithItsModule) {
  static const Op& op = *[] {
    Op* const made = detail::OpAccess::make().release();  // unregistered, so that no other test meets it
    detail::OpAccess::record(*made) = {.name = "sum", .infer = [](Call& call) { call.add_output({}, DType::f32); }};
    return made;
  }();
  const std::string path = "body.0";
  const auto function = [&](const TensorList& x) {
    const detail::ErrorScope scope(path);
    return op.call(x);
  };
  EXPECT_TRUE(fails_with([&] { exporter::make_model(function, {ones({2})}, {}); },
                         {"export_onnx: sum (in body.0): cannot be exported"}));
}

TEST(Export, ModelsOfEachFormAreWrittenOrTheBuildSaysWhatItLacks) {
  const Folder folder;
  const Tensor x = ones({2, 3});
  const std::string path = folder / "model.onnx";
  if (!has_onnx()) {
    EXPECT_TRUE(fails_with([&] { export_onnx(nn::ReLU(), x, path); }, {"built without ONNX", "libonnx-dev"}));
    return;
  }
  const auto has = [&](const char* text) { return content_of(path).find(text) != std::string::npos; };
  export_onnx(nn::LSTM(3, 4), x, path);
  EXPECT_TRUE(has("weight_hh_l0") && has("output_2") && !has("output_3"));
  export_onnx(compile(nn::Linear(3, 4)), {x}, path);
  EXPECT_TRUE(has("Gemm") && has("bias"));
  export_onnx([](const auto& a, const auto& b) { return std::tuple(a - b, max(a, 1)); }, {x, x}, path);
  EXPECT_TRUE(has("Sub") && has("input_1") && has("output_2"));
  export_onnx([](const TensorList& all) { return TensorList{cat(all)}; }, TensorList(9, x), path);
  EXPECT_TRUE(has("input_8"));
  EXPECT_TRUE(fails_with([&] { export_onnx(nn::ReLU(), {x, x}, path); }, {"cannot be called with 2 tensors"}));
  EXPECT_TRUE(has("input_8") && folder.entry_count() == 1);
}

TEST(Export, WeightsBeyondTheLimitGoToASecondFile) {
  if (!has_onnx()) GTEST_SKIP() << "needs ONNX";
  const Folder folder;
  const nn::Linear layer(100, 300);
  const auto function = [&](const TensorList& x) { return TensorList{layer(x[0])}; };
  const OnnxModel model = exporter::make_model(function, {ones({2, 100})}, {.module = &layer});
  EXPECT_TRUE(fails_with([&] { detail::save_onnx(folder / "m.onnx", model, 100); }, {"without its weights"}));
  EXPECT_EQ(folder.entry_count(), 0);

  detail::save_onnx(folder / "m.onnx", model, 1000);
  const auto bytes_of = [](const Tensor& x) { return std::string(static_cast<const char*>(x.raw_data()), x.nbytes()); };
  EXPECT_EQ(content_of(folder / "m.onnx.data"),
            bytes_of(layer.weight) + std::string(2880, '\0') + bytes_of(layer.bias));
  EXPECT_NE(content_of(folder / "m.onnx").find("122880"), std::string::npos);
}

}  // namespace
}  // namespace kiln::test
