// Points wait in a queue until they are written. The caller writes a number itself where that holds up no GPU, so that
// a crash right after the call does not lose it. A thread waits for the GPU's values, and encodes pictures.
#include "kiln/summary_writer.h"

#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <deque>
#include <mutex>
#include <thread>
#include <tuple>

#include "kiln/detail/download.h"
#include "kiln/io/image.h"
#include "kiln/ops/factory.h"
#include "log_folder.h"
#include "src/file_errors.h"
#include "src/text.h"

namespace kiln {
namespace {

// Past this, a call waits for the disk or the GPU to catch up.
constexpr size_t most_queued_bytes = size_t{64} << 20;

struct QueuedPoint {
  detail::LogPoint point;
  std::unique_ptr<detail::Download> download;  // until `point` has its value or picture
  bool is_picture = false;
  size_t bytes = 256;  // about what it holds
  bool is_lost = false;

  /// False while its values are on their way.
  bool finish() {
    if (download == nullptr) return true;
    if (!download->has_arrived()) return false;
    if (is_picture) {
      point.png = io::encode_png(download->values());
    } else {
      point.value = download->values().item<double>();
    }
    download.reset();
    return true;
  }
};

QueuedPoint point_now(const char* function, const std::string& tag, int64_t step, double value = 0) {
  detail::forbid_in_trace(function);
  if (tag.empty() || !detail::is_utf8(tag) || tag.find('\0') != std::string::npos)
    fail(function, ": a tag is text in UTF-8, not empty and with no zero byte, but got ", detail::excerpt(tag));
  using std::chrono::duration_cast, std::chrono::milliseconds, std::chrono::system_clock;
  const int64_t now = duration_cast<milliseconds>(system_clock::now().time_since_epoch()).count();
  return {{tag, step, static_cast<double>(now) / 1000, value}, nullptr};
}

}  // namespace

class SummaryWriter::State {
 public:
  State(const std::string& path, const SummaryWriterOptions& options)
      : path_(path), has_events_(options.events), folder_(path, options) {}
  ~State() {
    {
      const std::lock_guard lock(mutex_);
      stops_ = true;
    }
    changed_.notify_all();
    if (worker_.joinable()) worker_.join();
  }

  bool has_events() const { return has_events_; }
  /// The child of a fork has no copy of the thread.
  bool is_in_own_process() const { return getpid() == process_; }

  void add(const char* function, QueuedPoint queued, bool is_from_gpu) {
    std::unique_lock lock(mutex_);
    require_in(function, !is_closed_, "the log is closed");
    uses_gpu_ |= is_from_gpu;
    const bool writes_now = queue_.empty() && !uses_gpu_ && queued.download == nullptr;
    queued_bytes_ += queued.bytes;
    queue_.push_back(std::move(queued));
    if (writes_now) {
      write_some(lock);
    } else {
      wake_worker();
      changed_.wait(lock, [&] { return queued_bytes_ <= most_queued_bytes || is_paused_; });
    }
    report(function);
  }

  void flush(const char* function, bool closes) {
    std::unique_lock lock(mutex_);
    if (is_closed_) return;
    write_fault_.clear();  // the next try decides
    if (!queue_.empty()) wake_worker();
    const uint64_t wanted = written_ + queue_.size();
    changed_.wait(lock, [&] { return written_ >= wanted || is_paused_; });
    report(function);
    require_in(function, written_ >= wanted, "a write has failed");  // and another thread was told why
    detail::on_file(function, path_, [&] { folder_.sync(); });
    is_closed_ = closes;
  }

 private:
  void wake_worker() {
    is_paused_ = false;
    if (!worker_.joinable()) worker_ = std::thread([this] { work(); });
    changed_.notify_all();
  }

  void report(const char* function) {
    for (std::string* fault : {&loss_, &write_fault_}) {
      if (!fault->empty()) fail(function, ": \"", path_, "\": ", std::exchange(*fault, {}));
    }
  }

  // Polling leaves the core free, where CUDA's own wait would spin.
  void work() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return stops_ || (!queue_.empty() && !is_paused_ && !is_writing_); });
      if (stops_) return;
      if (write_some(lock)) continue;
      lock.unlock();
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
      lock.lock();
    }
  }

  // Writes the points at the queue's front whose values have arrived, and says whether there were any. Others may add
  // to the queue meanwhile, which moves none of its elements.
  bool write_some(std::unique_lock<std::mutex>& lock) {
    std::vector<QueuedPoint*> waiting;
    waiting.reserve(queue_.size());
    for (QueuedPoint& queued : queue_) waiting.push_back(&queued);
    is_writing_ = true;
    lock.unlock();
    size_t count = 0;
    std::string loss, fault;
    try {
      std::vector<const detail::LogPoint*> points;
      for (; count < waiting.size() && settle(*waiting[count], loss); ++count) {
        if (!waiting[count]->is_lost) points.push_back(&waiting[count]->point);
      }
      if (!points.empty()) folder_.add(points);
    } catch (const std::exception& error) {
      fault = error.what();
      count = 0;
    }
    lock.lock();
    is_writing_ = false;
    is_paused_ = !fault.empty();
    write_fault_ = std::move(fault);
    if (loss_.empty()) loss_ = std::move(loss);
    for (size_t i = 0; i < count; ++i, ++written_) {
      queued_bytes_ -= queue_.front().bytes;
      queue_.pop_front();
    }
    changed_.notify_all();
    return count > 0;
  }

  // Values that will never come, as from a GPU that has failed, must not hold up the points behind them.
  static bool settle(QueuedPoint& queued, std::string& loss) {
    try {
      return queued.is_lost || queued.finish();
    } catch (const Error& error) {
      loss = detail::concat(detail::excerpt(queued.point.tag), " of step ", queued.point.step,
                            " could not be logged: ", error.what());
      queued.is_lost = true;
      return true;
    }
  }

  const std::string path_;
  const bool has_events_;
  const pid_t process_ = getpid();
  detail::LogFolder folder_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<QueuedPoint> queue_;
  size_t queued_bytes_ = 0;
  uint64_t written_ = 0;
  bool uses_gpu_ = false, is_writing_ = false, is_closed_ = false, stops_ = false;
  bool is_paused_ = false;          // after a failed write, until the next call
  std::string write_fault_, loss_;  // what the next call is to report
  std::thread worker_;
};

