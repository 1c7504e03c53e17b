#pragma once

#include <kiln/kiln.h>

#include <chrono>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "interrupt.h"

namespace example {

/// A number on the command line.
struct NumberFlag {
  std::string name;
  std::variant<int64_t*, double*> variable;
  std::string help;
  double value;                       ///< The default.
  std::optional<double> on_gpu = {};  ///< The default on a GPU, if that is another.
  double least = 0;
  double most = INT32_MAX;
  std::optional<double> if_unsaved = {};  ///< Its value for a checkpoint from before the flag existed.
};

/// The command line, the folder and the checkpoint of a run that can be resumed. It has the flags --out, --device,
/// --seed, --save-every, --resume and --overwrite. A checkpoint holds the other flags' values, so --resume alone goes
/// on with them.
class TrainingRun {
 public:
  /// The folder is by default `out`, or if that is empty, "out/" and the program's name.
  TrainingRun(const std::string& program, const std::string& description, const std::string& out = {});
  ~TrainingRun();

  /// Flags that a resumed run must not change, since they decide what is learnt.
  void add_fixed(const std::vector<NumberFlag>& flags);
  /// Flags that it may change.
  void add_free(const std::vector<NumberFlag>& flags);
  void add_path(const std::string& name, std::string& variable, const std::string& help);
  /// One that may be repeated, and is not saved.
  void add_list(const std::string& name, std::vector<std::string>& variable, const std::string& help);
  /// Adds --dtype, for a program that trains in mixed precision.
  void add_dtype();

  /// Sets the variables and the random seed, and makes the folder. Returns false after --help. An error if the folder
  /// holds an earlier run's files, unless a flag says what to do with them.
  bool parse(int argc, const char* const* argv);

  bool resumes() const { return resume_; }
  kiln::Device device() const { return device_; }
  /// As --device gave it.
  const std::string& device_name() const { return device_name_; }
  /// For `Autocast`.
  std::optional<kiln::DType> low_precision() const { return low_precision_; }
  /// A file in the folder.
  std::string path(const std::string& name) const { return std::filesystem::path(out_) / name; }
  /// A text of the program's own, which the checkpoint keeps.
  std::string& note() { return metadata_["note"]; }
  /// Since the program started.
  double seconds() const { return seconds_since(start_); }

  /// With --resume, loads the checkpoint; an error if its run had other `data`, whose values are 0 to 255.
  void start(const kiln::Checkpoint& checkpoint, const kiln::TensorList& data);
  void save(const kiln::Checkpoint& checkpoint);
  /// One step down the loss, whose gradients are scaled in f16, and clipped to a norm of `clip` unless that is 0.
  void update(const kiln::Tensor& loss, kiln::optim::Optimizer& optimizer, const kiln::nn::Module& model,
              double clip = 0);
  /// Gives the matrices to a Muon that follows this schedule, and adds both to a checkpoint's parts. `update` then
  /// steps it too.
  void add_muon(const kiln::TensorList& matrices, const kiln::optim::MuonOptions& options,
                const kiln::optim::Schedule& schedule, std::vector<kiln::Checkpoint::Part>& parts);
  /// Steps the program's scheduler, and any Muon's.
  void advance(kiln::optim::Scheduler& scheduler);
  /// Whether the last save is --save-every old. Thus a crash loses little, and a fast run does not wait for the disk.
  bool is_save_due() const { return seconds_since(last_save_) >= save_seconds_; }
  /// Says how to go on after an interrupt, and returns the program's exit status.
  int stopped(int64_t step, const Interrupt& interrupt) const;
  /// Writes the weights alone, to model.safetensors.
  void save_model(const kiln::nn::Module& model) const;

 private:
  using Clock = std::chrono::steady_clock;
  struct CommandLine;

  static double seconds_since(Clock::time_point start);
  void add_number(const NumberFlag& flag, bool is_fixed);
  void read_saved_flags();
  void settle(const NumberFlag& flag, bool is_fixed);
  void settle_dtype();
  std::string checkpoint_path() const { return path("checkpoint.safetensors"); }

  std::unique_ptr<CommandLine> command_line_;
  std::string out_;
  std::string device_name_ = "best", dtype_name_ = "best";
  int64_t seed_ = 0;
  double save_seconds_ = 0;
  bool resume_ = false, overwrite_ = false;
  kiln::Device device_;
  std::optional<kiln::DType> low_precision_;
  std::optional<kiln::optim::GradScaler> scaler_;  // in f16 only
  std::optional<kiln::optim::Muon> muon_;
  std::optional<kiln::optim::Scheduler> muon_scheduler_;
  kiln::io::Metadata metadata_;  // the program, its flags and digests of its data
  Clock::time_point start_ = Clock::now(), last_save_ = start_;
};

}  // namespace example
