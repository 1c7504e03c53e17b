#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>

#include "kiln/checkpoint.h"

/// Data-parallel training over processes that `mpirun` starts. Link `kiln::distributed`.
///
/// All ranks must make the same calls in the same order, except for those that only return a setting.
namespace kiln::distributed {

/// What carries the tensors of a job's device.
enum class Transport : uint8_t {
  automatic,  ///< NCCL where kiln has it and each of several ranks has a GPU of its own; else MPI.
  mpi,        ///< Through the host's memory.
  nccl,
};

/// Options of `Job`.
struct JobOptions {
  /// As `Device::parse` takes it. With "best" and "cuda", the ranks of a machine take its GPUs in turn.
  std::string device = "best";
  Transport transport = Transport::automatic;
  double timeout_seconds = 600;  ///< The longest that a rank waits for another, except at the job's end.
};

/// This process's part in a job. Without a launcher, the job has one rank. A process makes one Job in its life, and
/// uses it on the thread that made it.
class Job {
 public:
  /// Joins the other ranks. Those that share cores also share out their CPU threads, unless OMP_NUM_THREADS is set.
  explicit Job(const JobOptions& options = {});
  /// Waits for the other ranks to end too. Under an exception it does not, and the launcher then stops them.
  ~Job();
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  /// From 0 to `size() - 1`.
  int rank() const;
  /// The number of ranks.
  int size() const;
  /// Whether this is rank 0.
  bool is_root() const { return rank() == 0; }
  /// Where this rank should train.
  Device device() const;
  /// `mpi` or `nccl`.
  Transport transport() const;

  /// The sum of all ranks' tensors, which have one shape and dtype, as a new tensor without a gradient. Integers and
  /// bools give i64. It works in a compiled step.
  Tensor sum(const Tensor& tensor) const;
  /// Whether any rank gave true.
  bool any(bool value) const;
  /// Runs `action` on rank 0 while the others wait, for `timeout_seconds` at most. If it throws, they throw an Error
  /// with the same message.
  void on_root(const std::function<void()>& action) const;

 private:
  int exceptions_at_start_;
};

/// Options of `DataParallel`.
struct DataParallelOptions {
  size_t bucket_bytes = size_t{4} << 20;  ///< Gradients are sent as soon as they fill a bucket of this size.
};

template <class Batches>
class Shards;

/// Keeps each rank's copy of a model equal to the others, while each learns from its own rows of a batch.
///
///     DataParallel parallel(job, model);
///     for (const auto& [x, y] : parallel.shards(batches)) {
///       optimizer.zero_grad();
///       parallel.backward(cross_entropy(model(x), y));
///       optimizer.step();
///     }
class DataParallel {
 public:
  /// Gives each rank the parameters and buffers of rank 0, and a random sequence of its own; an error if the models
  /// differ. The job and the model must outlive it. While it lives, the parameters take gradients only from `backward`.
  DataParallel(const Job& job, nn::Module& model, const DataParallelOptions& options = {});
  ~DataParallel();
  DataParallel(const DataParallel&) = delete;
  DataParallel& operator=(const DataParallel&) = delete;

  /// One pass over `io::batches`, in the same order on all ranks, which gives this rank's rows of each batch.
  template <class Batches>
  Shards<Batches> shards(Batches&& batches) {
    return {*this, std::forward<Batches>(batches)};
  }

  /// As `loss.backward()`, for a loss made of means over this rank's rows: it adds to the `grad` of each wrapped
  /// model's parameters, and of each other leaf that is the same on all ranks, the gradient of the means over all
  /// ranks' rows. A cross-entropy counts by its class weights and the labels that are not ignored; a plain mean counts
  /// by its rows, or outside a pass of `shards` the same on each rank.
  void backward(const Tensor& loss);
  /// From a floating mean over this rank's rows, such as a loss, the mean over all ranks' rows, without a gradient.
  Tensor mean(const Tensor& value) const;
  /// From a sum over this rank's rows, the sum over all ranks' rows. It has a gradient, so `backward` takes any loss
  /// that is computed from such sums.
  Tensor sum(const Tensor& value) const;

  /// Has rank 0 write the checkpoint. An error there is an error on all ranks.
  void save(const Checkpoint& checkpoint, const std::string& path, const io::SaveOptions& options = {}) const;
  /// Has every rank read the checkpoint, and take up its own random sequence again.
  void load(const Checkpoint& checkpoint, const std::string& path) const;

 private:
  template <class Batches>
  friend class Shards;
  struct State;

  void begin_pass(const io::BatchesBase& batches, const std::function<void()>& shuffle);
  detail::RowChoice own_rows() const;
  int64_t batch_rows() const;
  void set_batch_rows(int64_t rows);

  std::unique_ptr<State> state_;
};

/// The result of `DataParallel::shards`, for a range-based `for`.
template <class Batches>
class Shards {
  using Whole = std::remove_cvref_t<Batches>;

 public:
  /// A place in the pass.
  class Iterator {
   public:
    typename Whole::Batch operator*() const {
      parallel_->set_batch_rows(place_.rows());
      return *place_;
    }
    Iterator& operator++() {
      ++place_;
      return *this;
    }
    bool operator==(typename Whole::End end) const { return place_ == end; }

   private:
    friend class Shards;
    Iterator(DataParallel& parallel, typename Whole::Iterator place) : parallel_(&parallel), place_(std::move(place)) {}

    DataParallel* parallel_;
    typename Whole::Iterator place_;
  };

  ~Shards() { parallel_.set_batch_rows(rows_before_); }
  Shards(const Shards&) = delete;
  Shards& operator=(const Shards&) = delete;

  /// The pass, as a range.
  Iterator begin() const {
    std::optional<typename Whole::Iterator> first;
    parallel_.begin_pass(batches_, [&] { first = batches_.begin(parallel_.own_rows()); });
    return {parallel_, *std::move(first)};
  }
  typename Whole::End end() const { return {}; }

 private:
  friend class DataParallel;
  Shards(DataParallel& parallel, Batches&& batches)
      : parallel_(parallel), batches_(std::forward<Batches>(batches)), rows_before_(parallel.batch_rows()) {}

  DataParallel& parallel_;
  Batches batches_;      // a reference, unless `shards` was given a temporary
  int64_t rows_before_;  // of the pass that this one interrupts
};

}  // namespace kiln::distributed
