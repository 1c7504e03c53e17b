// Trains an LSTM to forecast the next value of a column of a CSV file from the values before it. The rows are split by
// time: the first 70% train, the next 10% pick the best weights, and the last 20% give the score.
#include <kiln/kernel/require.h>
#include <kiln/kiln.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cmath>
#include <functional>
#include <iomanip>
#include <iostream>
#include <optional>

#include "common/arguments.h"
#include "common/program.h"

using namespace kiln;

namespace {

struct Settings {
  std::string file, target;
  std::string device = "best";
  io::TableOptions reading;
  std::optional<bool> newest_first;
  double lr = 0.01;
  int64_t window = 48, steps = 1500, batch_size = 64, width = 32, seed = 1;
};

/// Gives nothing after --help.
std::optional<Settings> parse_arguments(int argc, char** argv) {
  Settings s;
  CLI::App app("Forecasts a column of a CSV or TSV file whose rows are evenly spaced in time.", "train_lstm");
  const auto positive = CLI::Range(1, INT32_MAX).description("POSITIVE");
  app.option_defaults()->always_capture_default()->take_last();
  app.add_option("file", s.file, "The table")->required();
  app.add_option("--target", s.target, "The column to forecast, by name or number from 1; else the last");
  app.add_option("--newest-first", s.newest_first, "true or false: whether the rows go back in time");
  app.add_option("--window", s.window, "Changes that a forecast sees; at most a quarter of the rows")->check(positive);
  app.add_option("--steps", s.steps, "Training steps")->check(positive);
  app.add_option("--batch-size", s.batch_size, "Windows in a step")->check(positive);
  app.add_option("--width", s.width, "Features of the LSTM's state")->check(positive);
  app.add_option("--lr", s.lr, "The first learning rate");
  app.add_option("--seed", s.seed, "Decides the first weights and the batches");
  app.add_option("--device", s.device, "best, cpu, cuda or cuda:N");
  example::add_table_flags(app, s.reading);
  if (!example::parse_or_help(app, argc, argv)) return {};
  return s;
}

/// The target's values, the oldest first.
std::vector<double> read_values(const Settings& s) {
  const io::Table table = io::load_table(s.file, s.reading);
  const io::Column& target = s.target.empty() ? table.columns.back() : table.column(s.target);
  require(!target.is_text(), "the column ", std::quoted(target.name), " holds text, such as ",
          std::quoted(target.is_text() ? target.classes.back() : ""),
          ". Name a column of numbers with --target, or the spelling of a missing cell with --missing");
  const io::Column& first = table.columns.front();
  std::vector<double> times = first.values.to_vector<double>();  // of a text, its place in sorted order
  const bool falls = &first != &target && times.size() > 2 && std::ranges::is_sorted(times, std::greater()) &&
                     times.front() > times.back();
  require(s.newest_first || !falls, "the column ", std::quoted(first.name),
          " falls from row to row. Say whether the rows go back in time, with --newest-first true or false");
  std::vector<double> values = target.values.to_vector<double>();
  if (s.newest_first.value_or(false)) {
    std::ranges::reverse(values);
    std::ranges::reverse(times);
  }
  std::cout << "forecasting " << std::quoted(target.name) << " from " << values.size() << " rows";
  if (first.is_text() && times.front() >= 0 && times.back() >= 0)
    std::cout << ", taking " << std::quoted(first.classes[times.front()]) << " as the oldest and "
              << std::quoted(first.classes[times.back()]) << " as the newest";
  std::cout << '\n';
  return values;
}

/// The values with no gaps, and the rows of each part that have a value and a whole window before it.
struct Series {
  Tensor values;  ///< f64
  Tensor training, validation, test;
  int64_t window;
};

Series split_by_time(std::vector<double> values, int64_t most_window, Device device) {
  constexpr int64_t most_validation_rows = 5000;
  const auto is_known = [](double value) { return std::isfinite(value); };
  values.erase(values.begin(), std::ranges::find_if(values, is_known));
  const int64_t window = std::min(most_window, std::ssize(values) / 4);
  std::vector<int64_t> rows;
  int64_t gaps = 0;
  for (int64_t row = 1; row < std::ssize(values); ++row) {
    if (is_known(values[row]) && row > window) rows.push_back(row);
    if (is_known(values[row])) continue;
    values[row] = values[row - 1];
    ++gaps;
  }
  const int64_t count = std::ssize(rows), training = count * 7 / 10, untested = count * 8 / 10;
  require(count >= 20, "training needs 20 values after the first window, and there are ", count);
  if (gaps > 0) std::cout << gaps << " missing values repeat the one before, and are not scored\n";
  const Tensor all = tensor(rows).to(device);
  const int64_t trained = std::max(training, untested - most_validation_rows);
  return {tensor(values).to(device), all.slice(0, 0, trained), all.slice(0, trained, untested), all.slice(0, untested),
          window};
}

/// It forecasts the change from the last value, and starts by forecasting none. It sees each window's changes, and its
/// values less their mean, so that a series may leave the range that it had in training.
struct Forecaster : nn::Module {
  Forecaster(int64_t features, double typical_change) : width(features), scale(typical_change) {
    nn::init::zeros_(head.weight);
    nn::init::zeros_(head.bias);
  }

