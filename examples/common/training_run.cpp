#include "training_run.h"

#include <CLI/CLI.hpp>
#include <charconv>
#include <iostream>
#include <utility>

#include "common/arguments.h"
#include "program.h"

using namespace kiln;

namespace example {
namespace {

/// The shortest text that reads back as the same number.
template <class Number>
std::string as_text(Number value) {
  char text[32];
  return {text, std::to_chars(text, std::end(text), value).ptr};
}

}  // namespace

struct TrainingRun::CommandLine {
  CLI::App app;
  std::vector<std::pair<NumberFlag, bool>> numbers;  // and whether each is fixed
  std::vector<std::pair<std::string, std::string*>> paths;
};

TrainingRun::TrainingRun(const std::string& program, const std::string& description, const std::string& out)
    : command_line_(std::make_unique<CommandLine>()), out_(out.empty() ? "out/" + program : out) {
  CLI::App& app = command_line_->app;
  app.name(program)->description(description)->option_defaults()->take_last();
  app.add_option("--out", out_, "Folder for the checkpoint and the model")->type_name("DIR")->capture_default_str();
  app.add_option("--device", device_name_, "best, cpu, cuda or cuda:N")->capture_default_str();
  app.add_flag("--resume", resume_, "Go on from the folder's checkpoint, with its flags");
  app.add_flag("--overwrite", overwrite_, "Start anew, and replace an earlier run's files")->excludes("--resume");
  add_fixed({{"--seed", &seed_, "Decides the first weights and every random choice", 1, {}, 0, 1e15}});
  add_free({{"--save-every", &save_seconds_, "Seconds between checkpoints", 60}});
}

TrainingRun::~TrainingRun() = default;

void TrainingRun::add_number(const NumberFlag& flag, bool is_fixed) {
  std::visit(
      [&]<class Number>(Number* variable) {
        std::string shown = as_text(static_cast<Number>(flag.value));
        if (flag.on_gpu) shown += "; on a GPU " + as_text(static_cast<Number>(*flag.on_gpu));
        command_line_->app.add_option(flag.name, *variable, flag.help + " [" + shown + ']');
      },
      flag.variable);
  command_line_->numbers.emplace_back(flag, is_fixed);
}

void TrainingRun::add_fixed(const std::vector<NumberFlag>& flags) {
  for (const NumberFlag& flag : flags) add_number(flag, true);
}

void TrainingRun::add_free(const std::vector<NumberFlag>& flags) {
  for (const NumberFlag& flag : flags) add_number(flag, false);
}

void TrainingRun::add_path(const std::string& name, std::string& variable, const std::string& help) {
  command_line_->app.add_option(name, variable, help)->type_name("PATH")->capture_default_str();
  command_line_->paths.emplace_back(name, &variable);
}

void TrainingRun::add_list(const std::string& name, std::vector<std::string>& variable, const std::string& help) {
  const auto add = [&variable](const std::string& text) { variable.push_back(text); };
  command_line_->app.add_option_function<std::string>(name, add, help)->trigger_on_parse();
}

void TrainingRun::add_dtype() {
  command_line_->app.add_option("--dtype", dtype_name_, "Of products; best is what the device has matrix units for")
      ->check(CLI::IsMember({"best", "f32", "bf16", "f16"}))
      ->capture_default_str();
}

void TrainingRun::settle_dtype() {
  const CLI::Option* flag = command_line_->app.get_option_no_throw("--dtype");
  if (flag == nullptr) return;
  if (flag->empty() && metadata_.contains("--dtype")) dtype_name_ = metadata_["--dtype"];
  metadata_["--dtype"] = dtype_name_;
  if (dtype_name_ == "best") low_precision_ = best_autocast_dtype(device_);
  if (dtype_name_ == "bf16") low_precision_ = DType::bf16;
  if (dtype_name_ == "f16") low_precision_ = DType::f16;
  if (low_precision_ == DType::f16) scaler_.emplace(device_);
}

void TrainingRun::read_saved_flags() {
  if (!std::filesystem::exists(checkpoint_path())) throw Error("there is no " + checkpoint_path() + " to resume");
  const io::Metadata saved = io::load_metadata(checkpoint_path());
  const std::string& program = command_line_->app.get_name();
  if (!saved.contains("program") || saved.at("program") != program) {
    throw Error(checkpoint_path() + " is not a checkpoint of " + program);
  }
  for (const auto& entry : saved) {
    if (entry.first.starts_with("--") || entry.first.starts_with("data") || entry.first.starts_with("scaler.") ||
        entry.first == "note")
      metadata_.insert(entry);
  }
}

/// A flag's value is the one given, else the checkpoint's, else the device's default.
void TrainingRun::settle(const NumberFlag& flag, bool is_fixed) {
  const bool is_given = command_line_->app.count(flag.name) > 0;
  std::string& saved = metadata_[flag.name];
  if (saved.empty() && flag.if_unsaved) saved = as_text(*flag.if_unsaved);
  std::visit(
      [&]<class Number>(Number* variable) {
        auto usual = static_cast<Number>(device_.is_cuda() ? flag.on_gpu.value_or(flag.value) : flag.value);
        if (resume_ && std::from_chars(saved.data(), saved.data() + saved.size(), usual).ec != std::errc()) {
          throw Error(checkpoint_path() + " holds no value of " + flag.name);
        }
        if (!is_given) *variable = usual;
        if (const auto value = static_cast<double>(*variable); !(value >= flag.least && value <= flag.most)) {
          throw Error(flag.name + " must be from " + as_text(static_cast<Number>(flag.least)) + " to " +
                      as_text(static_cast<Number>(flag.most)) + ", but is " + as_text(*variable));
        }
        if (resume_ && is_fixed && *variable != usual) {
          throw Error("cannot resume with " + flag.name + ' ' + as_text(*variable) + ": " + checkpoint_path() +
                      " was trained with " + flag.name + ' ' + saved);
        }
        saved = as_text(*variable);
      },
      flag.variable);
}

bool TrainingRun::parse(int argc, const char* const* argv) {
  CLI::App& app = command_line_->app;
  if (!parse_or_help(app, argc, argv)) return false;
  device_ = Device::parse(device_name_);
  if (resume_) read_saved_flags();
  metadata_["program"] = app.get_name();
  for (const auto& [flag, is_fixed] : command_line_->numbers) settle(flag, is_fixed);
  settle_dtype();
  for (const auto& [name, variable] : command_line_->paths) {
    if (resume_ && app.count(name) == 0) *variable = metadata_[name];
    metadata_[name] = variable->empty() ? "" : std::filesystem::absolute(*variable).string();
  }
  if (!resume_ && !overwrite_) {
    refuse_to_replace({checkpoint_path()}, resume_or_move);
    refuse_to_replace({path("model.safetensors"), path("loss.svg"), path("samples.png"), path("model.onnx")},
                      "--out DIR to use another folder");
  }
  output_folder(out_);
  manual_seed(seed_);
  return true;
}

double TrainingRun::seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

void TrainingRun::start(const Checkpoint& checkpoint, const TensorList& data) {
  for (size_t i = 0; i < data.size(); ++i) {
    // A checkpoint of kiln 0.1 has the first digest alone.
    const std::string wanted = digest(data[i].to(DType::u8));
    if (metadata_.try_emplace(i == 0 ? "data" : "data." + std::to_string(i), wanted).first->second != wanted)
      throw Error("cannot resume: " + checkpoint_path() + " was trained on other data");
  }
  if (!resume_) return;
  checkpoint.load(checkpoint_path());
  if (scaler_ && metadata_.contains("scaler.scale")) {
    for (const auto& [name, value] : scaler_->state_dict()) value.fill_(std::stod(metadata_.at("scaler." + name)));
  }
  std::cout << "resumed from " << checkpoint_path() << '\n';
}

void TrainingRun::update(const Tensor& loss, optim::Optimizer& optimizer, const nn::Module& model, double clip) {
  std::vector<optim::Optimizer*> all = {&optimizer};
  if (muon_) all.push_back(&*muon_);
  for (optim::Optimizer* each : all) each->zero_grad();
  (scaler_ ? scaler_->scale(loss) : loss).backward();
  for (optim::Optimizer* each : all) {
    if (scaler_) scaler_->unscale_(*each);
  }
  if (clip > 0) clip_grad_norm_(model.parameters(), clip);
  for (optim::Optimizer* each : all) scaler_ ? scaler_->step(*each) : each->step();
  if (scaler_) scaler_->update();
}

void TrainingRun::add_muon(const TensorList& matrices, const optim::MuonOptions& options,
                           const optim::Schedule& schedule, std::vector<Checkpoint::Part>& parts) {
  parts.emplace_back("muon", muon_.emplace(matrices, options));
  parts.emplace_back("muon_scheduler", muon_scheduler_.emplace(*muon_, schedule));
}

void TrainingRun::advance(optim::Scheduler& scheduler) {
  scheduler.step();
  if (muon_scheduler_) muon_scheduler_->step();
}

void TrainingRun::save(const Checkpoint& checkpoint) {
  // Its two numbers are no part of the checkpoint proper, so that a run may go on in another dtype, as on another GPU.
  if (scaler_) {
    for (const auto& [name, value] : scaler_->state_dict()) metadata_["scaler." + name] = as_text(value.item<double>());
  }
  checkpoint.save(checkpoint_path(), {.metadata = metadata_});
  last_save_ = Clock::now();
}

int TrainingRun::stopped(int64_t step, const Interrupt& interrupt) const {
  std::cout << "stopped after step " << step << " and saved " << checkpoint_path() << ": --resume goes on from there\n";
  return interrupt.exit_status();
}

void TrainingRun::save_model(const nn::Module& model) const {
  io::save(path("model.safetensors"), model.state_dict());
  std::cout << "saved " << path("model.safetensors") << '\n' << std::flush;
}

}  // namespace example
