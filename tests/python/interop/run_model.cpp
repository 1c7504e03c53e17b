// run_model CASE DEVICE WEIGHTS FOLDER: the C++ side of the tests that exchange weights with PyTorch.
// CASE is a benchmark's, in JSON, or has the workload "resnet18". The logits of FOLDER/x.npy go to loaded.npy. Given a
// y.npy, it then takes two steps, and writes model.safetensors, checkpoint.safetensors and the new logits, trained.npy.
#include <filesystem>
#include <nlohmann/json.hpp>

#include "common/gpt.h"
#include "common/program.h"
#include "common/resnet18.h"
#include "workloads.h"

using namespace kiln;

namespace {

bench::Workload make_model(const bench::Case& source, Device device) {
  if (source.text("workload") == "resnet18") {
    const auto model = std::make_shared<example::ResNet18>();
    model->to(device);
    return {model, [model](const Tensor& x) { return (*model)(x); }, {}, {}};
  }
  bench::Workload workload = bench::make_workload(source, device);
  if (source.flag("tied")) {
    auto& gpt = dynamic_cast<example::Gpt&>(*workload.model);
    gpt.head.weight = gpt.embed.weight;
  }
  return workload;
}

void run(const bench::Case& source, Device device, const std::string& weights, const std::filesystem::path& folder) {
  set_allow_tf32(false);
  const bench::Workload workload = make_model(source, device);
  nn::Module& model = *workload.model;
  Tensor x = io::load_tensor(folder / "x.npy").to(device);
  if (source.flag("channels_last")) {
    model.to_channels_last();
    x = to_channels_last(x);
  }
  const auto write_logits = [&](const char* name) {
    const NoGrad no_grad;
    model.eval();
    io::save_tensor(folder / name, workload.logits(x));
  };
  load_weights(model, weights);
  write_logits("loaded.npy");
  if (!std::filesystem::exists(folder / "y.npy")) return;

  const Tensor y = io::load_tensor(folder / "y.npy").to(device);
  optim::AdamW optimizer(model.parameters());
  model.train();
  for (int step = 0; step < 2; ++step) {
    optimizer.zero_grad();
    cross_entropy(workload.logits(x), y).backward();
    optimizer.step();
  }
  io::save(folder / "model.safetensors", model.state_dict());
  Checkpoint(model, {{"optimizer", optimizer}}).save(folder / "checkpoint.safetensors");
  write_logits("trained.npy");
}

}  // namespace

int main(int argc, char** argv) {
  return example::exit_status([&] {
    if (argc != 5) throw Error("usage: run_model CASE DEVICE WEIGHTS FOLDER");
    run(bench::Case(bench::Json::parse(argv[1])), Device::parse(argv[2]), argv[3], argv[4]);
  });
}