  int64_t width;
  double scale;
  nn::LSTM& lstm = add_module("lstm", nn::LSTM(2, width));
  nn::Linear& head = add_module("head", nn::Linear(width, 1));

  /// The value at each of these rows, from those before it.
  Tensor operator()(const Series& series, const Tensor& rows) const {
    const Tensor before = arange(-series.window - 1, 0, 1, rows.options()).unsqueeze(1) + rows;
    const Tensor past = index_select(series.values, 0, before.flatten()).view(before.shape());  // [steps, batch]
    const Tensor recent = past.slice(0, 1), changes = recent - past.slice(0, 0, -1);
    const Tensor levels = (recent - mean(recent, 0)) / std::sqrt(static_cast<double>(series.window));
    const Tensor last_state = lstm((stack({changes, levels}, -1) / scale).to(DType::f32)).state.h[0];
    return past[-1] + head(last_state).squeeze(1).to(DType::f64) * scale;
  }
};

/// The root of the mean squared error of `forecast` at these rows.
template <class Forecast>
double error_of(const Forecast& forecast, const Series& series, const Tensor& rows) {
  const NoGrad no_grad;
  TensorList forecasts;
  for (const Tensor& part : split(rows, 1024)) forecasts.push_back(forecast(series, part));
  return std::sqrt(mse_loss(cat(forecasts), index_select(series.values, 0, rows)).item<double>());
}

Tensor last_value(const Series& series, const Tensor& rows) { return index_select(series.values, 0, rows - 1); }

/// Leaves the model with the weights that did best on the validation rows.
void train(Forecaster& model, const Series& series, const Settings& s) {
  optim::AdamW optimizer(model.parameters(), {.lr = s.lr});
  optim::Scheduler scheduler(optimizer, optim::cosine(s.steps));
  auto step = compile([&] {
    const Tensor picks = randint(0, series.training.size(0), {s.batch_size}, series.training.options());
    const Tensor rows = index_select(series.training, 0, picks);
    Tensor loss = mse_loss(model(series, rows) / model.scale, index_select(series.values, 0, rows) / model.scale);
    optimizer.zero_grad();
    loss.backward();
    clip_grad_norm_(model.parameters(), 1.0);
    optimizer.step();
    return loss;
  });

  Forecaster best = nn::clone(model, model.width, model.scale);
  double best_error = error_of(model, series, series.validation);
  ProgressBar progress("training", s.steps);
  for (int64_t done = 1; done <= s.steps; ++done) {
    const Tensor loss = step();
    scheduler.step();
    if (done % 25 != 0 && done < s.steps) continue;
    progress.show(done, example::finite_loss(loss.item<double>()));
    if (const double error = error_of(model, series, series.validation); error < best_error) {
      best_error = error;
      best.load_state_dict(model.state_dict());
    }
  }
  model.load_state_dict(best.state_dict());
}

void run(const Settings& s) {
  const Device device = Device::parse(s.device);
  manual_seed(s.seed);
  const Series series = split_by_time(read_values(s), s.window, device);
  const double typical_change = error_of(last_value, series, series.training);
  require(typical_change > 0 && std::isfinite(typical_change), "the column changes by ", typical_change,
          " from one training row to the next, so there is nothing to learn");
  Forecaster model(s.width, typical_change);
  model.to(device);
  train(model, series, s);

  const Tensor next_row = full({1}, series.values.size(0), series.test.options());
  std::cout << std::setprecision(4) << "RMSE on the last " << series.test.size(0) << " values "
            << error_of(model, series, series.test) << "; repeating the last value gives "
            << error_of(last_value, series, series.test) << '\n'
            << std::setprecision(10) << "next value " << model(series, next_row).item<double>() << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  return example::exit_status([&] {
    if (const std::optional<Settings> settings = parse_arguments(argc, argv)) run(*settings);
  });
}
