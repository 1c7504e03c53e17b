#include <algorithm>
#include <utility>

#include "buckets.h"
#include "kiln/detail/trace.h"
#include "kiln/grad_mode.h"
#include "kiln/kernel/require.h"
#include "kiln/ops/arithmetic.h"
#include "kiln/ops/factory.h"
#include "replicas.h"

namespace kiln::distributed {
namespace {

struct Rows {
  int64_t start, stop;
  double share;  // of the batch's mean
};

/// As even as can be. A batch with too few rows to go round is given whole to each rank, since a mean of none is NaN.
Rows rows_of(int64_t batch_rows, int rank, int ranks) {
  if (batch_rows < ranks) return {0, batch_rows, 1.0 / ranks};
  const int64_t start = batch_rows * rank / ranks, stop = batch_rows * (rank + 1) / ranks;
  return {start, stop, static_cast<double>(stop - start) / static_cast<double>(batch_rows)};
}

/// Takes the parameters' gradients away, and puts them back when it ends.
class GradientsAside {
 public:
  explicit GradientsAside(const TensorList& parameters) : parameters_(parameters) {
    for (const Tensor& parameter : parameters) gradients_.push_back(parameter.grad());
    for (const Tensor& parameter : parameters) parameter.set_grad({});
  }
  ~GradientsAside() {
    for (size_t i = 0; i < parameters_.size(); ++i) parameters_[i].set_grad(gradients_[i]);
  }
  GradientsAside(const GradientsAside&) = delete;
  GradientsAside& operator=(const GradientsAside&) = delete;

 private:
  const TensorList& parameters_;
  TensorList gradients_;
};

// A job is one thread's. A pass may reach several wrapped models, as a generator's reaches its discriminator.
std::vector<const nn::Module*> wrapped_models;
bool is_in_backward = false;

void run_backward(const Tensor& loss, const Tensor& upstream) {
  is_in_backward = true;
  try {
    loss.backward(upstream);
  } catch (...) {
    is_in_backward = false;
    throw;
  }
  is_in_backward = false;
}

/// The trained parameters of all wrapped models, each once. Those of `own` come last, and so are sent first.
TensorList wrapped_parameters(const nn::Module& own) {
  TensorList all = own.parameters();
  for (const nn::Module* model : wrapped_models) {
    if (model == &own) continue;
    TensorList others = model->parameters();
    std::erase_if(others, [&](const Tensor& other) {
      return std::ranges::any_of(all, [&](const Tensor& listed) { return listed.is_same(other); });
    });
    all.insert(all.begin(), others.begin(), others.end());
  }
  std::erase_if(all, [](const Tensor& parameter) { return !parameter.requires_grad(); });
  return all;
}

}  // namespace

struct DataParallel::State {
  const Job& job;
  nn::Module& model;
  DataParallelOptions options;
  std::shared_ptr<int64_t> batch_rows = std::make_shared<int64_t>(0);  // of the whole batch; shared with plans' guards
  std::vector<HookHandle> alarms = {};

  ~State() {
    for (const HookHandle& alarm : alarms) alarm.remove();
  }

  // Guarded by the whole batch's rows, which change on all ranks at once, so that they trace together as NCCL asks.
  double share() const {
    if (detail::Tracer* tracer = detail::current_tracer(); tracer != nullptr && job.size() > 1)
      tracer->guard([rows = batch_rows, traced = *batch_rows] { return *rows == traced; });
    return rows_of(*batch_rows, job.rank(), job.size()).share;
  }

  // A plain `backward` would let the copies drift apart without a word.
  void set_alarms() {
    for (const auto& [name, parameter] : model.named_parameters()) {
      if (!parameter.requires_grad()) continue;
      alarms.push_back(register_hook(parameter, [name = name](const Tensor& /*gradient*/) {
        require_in("DataParallel", is_in_backward, "a backward pass reached \"", name,
                   "\" on this rank alone. Call the DataParallel's backward(loss) instead");
      }));
    }
  }
};

DataParallel::DataParallel(const Job& job, nn::Module& model, const DataParallelOptions& options)
    : state_(new State{job, model, options}) {
  detail::forbid_in_trace("DataParallel");
  detail::Ranks& ranks = detail::JobState::get().ranks;
  detail::require_same_model(ranks, model);
  detail::share_weights(ranks, model);
  detail::with_shared_random_state(ranks, detail::concat("making buckets of ", options.bucket_bytes, " bytes"), [] {});
  state_->set_alarms();
  wrapped_models.push_back(&model);
}

DataParallel::~DataParallel() { wrapped_models.erase(std::ranges::find(wrapped_models, &state_->model)); }

void DataParallel::begin_pass(const io::BatchesBase& batches, const std::function<void()>& shuffle) {
  detail::forbid_in_trace("DataParallel::shards");
  const io::BatchPlace place = batches.place();
  detail::with_shared_random_state(
      detail::JobState::get().ranks,
      detail::concat("starting a pass of ", batches.size(), " batches, in epoch ", place.epoch, " at row ", place.row),
      shuffle);
}

Tensor DataParallel::shard(const Tensor& batch) {
  set_batch_rows(batch.size(0));
  const Rows rows = rows_of(batch.size(0), state_->job.rank(), state_->job.size());
  return rows.stop - rows.start == batch.size(0) ? batch : batch.slice(0, rows.start, rows.stop);
}

int64_t DataParallel::batch_rows() const { return *state_->batch_rows; }

void DataParallel::set_batch_rows(int64_t rows) { *state_->batch_rows = rows; }

void DataParallel::backward(const Tensor& loss) {
  require_in("DataParallel::backward", loss.defined(), "the loss is undefined");
  require_in("DataParallel::backward", loss.numel() == 1, "the loss must be one number, but is ", loss.shape());
  detail::JobState& job = detail::JobState::get();
  if (!job.communicates()) return run_backward(loss, {});

  const TensorList parameters = wrapped_parameters(state_->model);
  TensorList sums;
  {
    const GradientsAside earlier(parameters);  // so that this rank's own are dropped
    const Tensor weight = full(loss.shape(), state_->share(), loss.options());
    sums =
        detail::Buckets(job, parameters, state_->options.bucket_bytes).sum_during([&] { run_backward(loss, weight); });
  }
  const NoGrad no_grad;
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (!sums[i].defined()) continue;
    if (const Tensor earlier = parameters[i].grad(); earlier.defined()) {
      earlier += sums[i];
    } else {
      parameters[i].set_grad(sums[i]);
    }
  }
}

Tensor DataParallel::mean(const Tensor& value) const {
  require_in("DataParallel::mean", value.defined(), "the tensor is undefined");
  require_in("DataParallel::mean", is_floating(value.dtype()), "needs a floating tensor but got ", value.dtype());
  return state_->job.sum(state_->job.size() == 1 ? value : value.detach() * state_->share());
}

void DataParallel::save(const Checkpoint& checkpoint, const std::string& path, const io::SaveOptions& options) const {
  state_->job.on_root([&] { checkpoint.save(path, options); });
}

void DataParallel::load(const Checkpoint& checkpoint, const std::string& path) const {
  checkpoint.load(path);
  detail::with_shared_random_state(detail::JobState::get().ranks, "loading a checkpoint", [] {});
}

}  // namespace kiln::distributed