SummaryWriter::SummaryWriter(const std::string& log_dir, const SummaryWriterOptions& options) {
  detail::on_file("SummaryWriter", log_dir, [&] {
    require(
        !options.events || can_write_events(),
        "event files need protobuf and ISA-L, and kiln was built without them. Install Debian's libprotobuf-c-dev, "
        "protobuf-c-compiler and libisal-dev and build kiln again, or set the option events to false for CSV alone");
    try {
      state_ = std::make_unique<State>(log_dir, options);
    } catch (const std::filesystem::filesystem_error& error) {
      fail("cannot use ", error.path1().string(), ": ", error.code().message());
    }
  });
}

SummaryWriter::~SummaryWriter() {
  try {
    const detail::TracerScope outside_any_step(nullptr);
    close();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "kiln: %s\n", error.what());
  }
  if (state_ && !state_->is_in_own_process()) std::ignore = state_.release();
}

SummaryWriter::SummaryWriter(SummaryWriter&& other) noexcept = default;

SummaryWriter& SummaryWriter::operator=(SummaryWriter&& other) noexcept {
  SummaryWriter previous(std::move(other));
  std::swap(state_, previous.state_);
  return *this;
}

bool SummaryWriter::can_write_events() { return detail::has_event_libraries; }

SummaryWriter::State& SummaryWriter::state() const {
  require(state_ != nullptr, "SummaryWriter: this one has been moved from");
  require(state_->is_in_own_process(), "SummaryWriter: the child of a fork must open a writer of its own");
  return *state_;
}

void SummaryWriter::add_scalar(const std::string& tag, double scalar_value, int64_t global_step) {
  constexpr const char* function = "SummaryWriter::add_scalar";
  state().add(function, point_now(function, tag, global_step, scalar_value), false);
}

void SummaryWriter::add_scalar(const std::string& tag, const Tensor& scalar_value, int64_t global_step) {
  constexpr const char* function = "SummaryWriter::add_scalar";
  QueuedPoint queued = point_now(function, tag, global_step);
  require_in(function, scalar_value.defined(), "the tensor of \"", tag, "\" is undefined");
  require_in(function, scalar_value.numel() == 1, "needs one element, but \"", tag, "\" is ", scalar_value.shape());
  if (scalar_value.device().is_cpu()) {
    queued.point.value = scalar_value.item<double>();
  } else {
    queued.download = std::make_unique<detail::Download>(scalar_value);
  }
  state().add(function, std::move(queued), scalar_value.device().is_cuda());
}

void SummaryWriter::add_image(const std::string& tag, const Tensor& img_tensor, int64_t global_step) {
  constexpr const char* function = "SummaryWriter::add_image";
  QueuedPoint queued = point_now(function, tag, global_step);
  require_in(function, state().has_events(), "pictures go only to event files, and the option events is false");
  require_in(function, img_tensor.defined(), "the tensor of \"", tag, "\" is undefined");
  const int rank = img_tensor.rank();
  require_in(function, rank >= 2 && rank <= 4 && img_tensor.numel() > 0 && (rank == 2 || img_tensor.size(-3) <= 4),
             "needs [height, width], [1 to 4 channels, height, width] or a batch of those, but \"", tag, "\" is ",
             img_tensor.shape());
  // One pixel shows now, and not in the thread, whether the encoder is there and takes the dtype.
  detail::with_prefix([&] { io::encode_png(zeros({1, 1}, {.dtype = img_tensor.dtype()})); }, function, ": ");
  queued.download = std::make_unique<detail::Download>(img_tensor);
  queued.is_picture = true;
  queued.bytes += img_tensor.nbytes();
  state().add(function, std::move(queued), img_tensor.device().is_cuda());
}

void SummaryWriter::flush() {
  detail::forbid_in_trace("SummaryWriter::flush");
  state().flush("SummaryWriter::flush", false);
}

void SummaryWriter::close() {
  detail::forbid_in_trace("SummaryWriter::close");
  if (state_ && state_->is_in_own_process()) state_->flush("SummaryWriter::close", true);
}

}  // namespace kiln
