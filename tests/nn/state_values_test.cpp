// The values that a load refuses because they would change, and that a save refuses because the run has diverged.
#include <kiln/kernel/require.h>

#include <cfloat>
#include <cmath>
#include <filesystem>

#include "io/files.h"
#include "support/support.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(StateValues);

TEST_P(StateValues, ALoadThatWouldChangeAValueChangesNothing) {
  struct Case {
    Tensor value;
    DType into;
    const char* lost;  // or null
  };
  const auto real = [](double value, DType dtype = DType::f32) { return full({}, value, {dtype}); };
  const auto whole = [](int64_t value) { return full({}, value); };
  const Case cases[] = {{real(2.75), DType::i64, "2.75"},
                        {real(NAN), DType::i32, "nan"},
                        {real(INFINITY), DType::i64, "inf"},
                        {real(0x1p63), DType::i64, "9.22"},
                        {real(-1, DType::bf16), DType::u8, "-1"},
                        {real(0.5), DType::boolean, "0.5"},
                        {real(65520), DType::f16, "65520"},
                        {real(-131072, DType::bf16), DType::f16, "-131072"},
                        {real(FLT_MAX), DType::bf16, "3.40"},
                        {real(0x1p130, DType::f64), DType::f32, "e+39"},
                        {whole(256), DType::u8, "256"},
                        {whole(2), DType::boolean, "2"},
                        {whole(int64_t{1} << 31), DType::i32, "2147483648"},
                        {whole(257), DType::bf16, "257"},
                        {whole(70000), DType::f16, "70000"},
                        {whole(INT64_MAX), DType::f64, "9223372036854775807"},
                        {real(-3), DType::i32, nullptr},
                        {real(1), DType::boolean, nullptr},
                        {real(0.1), DType::bf16, nullptr},
                        {real(1e-10), DType::f16, nullptr},
                        {real(65519), DType::f16, nullptr},
                        {real(-INFINITY), DType::f16, nullptr},
                        {real(NAN), DType::bf16, nullptr},
                        {whole(255), DType::u8, nullptr},
                        {whole(INT64_MIN), DType::f32, nullptr}};
  for (const auto& [value, into, lost] : cases) {
    SCOPED_TRACE(detail::concat(value.item<double>(), " from ", value.dtype(), " into ", into));
    nn::Module model;
    const Tensor before = model.add_buffer("before", zeros({}, on_device()));
    const Tensor target = model.add_buffer("target", zeros({70000}, on_device(into)));
    const Tensor entry = zeros({70000}, on_device(value.dtype()));
    entry[69999].copy_(value);
    const auto load = [&] { model.load_state_dict({{"before", ones({})}, {"target", entry}}); };
    if (lost == nullptr) {
      load();
      EXPECT_TRUE(has_same_bits(target, entry.to(into)));
    } else {
      EXPECT_TRUE(fails_with(load, {"invalid: target", lost, to_string(into)}));
      EXPECT_TRUE(has_values(before, {0}));
    }
  }
}

TEST(StateValue, EveryKindOfLoadLooksForLostValues) {
  const Folder folder;
  nn::Module wide, narrow;
  wide.add_parameter("weight", tensor<float>({-INFINITY, 1e6}));
  narrow.add_parameter("weight", zeros({2}, {DType::f16}));
  double large = 1e300;
  float small = 0;
  Checkpoint(wide, {{"best", large}}).save(folder / "run");
  EXPECT_TRUE(fails_with([&] { load_weights(narrow, folder / "run", {.strict = false}); }, {"weight", "1000000"}));
  EXPECT_TRUE(fails_with([&] { Checkpoint(wide, {{"best", small}}).load(folder / "run"); }, {"best", "1e+300"}));

  optim::SGD optimizer({ones({1})}, {.momentum = 0.5});
  const StateDict state = {{"param_groups.0.lr", ones({})},
                           {"state.0.step", ones({})},
                           {"state.0.momentum_buffer", full({1}, large, {DType::f64})}};
  EXPECT_TRUE(fails_with([&] { optimizer.load_state_dict(state); }, {"momentum_buffer", "1e+300"}));
}

TEST_P(StateValues, ACompiledStepStillLoadsAcrossFloats) {
  nn::Linear online(2, 2), target(2, 2);
  online.to(device());
  target.to(device());
  target.to(DType::bf16);
  compile([&] { target.load_state_dict(online.state_dict()); })();
  EXPECT_TRUE(has_same_bits(target.weight.detach(), online.weight.detach().to(DType::bf16)));
  target.to(DType::f16);
  EXPECT_TRUE(fails_with([&] { compile([&] { target.load_state_dict(online.state_dict()); })(); }, {"smaller range"}));
}

