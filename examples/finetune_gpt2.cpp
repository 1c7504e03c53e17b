// Loads a published GPT-2, such as distilbert/distilgpt2, writes or checks its logits, and fine-tunes it.
#include <kiln/kernel/require.h>
#include <kiln/kiln.h>

#include <CLI/CLI.hpp>
#include <filesystem>
#include <iostream>
#include <optional>

#include "common/arguments.h"
#include "common/gpt2.h"
#include "common/program.h"

using namespace kiln;
namespace fs = std::filesystem;
using example::gpt2::Model;

namespace {

constexpr double allowed_difference = 1e-3;

struct Settings {
  std::string folder, tokens, logits, compare, out;
  std::string device = "best";
  int steps = 5;
  double lr = 5e-5;
  bool overwrite = false;
};

/// Gives nothing after --help.
std::optional<Settings> parse_arguments(int argc, char** argv) {
  Settings settings;
  CLI::App app("Runs a published GPT-2 on token ids, and fine-tunes it on them.", "finetune_gpt2");
  app.option_defaults()->always_capture_default()->take_last();
  app.add_option("folder", settings.folder, "The folder of model.safetensors")->required();
  app.add_option("--tokens", settings.tokens, "Ids [length] or [batch, length], as in a .npy file; else one sentence");
  app.add_option("--logits", settings.logits, "Write the logits from before the first step to this .npy file");
  app.add_option("--compare", settings.compare, "Fail unless they are within 0.001 of this file's");
  app.add_option("--steps", settings.steps, "Steps of AdamW on the tokens")->check(CLI::NonNegativeNumber);
  app.add_option("--lr", settings.lr, "Their learning rate");
  app.add_option("--out", settings.out, "Save the tuned model.safetensors in this folder")->type_name("DIR");
  app.add_flag("--overwrite", settings.overwrite, "Replace the files of --logits and --out, if they exist");
  app.add_option("--device", settings.device, "best, cpu, cuda or cuda:N");
  if (!example::parse_or_help(app, argc, argv)) return {};
  return settings;
}

/// [batch, length].
Tensor read_tokens(const std::string& path, const example::gpt2::Sizes& sizes) {
  // "The quick brown fox jumps over the lazy dog."
  Tensor ids = path.empty() ? tensor<int64_t>({464, 2068, 7586, 21831, 18045, 625, 262, 16931, 3290, 13})
                            : io::load_tensor(path);
  if (ids.rank() == 1) ids = ids.unsqueeze(0);
  if (is_floating(ids.dtype()) || ids.rank() != 2 || ids.size(0) == 0 || ids.size(1) < 2 ||
      ids.size(1) > sizes.context) {
    fail("the tokens must be rows of 2 to ", sizes.context, " integers, but are ", ids.dtype(), ' ', ids.shape());
  }
  return ids.to(DType::i64);
}

void compare(const Tensor& logits, const std::string& path) {
  Tensor wanted = io::load_tensor(path);
  if (wanted.rank() == 2) wanted = wanted.unsqueeze(0);
  if (wanted.shape() != logits.shape()) fail(path, " holds ", wanted.shape(), ", but the logits are ", logits.shape());
  const auto difference = amax(abs(logits - wanted.to(logits.device())).flatten(), 0).item<double>();
  std::cout << "largest difference " << difference << '\n';
  if (!(difference <= allowed_difference)) fail("the logits are not within ", allowed_difference, " of ", path);
}

Tensor next_token_loss(const Tensor& logits, const Tensor& tokens) {
  return cross_entropy(logits.slice(1, 0, -1).flatten(0, 1), tokens.slice(1, 1).flatten());
}

void finetune(const Model& model, const Tensor& tokens, const Settings& settings) {
  optim::AdamW optimizer(model.parameters(), {.lr = settings.lr});
  for (int step = 0; step < settings.steps; ++step) {
    optimizer.zero_grad();
    const Tensor loss = next_token_loss(model(tokens), tokens);
    loss.backward();
    optimizer.step();
    std::cout << "after " << step << " steps: loss " << example::finite_loss(loss.item<double>()) << '\n' << std::flush;
  }
}

void run(const Settings& settings) {
  const Device device = Device::parse(settings.device);
  set_allow_tf32(false);  // its rounding alone would move logits by more than the allowed difference
  std::error_code no_folder;
  if (!settings.out.empty() && fs::equivalent(example::output_folder(settings.out), settings.folder, no_folder)) {
    fail("--out is the folder of the published weights, which it would replace");
  }
  const std::string saved = settings.out.empty() ? fs::path() : fs::path(settings.out) / "model.safetensors";
  if (!settings.overwrite) example::refuse_to_replace({settings.logits, saved}, "give --logits and --out other paths");
  Model model = example::gpt2::load(fs::path(settings.folder) / "model.safetensors");
  model.to(device);
  const Tensor tokens = read_tokens(settings.tokens, model.sizes).to(device);
  std::cout << model.parameter_count() << " parameters on " << device << ", tokens " << tokens.shape() << '\n';

  const auto evaluate = [&] {
    const NoGrad no_grad;
    return model(tokens);
  };
  Tensor logits = evaluate();
  if (!settings.logits.empty()) io::save_tensor(settings.logits, logits);
  if (!settings.compare.empty()) compare(logits, settings.compare);
  if (settings.steps > 0) {
    finetune(model, tokens, settings);
    logits = evaluate();
  }
  const double loss = example::finite_loss(next_token_loss(logits, tokens).item<double>());
  std::cout << "after " << settings.steps << " steps: loss " << loss << '\n';
  if (saved.empty()) return;
  io::save(saved, model.state_dict(), {.metadata = {{"format", "pt"}}});
  std::cout << "saved " << saved << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  return example::exit_status([&] {
    if (const std::optional<Settings> settings = parse_arguments(argc, argv)) run(*settings);
  });
}
