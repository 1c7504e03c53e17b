#include <algorithm>
#include <array>
#include <unordered_set>
#include <utility>

#include "buckets.h"
#include "kiln/detail/trace.h"
#include "kiln/grad_mode.h"
#include "kiln/kernel/custom_gradient.h"
#include "kiln/kernel/require.h"
#include "kiln/ops/arithmetic.h"
#include "kiln/ops/factory.h"
#include "outside_leaves.h"
#include "replicas.h"
#include "weighted_means.h"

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
uint32_t wrappers_made = 0;
detail::OutsideLeaves outside_leaves;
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

/// Those of `tensors` that require a gradient, and are not among `listed`.
TensorList others_than(const TensorList& listed, TensorList tensors) {
  std::unordered_set<const detail::TensorImpl*> known;
  for (const Tensor& tensor : listed) known.insert(&detail::impl_of(tensor));
  std::erase_if(tensors, [&](const Tensor& t) { return !t.requires_grad() || known.contains(&detail::impl_of(t)); });
  return tensors;
}

void prepend_others(TensorList& list, TensorList tensors) {
  const TensorList others = others_than(list, std::move(tensors));
  list.insert(list.begin(), others.begin(), others.end());
}

/// The trained parameters of all wrapped models, each once. Those of `own` come last, and so are sent first.
TensorList wrapped_parameters(const nn::Module& own) {
  TensorList all = others_than({}, own.parameters());
  for (const nn::Module* model : wrapped_models) {
    if (model != &own) prepend_others(all, model->parameters());
  }
  return all;
}

/// Where the ranks have different numbers of weighted means, none can be paired with the other ranks'. Each then counts
/// by its rank's rows, which is right only if it divides by the number of its targets.
void require_plain_means(const Job& job, const std::vector<detail::WeightedMean>& means) {
  const auto is_weighted = [](const detail::WeightedMean& mean) {
    const Tensor divisor = mean.divisor();
    return divisor.defined() && divisor.item<double>() != static_cast<double>(mean.targets());
  };
  require_in(
      "DataParallel::backward", !job.any(std::ranges::any_of(means, is_weighted)),
      "the loss has a mean with class weights, ignored labels or a mask, but the ranks have different numbers of "
      "means: rank ",
      job.rank(), " has ", means.size(), ". Compute each term on every rank");
}

}  // namespace

struct DataParallel::State {
  const Job& job;
  nn::Module& model;
  DataParallelOptions options;
  std::shared_ptr<int64_t> batch_rows = std::make_shared<int64_t>(0);  // of the whole batch; shared with fixed steps
  std::vector<HookHandle> alarms = {};
  uint32_t number = wrappers_made++;  // tells apart the gradients of two models that look alike

  ~State() {
    for (const HookHandle& alarm : alarms) alarm.remove();
  }

  // Guarded by the whole batch's rows, which change on all ranks at once, so that they trace together as NCCL asks.
  double share() const {
    if (detail::Tracer* tracer = detail::fixed_tracer(); tracer != nullptr && job.size() > 1)
      tracer->guard([rows = batch_rows, traced = *batch_rows] { return *rows == traced; });
    return rows_of(*batch_rows, job.rank(), job.size()).share;
  }

  /// Whether the ranks have different rows of a batch from `shards`.
  bool is_split() const { return *batch_rows >= job.size(); }

  /// This rank's rows of such a batch; else 0.
  int64_t own_rows() const {
    const Rows rows = rows_of(*batch_rows, job.rank(), job.size());
    return is_split() ? rows.stop - rows.start : 0;
  }