TEST_P(StateValues, ATiedWeightTakesOnlyEntriesThatAgree) {
  nn::Module model;
  const Tensor weight = model.add_parameter("a", zeros({2}, on_device()));
  model.add_parameter("b", weight);
  model.load_state_dict({{"a", floats({1, NAN})}, {"b", tensor<double>({1, NAN})}});
  for (const Tensor& other : {floats({2, NAN}), floats({1, 1})}) {
    EXPECT_TRUE(fails_with(
        [&] {
          model.load_state_dict({{"a", floats({1, NAN})}, {"b", other}});
        },
        {"b differs from a", "tied"}));
  }
  EXPECT_TRUE(has_values(weight, {1, NAN}));
}

TEST(StateValue, WeightsNeedNoCountOfBatches) {
  const Folder folder;
  nn::Module model;
  const nn::BatchNorm1d& norm = model.add_module("norm", nn::BatchNorm1d(1));
  StateDict state;
  for (const char* name : {"weight", "bias", "running_mean", "running_var"})
    state.emplace(std::string("norm.") + name, full({1}, 3.0));
  model.load_state_dict(state);
  EXPECT_TRUE(has_values(norm.running_var, {3}));
  io::save(folder / "weights", state);
  load_weights(model, folder / "weights");
  EXPECT_TRUE(load_weights(model, folder / "weights", {.strict = false}).missing.empty());
  EXPECT_TRUE(has_values(norm.num_batches_tracked, {0}));

  model.add_buffer("num_batches_tracked", full({}, 0));  // of no batch norm
  EXPECT_TRUE(fails_with([&] { model.load_state_dict(state); }, {"missing: num_batches_tracked"}));
}

TEST_P(StateValues, ARunThatDivergedLeavesTheGoodFile) {
  const Folder folder;
  const std::string path = folder / "run";
  nn::BatchNorm1d model(70), average(70);
  model.to(device());
  average.to(DType::f16);
  const Tensor gain = ones({70}, on_device()).requires_grad_(), cache = model.add_buffer("cache", ones({70}));
  optim::Adam optimizer({model.weight});
  model.weight.set_grad(ones_like(model.weight));
  optimizer.step();
  const Checkpoint checkpoint(model, {{"optimizer", optimizer}, {"average", average}, {"gain", gain}});
  checkpoint.save(path);
  const std::string good = content_of(path);

  const StateDict places = {
      {"weight", model.weight},
      {"running_var", model.running_var},
      {"cache", cache},
      {"__kiln__.average.bias", average.bias},
      {"__kiln__.gain", gain},
      {"__kiln__.optimizer.state.weight.exp_avg_sq", optimizer.state_dict().at("state.0.exp_avg_sq")}};
  for (const auto& [name, place] : places) {
    for (const double value : {NAN, INFINITY, -INFINITY}) {
      if (name == "cache" && !std::isnan(value)) continue;
      place.detach()[41].fill_(value);
      EXPECT_TRUE(fails_with([&] { checkpoint.save(path); }, {path, "not finite", name + " holds"})) << value;
      EXPECT_EQ(content_of(path), good);
      checkpoint.load(path);
    }
  }
  model.bias.detach().fill_(NAN);
  EXPECT_TRUE(fails_with([&] { checkpoint.save(folder / "new"); }, {"bias holds NaN"}));
  EXPECT_FALSE(std::filesystem::exists(folder / "new"));
}

TEST_P(StateValues, WhatIsNotFiniteOnPurposeIsSaved) {
  const Folder folder;
  nn::Module model;
  model.add_parameter("transitions", floats({0, -INFINITY}));
  model.add_buffer("unset", floats({NAN}));
  const Tensor mask = model.add_buffer("mask", floats({0, 0})), history = floats({0});
  double best = INFINITY;
  const Checkpoint checkpoint(model, {{"best", best}, {"history", history}});
  checkpoint.save(folder / "run");
  mask.copy_(floats({-INFINITY, INFINITY}));
  history.fill_(NAN);
  checkpoint.save(folder / "run");
  mask.fill_(0);
  checkpoint.load(folder / "run");
  EXPECT_TRUE(has_values(mask, {-INFINITY, INFINITY}));
}

}  // namespace
}  // namespace kiln::test
