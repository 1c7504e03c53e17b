// Trains a GPT on the bytes of a text, keeps the weights with the best validation loss, and samples from them.
#include <kiln/kiln.h>

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <iostream>

#include "common/generate.h"
#include "common/gpt.h"
#include "common/interrupt.h"
#include "common/program.h"
#include "common/text.h"
#include "common/training_run.h"

using namespace kiln;
using namespace example;

namespace {

struct Settings {
  std::string text;
  GptOptions model;
  int64_t batch_size, steps, warmup, eval_every;
  double lr, muon_lr, weight_decay, clip;
  std::vector<std::string> prompts;
  GenerateOptions samples;
};

void add_flags(TrainingRun& run, Settings& s) {
  run.add_path("--text", s.text, "Any file; by default kiln's manual and sources");
  run.add_fixed({
      // The flag, its variable, its help, its default on a CPU and on a GPU, and its range.
      {"--layers", &s.model.layers, "Transformer blocks", 4, 6, 1, 1000},
      {"--width", &s.model.width, "Features of each token", 128, 384, 1, 65536},
      {"--heads", &s.model.heads, "Attention heads, which share the width", 4, 6, 1},
      {"--context", &s.model.context, "Bytes that the model sees at once", 64, 256, 1},
      {"--dropout", &s.model.dropout, "Of the input and of each branch", 0, 0.1, 0, 1},
      {"--batch-size", &s.batch_size, "Pieces of text in each step", 16, 32, 1},
      {"--lr", &s.lr, "AdamW's highest learning rate", 3e-3, {}, 0, 1000},
      {"--muon-lr", &s.muon_lr, "Muon's, for the blocks' matrices; 0 leaves them to AdamW", 0, 0.02, 0, 1000, 0},
      {"--warmup", &s.warmup, "Steps in which the rate rises; a cosine then lowers it to a tenth", 100, 20},
      {"--weight-decay", &s.weight_decay, "Of the matrices", 0.1, {}, 0, 1000},
      {"--clip", &s.clip, "The gradient's largest norm; 0 for no limit", 1, {}, 0, 1e6},
  });
  run.add_free({
      {"--steps", &s.steps, "Training steps in all", 1000, 700, 1},
      {"--eval-every", &s.eval_every, "Steps between validations", 250, 100, 1},
      {"--length", &s.samples.length, "Bytes to sample after each prompt", 300},
      {"--temperature", &s.samples.sampling.temperature, "0 takes the likeliest byte", 0.8, {}, 0, 1000},
      {"--top-k", &s.samples.sampling.top_k, "Sample among so many bytes; 0 for all", 40},
      {"--top-p", &s.samples.sampling.top_p, "And among the fewest with this probability", 0.95, {}, 1e-6, 1},
      {"--repetition-penalty", &s.samples.penalties.repetition, "Divides seen bytes' logits", 1, {}, 0.01, 100},
      {"--frequency-penalty", &s.samples.penalties.frequency, "Subtracted for each use of a byte", 0.002, {}, -10, 10},
      {"--presence-penalty", &s.samples.penalties.presence, "Subtracted once from used bytes", 0, {}, -10, 10},
  });
  run.add_dtype();
  run.add_list("--prompt", s.prompts, "A text to go on from; may be repeated. By default three held-out pieces");
}

/// The loss on pieces from random places of `text`. The random state is thus all that marks the place in the data.
Tensor training_loss(const Gpt& model, const Tensor& text, int64_t batch_size, const TrainingRun& run) {
  const Autocast autocast(run.low_precision());
  const Tensor offsets = arange(model.options.context + 1, {.device = text.device()});
  const Tensor starts = randint(0, text.size(0) - model.options.context, {batch_size, 1}, offsets.options());
  const Tensor pieces = index_select(text, 0, (starts + offsets).flatten()).view({batch_size, -1}).to(DType::i64);
  return cross_entropy(model(pieces.slice(1, 0, -1)), pieces.slice(1, 1).flatten());
}

/// The mean loss of each byte of `text` after the first, in windows of the context's length.
double validation_loss(Gpt& model, const Tensor& text, int64_t batch_size, const TrainingRun& run) {
  const NoGrad no_grad;
  const Autocast autocast(run.low_precision());
  const int64_t count = text.size(0) - 1, context = model.options.context;
  const auto in_windows = [&](const Tensor& bytes, int64_t filler) {
    return pad(bytes.to(DType::i64), {0, (context - count % context) % context}, {.value = filler}).view({-1, context});
  };
  const Tensor inputs = in_windows(text.slice(0, 0, count), 0);
  const Tensor targets = in_windows(text.slice(0, 1), CrossEntropyOptions().ignore_index);
  const Tensor total = zeros({}, {DType::f64, text.device()});
  model.eval();
  for (const auto& [x, y] : io::batches(inputs, targets, {.size = batch_size})) {
    total += cross_entropy(model(x), y.flatten(), {.reduction = Reduction::sum});
  }
  model.train();
  return total.item<double>() / static_cast<double>(count);
}

TensorList hidden_matrices(const Gpt& model) {
  TensorList matrices = model.blocks.parameters();
  std::erase_if(matrices, [](const Tensor& parameter) { return parameter.rank() != 2; });
  return matrices;
}

optim::AdamW make_optimizer(const Gpt& model, const Settings& s) {
  TensorList matrices, vectors;
  for (const Tensor& parameter : model.parameters()) (parameter.rank() == 2 ? matrices : vectors).push_back(parameter);
  if (s.muon_lr > 0) matrices = {model.embed.weight, model.head.weight};
  return optim::AdamW({{.params = matrices}, {.params = vectors, .weight_decay = 0}},
                      {.lr = s.lr, .betas = {0.9, 0.99}, .weight_decay = s.weight_decay});
}

/// Leaves the weights with the lowest validation loss in `best`. Returns the exit status, 0 unless it was interrupted.
int train(Gpt& best, const Tensor& training_text, const Tensor& held_out, const Settings& s, TrainingRun& run) {
  Gpt model(s.model);
  model.to(run.device());
  optim::AdamW optimizer = make_optimizer(model, s);
  const optim::Schedule decay = optim::cosine(std::max<int64_t>(s.steps - s.warmup, 1), 0.1);
  const optim::Schedule schedule = s.warmup > 0 ? optim::warmup(s.warmup).then(decay) : decay;
  optim::Scheduler scheduler(optimizer, schedule);
  double best_loss = INFINITY;
  int64_t best_step = 0;
  std::vector<Checkpoint::Part> parts = {{"optimizer", optimizer},
                                         {"scheduler", scheduler},
                                         {"best", best},
                                         {"best_loss", best_loss},
                                         {"best_step", best_step}};
  if (s.muon_lr > 0)
    run.add_muon(hidden_matrices(model), {.lr = s.muon_lr, .weight_decay = s.weight_decay}, schedule, parts);
  const Checkpoint checkpoint(model, parts);
  run.start(checkpoint, {training_text, held_out});

  auto step = compile([&] {
    Tensor loss = training_loss(model, training_text, s.batch_size, run);
    run.update(loss, optimizer, model, s.clip);
    return loss;
  });

  const Interrupt interrupt;
  for (ProgressBar progress("training", s.steps, scheduler.step_count());
       scheduler.step_count() < s.steps && !interrupt.requested();) {
    const Tensor loss = step();
    run.advance(scheduler);
    const int64_t done = scheduler.step_count();
    if (done % s.eval_every == 0 || done == s.steps) {
      const double held_out_loss = finite_loss(validation_loss(model, held_out, s.batch_size, run));
      progress.interject() << "step " << done << "  validation loss " << held_out_loss << '\n' << std::flush;
      if (held_out_loss < best_loss) {
        best.load_state_dict(model.state_dict());
        best_loss = held_out_loss;
        best_step = done;
      }
    }
    if (done % 10 == 0 || done == s.steps) {  // reading the loss waits for the GPU
      progress.show(done, finite_loss(loss.item<double>()));
      if (run.is_save_due()) run.save(checkpoint);
    }
  }
  run.save(checkpoint);
  if (scheduler.step_count() < s.steps) return run.stopped(scheduler.step_count(), interrupt);
  std::cout << "best validation loss " << best_loss << " at step " << best_step << '\n';
  return 0;
}

int train_and_sample(Settings& s, TrainingRun& run) {
  if (std::ranges::any_of(s.prompts, &std::string::empty)) throw Error("a --prompt must not be empty");
  const std::string text = s.text.empty() ? own_sources() : read_text(s.text);
  const int64_t split = std::ssize(text) * 9 / 10, needed = std::max<int64_t>((s.model.context + 1) * 10 / 9 + 1, 20);
  if (std::ssize(text) < needed) {
    throw Error("the text has " + std::to_string(text.size()) + " bytes, but --context " +
                std::to_string(s.model.context) + " needs at least " + std::to_string(needed));
  }
  const Tensor bytes = as_tensor(text).to(run.device());
  Gpt model(s.model);
  model.to(run.device());
  std::cout << "training " << model.parameter_count() << " parameters on " << split << " bytes with " << run.device()
            << " (" << run.device().hardware_name() << ")\n"
            << std::fixed << std::setprecision(4) << std::flush;
  if (const int status = train(model, bytes.slice(0, 0, split), bytes.slice(0, split), s, run)) return status;
  run.save_model(model);

  if (s.prompts.empty()) s.prompts = {text.substr(split, 1), text.substr(split, 12), text.substr(split, 40)};
  model.eval();
  const std::vector<std::string> samples = generate(model, s.prompts, s.samples);
  for (size_t i = 0; i < samples.size(); ++i) {
    std::cout << "\n--- sample " << i + 1 << " ---\n" << printable(s.prompts[i] + samples[i]) << '\n';
  }
  std::cout << "\nwall time " << std::setprecision(1) << run.seconds() << " s\n";
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  return exit_status([&] {
    TrainingRun run("train_gpt", "Trains a byte-level GPT on a text, holding out its last tenth, and samples from it.");
    Settings settings{};
    add_flags(run, settings);
    return run.parse(argc, argv) ? train_and_sample(settings, run) : 0;
  });
}
