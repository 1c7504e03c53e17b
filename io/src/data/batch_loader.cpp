// Each batch is cut into pieces, which the workers take from one queue, so all of them work on the batch that is needed
// first. Whoever ends a batch's last piece stacks it and uploads it. A sample is a function of its index and the pass's
// seed, and so is the same whoever loads it.
#include "batch_loader.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>

#include "kiln/autocast.h"
#include "kiln/detail/gpu.h"
#include "kiln/detail/tensor_access.h"
#include "kiln/detail/worker_thread.h"
#include "kiln/grad_mode.h"
#include "kiln/stream.h"
#include "src/file_errors.h"

namespace kiln::detail {
namespace {

/// Not from `Stream::create`, whose streams come round, and may have other work.
Stream upload_stream(Device device) {
  static std::mutex mutex;
  static std::array<void*, gpu::max_devices> handles{};
  const std::lock_guard lock(mutex);
  void*& handle = handles.at(device.index());
  if (handle == nullptr) handle = gpu::create_stream(device);
  return wrap_stream(device, handle);
}

/// A batch on its way.
struct BatchJob {
  int64_t first_row = 0;  // of those that are loaded
  RowRange kept{};        // of the loaded rows
  std::vector<TensorList> samples;
  std::vector<std::exception_ptr> errors;
  std::atomic<int64_t> missing_samples = 0;
  std::promise<TensorList> result;
};

struct BatchPiece {
  std::shared_ptr<BatchJob> job;
  RowRange samples;
};

}  // namespace

/// What the workers share.
class BatchLoader::Work {
 public:
  explicit Work(PassSource given) : source(std::move(given)) {
    if (source.options.num_workers > 0 && device.is_cuda()) uploads = upload_stream(device);
  }

  /// Queues the batch that starts at `row`, or with no workers loads it.
  std::shared_future<TensorList> request(int64_t row) {
    const int64_t rows = std::min(source.options.size, source.end - row);
    // Padding depends on the whole batch, so then each rank loads all of it.
    const RowRange chosen = source.choice(rows), loaded = pads(source.options) ? RowRange{0, rows} : chosen;
    const int64_t count = loaded.stop - loaded.start;
    const auto job = std::make_shared<BatchJob>();
    job->first_row = row + loaded.start;
    job->kept = {chosen.start - loaded.start, chosen.stop - loaded.start};
    job->samples.resize(count);
    job->errors.resize(count);
    job->missing_samples = count;
    std::shared_future<TensorList> batch = job->result.get_future();
    if (source.options.num_workers == 0) {
      load({job, {0, count}});
      return batch;
    }
    const int64_t step = std::max<int64_t>(1, count / (2 * source.options.num_workers));
    const std::lock_guard lock(mutex_);
    for (int64_t start = 0; start < count; start += step)
      queue_.push_back({job, {start, std::min(start + step, count)}});
    has_news_.notify_all();
    return batch;
  }

  void run_worker() {
    run_kernels_alone();
    while (const std::optional<BatchPiece> piece = next_piece()) load(*piece);
  }

  void stop() {
    const std::lock_guard lock(mutex_);
    stops_ = true;
    has_news_.notify_all();
  }

  const PassSource source;
  const Device device = source.options.device.value_or(Device::cpu());
  std::optional<Stream> uploads;  // only where workers upload

 private:
  std::optional<BatchPiece> next_piece() {
    std::unique_lock lock(mutex_);
    has_news_.wait(lock, [&] { return stops_ || !queue_.empty(); });
    if (stops_) return {};
    BatchPiece piece = std::move(queue_.front());
    queue_.pop_front();
    return piece;
  }

  int64_t index_at(int64_t row) const {
    return source.order.defined() ? reinterpret_cast<const int64_t*>(address_of(source.order))[row] : row;
  }

  TensorList sample_at(int64_t row) const {
    const int64_t index = index_at(row);
    const OwnRandomSequence sequence({.seed = source.seed + static_cast<uint64_t>(index)});
    return with_prefix([&] { return source.dataset->get(index); }, "io::batches: sample ", index, ": ");
  }

  void load(const BatchPiece& piece) {
    const NoGrad no_grad;  // with no workers too, the caller's modes must not change a sample
    const Autocast no_autocast(std::nullopt);
    BatchJob& job = *piece.job;
    for (int64_t i = piece.samples.start; i < piece.samples.stop; ++i) {
      if (stops_) return;
      try {
        job.samples[i] = sample_at(job.first_row + i);
      } catch (...) {
        job.errors[i] = std::current_exception();
        break;
      }
    }
    const int64_t missing = job.missing_samples -= piece.samples.stop - piece.samples.start;
    if (missing > 0) return;
    try {
      job.result.set_value(finish(job));
    } catch (...) {
      job.result.set_exception(std::current_exception());
    }
  }

  TensorList finish(BatchJob& job) const {
    for (const std::exception_ptr& error : job.errors) {
      if (error) std::rethrow_exception(error);
    }
    const auto describe = [&](size_t i) { return source.dataset->describe(index_at(job.first_row + i)); };
    TensorList batch = collate(job.samples, source.options, describe);
    job.samples.clear();
    const StreamScope scope(uploads.value_or(Stream::current(device)));
    for (Tensor& tensor : batch) {
      if (job.kept.stop - job.kept.start < tensor.size(0)) tensor = tensor.slice(0, job.kept.start, job.kept.stop);
      tensor = tensor.to(device);
    }
    if (uploads) uploads->synchronize();
    return batch;
  }

  std::mutex mutex_;
  std::condition_variable has_news_;
  std::deque<BatchPiece> queue_;
  std::atomic<bool> stops_ = false;
};

BatchLoader::BatchLoader(PassSource source) : work_(std::make_shared<Work>(std::move(source))) {
  try {
    while (std::ssize(workers_) < work_->source.options.num_workers)
      workers_.emplace_back([work = work_] { work->run_worker(); });
  } catch (...) {
    stop();
    throw;
  }
}

void BatchLoader::stop() {
  work_->stop();
  for (std::thread& worker : workers_) {
    if (worker.get_id() == std::this_thread::get_id()) {
      worker.detach();  // Python's garbage collector may end a pass on any thread
    } else {
      worker.join();
    }
  }
}

TensorList BatchLoader::take(int64_t row) {
  const io::BatchOptions& options = work_->source.options;
  const Stream current = Stream::current(work_->device);
  // Later uploads wait for the steps that are queued by now. Or else the host, which need never wait for the GPU, could
  // fill it with batches.
  if (work_->uploads) work_->uploads->wait(current);

  while (!promised_.empty() && promised_.front().row != row) promised_.pop_front();
  if (promised_.empty()) promised_.push_back({row, work_->request(row)});
  // Batches with fewer rows than there are workers take several to keep them all busy.
  const int64_t ahead = options.num_workers == 0 ? 0 : options.prefetch + (options.num_workers - 1) / options.size;
  while (std::ssize(promised_) <= ahead && work_->source.end - promised_.back().row > options.size) {
    const int64_t next = promised_.back().row + options.size;
    promised_.push_back({next, work_->request(next)});
  }
  TensorList batch = promised_.front().batch.get();
  if (work_->uploads) {
    for (const Tensor& tensor : batch) storage_of(tensor).record_use(current);
  }
  return batch;
}

}  // namespace kiln::detail
