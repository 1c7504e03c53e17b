// Trains a small network to predict one column of a CSV file from the others, and scores it on held-out rows.
#include <kiln/kernel/require.h>
#include <kiln/kiln.h>

#include <CLI/CLI.hpp>
#include <cmath>
#include <iomanip>
#include <iostream>
#include <optional>
#include <sstream>

#include "common/arguments.h"
#include "common/interrupt.h"
#include "common/program.h"
#include "common/table_encoding.h"

using namespace kiln;
using example::EncodedTable;

namespace {

struct Settings {
  std::string file, target;
  std::string task = "guess";
  std::string device = "best";
  std::string out = "out/train_table";
  io::TableOptions reading;
  double held_out = 0.2;
  double lr = 3e-3;
  int64_t epochs = 30, batch_size = 32, width = 64, seed = 1;
  bool resume = false, overwrite = false;
};

/// Gives nothing after --help.
std::optional<Settings> parse_arguments(int argc, char** argv) {
  Settings settings;
  CLI::App app("Trains a classifier or regressor on a CSV or TSV file.", "train_table");
  const auto positive = CLI::Range(1, INT32_MAX).description("POSITIVE");
  app.option_defaults()->always_capture_default()->take_last();
  app.add_option("file", settings.file, "The table")->required();
  app.add_option("--target", settings.target, "The column to predict, by name or number from 1; else the last");
  app.add_option("--task", settings.task, "A guess classifies text, and whole numbers with up to 20 values")
      ->check(CLI::IsMember({"guess", "classify", "regress"}));
  app.add_option("--held-out", settings.held_out, "The share of rows kept for the score")->check(CLI::Range(0.0, 1.0));
  app.add_option("--epochs", settings.epochs, "Passes over the training rows")->check(positive);
  app.add_option("--batch-size", settings.batch_size, "Rows in a step")->check(positive);
  app.add_option("--width", settings.width, "Features of the two hidden layers")->check(positive);
  app.add_option("--lr", settings.lr, "The first learning rate");
  app.add_option("--seed", settings.seed, "Decides the held-out rows, the first weights and the batches");
  app.add_option("--device", settings.device, "best, cpu, cuda or cuda:N");
  app.add_option("--out", settings.out, "Folder for checkpoint.safetensors")->type_name("DIR");
  app.add_flag("--resume", settings.resume, "Go on from the folder's checkpoint");
  app.add_flag("--overwrite", settings.overwrite, "Start anew, and replace that checkpoint")->excludes("--resume");
  example::add_table_flags(app, settings.reading);
  if (!example::parse_or_help(app, argc, argv)) return {};
  return settings;
}

EncodedTable read_data(const Settings& settings) {
  const io::Table table = io::load_table(settings.file, settings.reading);
  const io::Column& target = settings.target.empty() ? table.columns.back() : table.column(settings.target);
  EncodedTable data = example::encode(table, target, settings.task, settings.held_out, std::cout);
  data.description["seed"] = std::to_string(settings.seed);
  data.description["width"] = std::to_string(settings.width);
  data.description["batch_size"] = std::to_string(settings.batch_size);
  data.description["lr"] = (std::ostringstream() << settings.lr).str();
  std::cout << data.description["task"] << ' ' << std::quoted(target.name);
  if (!data.classes.empty()) std::cout << " into " << data.classes.size() << " classes";
  std::cout << " from " << data.inputs.size(1) << " inputs: " << data.training_rows << " rows to train on, "
            << data.inputs.size(0) - data.training_rows << " held out\n";
  return data;
}

/// Weights fit only their own columns and scales, another split would score rows that they were trained on, and
/// the checkpoint's learning rate would replace another without a word.
void require_same_run(const std::string& path, const io::Metadata& description) {
  io::Metadata saved = io::load_metadata(path);
  saved.try_emplace("values", description.at("values"));  // a checkpoint of kiln 0.1 has no such digest
  for (const auto& [key, value] : description) {
    require(saved[key] == value, path, " is from other data or settings: its ", key, " is ", std::quoted(saved[key]),
            ", not ", std::quoted(value));
  }
}

void print_score(nn::Sequential& net, const EncodedTable& data, Device device) {
  const NoGrad no_grad;
  net.eval();
  const Tensor output = net(data.inputs.slice(0, data.training_rows).to(device)).to(Device::cpu());
  const Tensor wanted = data.targets.slice(0, data.training_rows);
  if (!std::isfinite(sum(output).item<double>())) throw Error("the network's output is not finite: try a lower --lr");
  std::cout << std::setprecision(4);
  if (data.classes.empty()) {
    const auto error = [&](const Tensor& x) {
      return std::sqrt(mse_loss(x, wanted).item<double>()) * data.target_scale;
    };
    std::cout << "held-out RMSE " << error(output) << "; always the mean gives " << error(zeros_like(wanted)) << '\n';
    return;
  }
  std::vector<int64_t> counts(data.classes.size());
  for (const int64_t label : data.targets.slice(0, 0, data.training_rows).to_vector<int64_t>()) ++counts[label];
  const int64_t commonest = std::ranges::max_element(counts) - counts.begin();
  const auto share = [](const Tensor& is_right) { return mean(is_right.to(DType::f64)).item<double>(); };
  std::cout << "held-out accuracy " << share(argmax(output, 1) == wanted) << "; always "
            << std::quoted(data.classes[commonest]) << " gives " << share(wanted == commonest) << '\n';
}

/// Gives the exit status.
int run(const Settings& settings) {
  const Device device = Device::parse(settings.device);
  manual_seed(settings.seed);
  EncodedTable data = read_data(settings);
  data.description["values"] = example::digest(data.inputs) + ' ' + example::digest(data.targets);
  const std::string path = example::output_folder(settings.out) / "checkpoint.safetensors";
  if (!settings.resume && !settings.overwrite) example::refuse_to_replace({path}, example::resume_or_move);
  const auto training = [&](const Tensor& all) { return all.slice(0, 0, data.training_rows).to(device); };
  auto batches =
      io::batches(training(data.inputs), training(data.targets), {.size = settings.batch_size, .shuffle = true});
  const int64_t steps = settings.epochs * batches.size();

  const int64_t width = settings.width, outputs = std::max<int64_t>(std::ssize(data.classes), 1);
  nn::Sequential net{nn::Linear(data.inputs.size(1), width),
                     nn::ReLU(),
                     nn::Dropout(0.1),
                     nn::Linear(width, width),
                     nn::ReLU(),
                     nn::Linear(width, outputs)};
  net.to(device);
  optim::AdamW optimizer(net.parameters(), {.lr = settings.lr});
  optim::Scheduler scheduler(optimizer, optim::cosine(steps));
  const Checkpoint checkpoint(net, {{"optimizer", optimizer}, {"scheduler", scheduler}, {"batches", batches}});
  if (settings.resume) {
    require_same_run(path, data.description);
    checkpoint.load(path);
    std::cout << "resumed at step " << scheduler.step_count() << '\n';
  }

  auto step = compile([&](const Tensor& x, const Tensor& y) {
    Tensor loss = data.classes.empty() ? mse_loss(net(x), y) : cross_entropy(net(x), y);
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
    return loss;
  });
  const example::Interrupt interrupt;
  {
    ProgressBar progress("training", steps, scheduler.step_count());
    while (batches.epoch() < settings.epochs && !interrupt.requested()) {
      for (const auto& [x, y] : batches) {
        const Tensor loss = step(x, y);
        scheduler.step();
        const int64_t done = scheduler.step_count();
        if (done % 50 == 0 || done == steps) progress.show(done, example::finite_loss(loss.item<double>()));
        if (interrupt.requested()) break;
      }
    }
  }
  checkpoint.save(path, {.metadata = data.description});
  std::cout << "saved " << path << " at step " << scheduler.step_count() << '\n';
  if (interrupt.requested()) {
    std::cout << "stopped: add --resume to go on\n";
    return interrupt.exit_status();
  }
  print_score(net, data, device);
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  return example::exit_status([&] {
    const std::optional<Settings> settings = parse_arguments(argc, argv);
    return settings ? run(*settings) : 0;
  });
}
