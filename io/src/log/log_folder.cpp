// TensorBoard's readers disagree on what to do with a step that comes twice, and readers of CSV do nothing. So the
// points that a resumed run replaces are moved out of the files, and every reader sees one curve.
#include "log_folder.h"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <charconv>
#include <ctime>
#include <fstream>
#include <tuple>

#include "src/atomic_file.h"
#include "src/file_errors.h"
#include "src/text.h"

namespace kiln::detail {
namespace {

using LogPath = std::filesystem::path;

constexpr std::string_view scalars_name = "scalars.csv";
// Between them stands a number, by which TensorBoard orders the files.
constexpr std::string_view events_start = "events.out.tfevents.", events_end = ".kiln";

Descriptor open_in_log(const LogPath& path, int flags) {
  Descriptor file(open(path.c_str(), flags | O_CLOEXEC, 0666));
  require_system(file.is_open(), ("open " + path.string()).c_str());
  return file;
}

void make_log_folder(const LogPath& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  require(!error, "cannot make the folder: ", error.message());
}

void sync_path(const LogPath& path) {
  require_system(fsync(open_in_log(path, O_RDONLY).get()) == 0 || errno == EINVAL, "write");
}

// On a file system that has no locks, it does nothing.
class FolderLock {
 public:
  explicit FolderLock(const LogPath& folder) : folder_(open_in_log(folder, O_RDONLY | O_DIRECTORY)) {
    std::ignore = TEMP_FAILURE_RETRY(flock(folder_.get(), LOCK_EX));
  }
  ~FolderLock() { flock(folder_.get(), LOCK_UN); }  // closing would leave it to a child that was forked meanwhile

 private:
  Descriptor folder_;
};

// Additions to a file's end, which are taken back unless they are kept.
class Addition {
 public:
  /// An empty file gets the header first.
  Addition(const LogPath& path, std::string (*header)())
      : file_(open_in_log(path, O_WRONLY | O_CREAT | O_APPEND)), start_(lseek(file_.get(), 0, SEEK_END)) {
    if (start_ == 0) header_ = header();
  }
  Addition(Addition&&) = default;
  ~Addition() {
    if (file_.is_open()) std::ignore = ftruncate(file_.get(), start_);
  }

  void add(std::string_view bytes) {
    file_.write_at(0, std::exchange(header_, {}));
    file_.write_at(0, bytes);
  }
  void keep() { file_ = Descriptor(); }