  /// Makes ready all in the loss that weighing it by `share` would get wrong, and adds the shared leaves to
  /// `parameters`.
  void prepare(const Tensor& loss, TensorList& parameters) const {
    detail::Ranks& ranks = detail::JobState::get().ranks;
    const detail::LossSurvey survey = detail::survey(loss, own_rows());
    const TensorList new_leaves = outside_leaves.find_new(others_than(parameters, survey.leaves));
    const bool sums_rows = survey.sums_rows && *batch_rows > job.size();

    // An eager step may differ from rank to rank, so they compare notes. A compiled one must be the same on all.
    const auto means = std::ssize(survey.means);
    std::array<int64_t, 4> totals = {sums_rows ? 1 : 0, std::ssize(new_leaves), means, means * means};
    const bool is_eager = detail::current_tracer() == nullptr;
    if (is_eager) ranks.sum("starting a backward pass", totals.data(), std::ssize(totals), DType::i64);
    const auto [summing_ranks, all_new_leaves, all_means, squares] = totals;
    const bool has_same_means = !is_eager || all_means * all_means == squares * job.size();  // their variance is 0

    require_in("DataParallel::backward", summing_ranks == 0,
               "the loss holds a sum over this rank's rows, and the ranks' losses are averaged. Take a mean, or pass "
               "the sum through the DataParallel's sum()");
    if (all_new_leaves > 0) outside_leaves.compare(ranks, new_leaves, own_rows());
    prepend_others(parameters, outside_leaves.shared());
    has_same_means ? detail::set_factors(survey.means, share(), is_in_backward)
                   : require_plain_means(job, survey.means);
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

DataParallel::~DataParallel() {
  wrapped_models.erase(std::ranges::find(wrapped_models, &state_->model));
  if (wrapped_models.empty()) outside_leaves = {};
}

void DataParallel::begin_pass(const io::BatchesBase& batches, const std::function<void()>& shuffle) {
  detail::forbid_in_trace("DataParallel::shards");
  const io::BatchPlace place = batches.place();
  detail::with_shared_random_state(
      detail::JobState::get().ranks,
      detail::concat("starting a pass of ", batches.size(), " batches, in epoch ", place.epoch, " at row ", place.row),
      shuffle);
}

detail::RowChoice DataParallel::own_rows() const {
  return [rank = state_->job.rank(), ranks = state_->job.size()](int64_t count) {
    const Rows rows = rows_of(count, rank, ranks);
    return detail::RowRange{rows.start, rows.stop};
  };
}

int64_t DataParallel::batch_rows() const { return *state_->batch_rows; }

void DataParallel::set_batch_rows(int64_t rows) { *state_->batch_rows = rows; }

void DataParallel::backward(const Tensor& loss) {
  require_in("DataParallel::backward", loss.defined(), "the loss is undefined");
  require_in("DataParallel::backward", loss.numel() == 1, "the loss must be one number, but is ", loss.shape());
  detail::JobState& job = detail::JobState::get();
  if (!job.communicates()) return run_backward(loss, {});

  TensorList parameters = wrapped_parameters(state_->model);
  if (job.ranks.size() > 1) state_->prepare(loss, parameters);
  TensorList sums;
  {
    const GradientsAside earlier(parameters);  // so that this rank's own are dropped
    const Tensor weight = full(loss.shape(), state_->share(), loss.options());
    sums = detail::Buckets(job, parameters, state_->options.bucket_bytes, state_->number).sum_during([&] {
      run_backward(loss, weight);
    });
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
  if (state_->job.size() == 1) return state_->job.sum(value);
  if (!detail::factor_of(value).defined()) {
    if (const auto weighted = detail::as_weighted_mean(value))
      detail::set_factors({*weighted}, state_->share(), is_in_backward);
  }
  const Tensor part = value.detach() * state_->share(), factor = detail::factor_of(value);
  return state_->job.sum(factor.defined() ? (part * factor).to(value.dtype()) : part);
}

Tensor DataParallel::sum(const Tensor& value) const {
  require_in(detail::whole_batch_sum, value.defined(), "the tensor is undefined");
  // A batch that went whole to all counts once, as that of rank 0.
  const bool counts = state_->job.is_root() || *state_->batch_rows == 0 || state_->is_split();
  const auto if_counted = [counts](const Tensor& x) { return counts ? x : zeros_like(x); };
  const CustomGradient total{
      .name = detail::whole_batch_sum,
      .forward = [&](const TensorList& in) -> TensorList { return {state_->job.sum(if_counted(in[0]))}; },
      .backward = [if_counted, &job = state_->job](const Backward& b) -> TensorList {
        require(is_in_backward, "only the DataParallel's backward(loss) can go through a sum over the ranks");
        return {if_counted(job.sum(b.grad()))};
      },
  };
  return total({value});
}

void DataParallel::save(const Checkpoint& checkpoint, const std::string& path, const io::SaveOptions& options) const {
  state_->job.on_root([&] { checkpoint.save(path, options); });
}

void DataParallel::load(const Checkpoint& checkpoint, const std::string& path) const {
  checkpoint.load(path);
  detail::with_shared_random_state(detail::JobState::get().ranks, "loading a checkpoint", [] {});
}

}  // namespace kiln::distributed
