#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "kiln/summary_writer.h"
#include "log_format.h"

namespace kiln::detail {

/// The files of a log: "scalars.csv", and an event file for each time that the log was opened. Other writers may use
/// them meanwhile, since each change locks the folder and opens its files anew. One thread at a time may use this.
class LogFolder {
 public:
  LogFolder(const std::string& path, const SummaryWriterOptions& options);

  /// Adds all of the points, or after an error none.
  void add(std::span<const LogPoint* const> points);
  /// Waits for the disk.
  void sync() const;

 private:
  using StepsByTag = std::map<std::string, int64_t>;

  struct File {
    std::filesystem::path path;
    const LogFormat* format;
    /// The highest step that earlier runs gave each tag in it, until this run has logged that tag.
    StepsByTag last_steps = {};
  };

  int64_t find_earlier_files();
  void repair_csv(const std::filesystem::path& path, uint64_t whole_bytes);
  void replace_from(File& file, const StepsByTag& first_steps);
  std::filesystem::path replaced_path(const std::filesystem::path& name);

  std::filesystem::path path_, replaced_;
  std::vector<File> earlier_, written_;
};

}  // namespace kiln::detail