 private:
  Descriptor file_;
  off_t start_;
  std::string header_;
};

// Visits the whole records, and gives their size together.
template <class Visit>
uint64_t visit_records(const LogPath& path, const LogFormat& format, const Visit& visit) {
  std::ifstream file(path, std::ios::binary);
  require_system(file.is_open(), ("read " + path.string()).c_str());
  uint64_t bytes = 0;
  for (LogRecord record; format.read(file, record); bytes += record.bytes.size()) visit(record);
  require(!file.bad(), "cannot read ", path.string());
  return bytes;
}

std::string bytes_from(const LogPath& path, uint64_t offset, uint64_t most = UINT64_MAX) {
  std::string bytes(std::min(std::filesystem::file_size(path) - offset, most), '\0');
  std::ifstream file(path, std::ios::binary);
  file.seekg(static_cast<std::streamoff>(offset)).read(bytes.data(), std::ssize(bytes));
  require(file.good(), "cannot read ", path.string());
  return bytes;
}

// A crash may have left a part of the header, or zeros.
void refuse_other_tables(const LogPath& path) {
  const std::string header = scalars_csv_format.header(), head = bytes_from(path, 0, 2 * header.size());
  std::string_view line = std::string_view(head).substr(0, head.find_first_of(std::string{'\r', '\n', '\0'}));
  consume(line, "\uFEFF");
  require(header.starts_with(line), "its ", scalars_name, " starts with ", excerpt(line),
          ", and so is not a log's; move that file, or use another folder");
}

}  // namespace

LogFolder::LogFolder(const std::string& path, const SummaryWriterOptions& options) {
  make_log_folder(path);
  path_ = std::filesystem::absolute(path);
  const FolderLock lock(path_);
  const int64_t number = std::max<int64_t>(find_earlier_files() + 1, std::time(nullptr));
  if (options.purge_step) {
    for (File& file : earlier_) {
      StepsByTag first_steps = file.last_steps;
      for (auto& entry : first_steps) entry.second = *options.purge_step;
      replace_from(file, first_steps);
    }
  }
  written_.push_back({path_ / scalars_name, &scalars_csv_format});
  if (options.events) {
    const std::string digits = std::to_string(number), zeros(10 - std::min<size_t>(digits.size(), 10), '0');
    written_.push_back({path_ / concat(events_start, zeros, digits, events_end), &event_format});
  }
  for (const File& file : written_) {
    Addition addition(file.path, file.format->header);
    addition.add({});
    addition.keep();
  }
}

// Returns the highest number of an event file.
int64_t LogFolder::find_earlier_files() {
  uint32_t highest = 0;
  for (const LogPath& path : std::filesystem::directory_iterator(path_)) {
    const std::string name = path.filename();
    if (name == scalars_name) {
      refuse_other_tables(path);
      earlier_.push_back({path, &scalars_csv_format});
    } else if (name.starts_with(events_start) && name.ends_with(events_end) && has_event_libraries) {
      uint32_t number = 0;
      std::from_chars(name.data() + events_start.size(), name.data() + name.size(), number);
      highest = std::max(highest, number);
      earlier_.push_back({path, &event_format});
    }
  }
  for (File& file : earlier_) {
    const uint64_t whole_bytes = visit_records(file.path, *file.format, [&](const LogRecord& record) {
      int64_t& last = file.last_steps.try_emplace(record.tag, record.step).first->second;
      last = std::max(last, record.step);
    });
    file.last_steps.erase("");
    if (file.format == &scalars_csv_format) repair_csv(file.path, whole_bytes);
  }
  return highest;
}

// New rows must not follow a part of one. An event file needs no repair, since nothing is added to an earlier one.
void LogFolder::repair_csv(const LogPath& path, uint64_t whole_bytes) {
  const std::string rest = bytes_from(path, whole_bytes);
  if (rest.empty()) return;
  replace_file(replaced_path("cut_row.txt"), rest);
  std::filesystem::resize_file(path, whole_bytes);
}

LogPath LogFolder::replaced_path(const LogPath& name) {
  for (int number = 1; replaced_.empty(); ++number) {
    const LogPath folder = path_ / "replaced" / std::to_string(number);
    if (!std::filesystem::exists(folder)) replaced_ = folder;
  }
  make_log_folder(replaced_);
  return replaced_ / name;
}

// The moved points are on the disk before the file loses them.
void LogFolder::replace_from(File& file, const StepsByTag& first_steps) {
  const bool has_any = std::ranges::any_of(
      first_steps, [&](const auto& first) { return file.last_steps.at(first.first) >= first.second; });
  if (!has_any || !std::filesystem::exists(file.path)) return;
  const LogPath moved_path = replaced_path(file.path.filename());
  Addition moved(moved_path, file.format->header);
  AtomicFile kept(file.path);
  const uint64_t whole_bytes = visit_records(file.path, *file.format, [&](const LogRecord& record) {
    const auto first = first_steps.find(record.tag);
    if (first != first_steps.end() && record.step >= first->second) return moved.add(record.bytes);
    kept.write(record.bytes);
  });
  kept.write(bytes_from(file.path, whole_bytes));
  sync_path(moved_path);
  moved.keep();
  kept.commit();
}

void LogFolder::add(std::span<const LogPoint* const> points) {
  const FolderLock lock(path_);
  for (File& file : earlier_) {
    StepsByTag first_steps;
    for (const LogPoint* point : points) {
      if (file.last_steps.contains(point->tag)) first_steps.emplace(point->tag, point->step);
    }
    replace_from(file, first_steps);
    for (const auto& first : first_steps) file.last_steps.erase(first.first);
  }
  std::vector<Addition> additions;
  for (const File& file : written_) {
    std::string records;
    for (const LogPoint* point : points) records += file.format->record_of(*point);
    additions.emplace_back(file.path, file.format->header).add(records);
  }
  for (Addition& addition : additions) addition.keep();
}

void LogFolder::sync() const {
  for (const File& file : written_) sync_path(file.path);
  sync_path(path_);
}

}  // namespace kiln::detail
