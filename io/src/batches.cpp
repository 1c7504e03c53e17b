#include "kiln/io/batches.h"

#include <algorithm>
#include <mutex>
#include <vector>

#include "data/batch_loader.h"
#include "kiln/detail/trace.h"
#include "kiln/kernel/philox.h"
#include "kiln/kernel/require.h"
#include "kiln/ops/index.h"
#include "kiln/ops/random.h"

namespace kiln::io {
namespace {

std::mutex place_mutex;  // threads may share const Batches, whose passes note their place

/// Later calls of a fixed step would not repeat the note, so a pass inside one leaves none.
bool notes_place() { return detail::fixed_tracer() == nullptr; }

void check_order(const Tensor& order, int64_t rows) {
  require(order.dtype() == DType::i64 && order.shape() == Shape{rows}, "io::batches: the place's order is ",
          order.dtype(), ' ', order.shape(), " but the data has ", rows, " rows");
  std::vector<bool> is_taken(static_cast<size_t>(rows));
  for (const int64_t row : order.to_vector<int64_t>()) {
    require(row >= 0 && row < rows && !is_taken[row], "io::batches: the place's order must name each of ", rows,
            " rows once, but ", row, " is repeated or out of range");
    is_taken[row] = true;
  }
}

void check_batch_options(const BatchOptions& options) {
  constexpr int64_t most = 1024;
  require(options.size > 0, "io::batches: the batch size must be positive but is ", options.size);
  require(options.num_workers >= 0 && options.num_workers <= most, "io::batches: num_workers must be from 0 to ", most,
          " but is ", options.num_workers);
  require(options.prefetch >= 0 && options.prefetch <= most, "io::batches: prefetch must be from 0 to ", most,
          " but is ", options.prefetch);
  int64_t shorter = 0;
  for (const int64_t bucket : options.buckets) {
    require(bucket > shorter, "io::batches: the buckets must be positive and rise, but ", bucket, " is not above ",
            shorter);
    shorter = bucket;
  }
}

detail::RowRange all_rows(int64_t rows) { return {0, rows}; }

uint64_t draw_pass_seed() {
  const Philox::Bits bits = Philox(detail::take_draws(1), nullptr)(0);
  return uint64_t{bits.word[0]} << 32 | bits.word[1];
}

/// Tensors, as workers take them.
struct TensorRows : Dataset {
  explicit TensorRows(TensorList all) : tensors(std::move(all)) {}

  int64_t size() const override { return tensors[0].size(0); }
  TensorList get(int64_t index) const override {
    TensorList sample;
    for (const Tensor& tensor : tensors) sample.push_back(tensor[index]);
    return sample;
  }

  TensorList tensors;
};

}  // namespace

BatchesBase::BatchesBase(TensorList tensors, const BatchOptions& options)
    : tensors_(std::move(tensors)), options_(options) {
  check_batch_options(options);
  require(!detail::pads(options),
          "io::batches: buckets and pad_values are for a dataset; a tensor's rows have one length");
  require(!tensors_.empty(), "io::batches: needs at least one tensor");
  for (size_t i = 0; i < tensors_.size(); ++i) {
    const Tensor& tensor = tensors_[i];
    require(tensor.defined(), "io::batches: tensor ", i, " is undefined");
    require(tensor.rank() > 0, "io::batches: tensor ", i, " is a scalar, which has no rows");
    require(tensor.size(0) == tensors_[0].size(0), "io::batches: tensor ", i, " is ", tensor.shape(),
            " but tensor 0 is ", tensors_[0].shape(), "; all need the same number of rows");
    require(options.num_workers == 0 || (tensor.device().is_cpu() && !tensor.requires_grad()), "io::batches: workers ",
            "take only CPU tensors that require no gradient, which tensor ", i, " is not. Leave num_workers out");
  }
  rows_ = tensors_[0].size(0);
}

BatchesBase::BatchesBase(std::shared_ptr<const Dataset> dataset, const BatchOptions& options)
    : dataset_(std::move(dataset)), options_(options) {
  check_batch_options(options);
  require(dataset_ != nullptr, "io::batches: the dataset is null");
  rows_ = dataset_->size();
  require(rows_ >= 0, "io::batches: the dataset's size must not be negative but is ", rows_);
  if (!options.buckets.empty() && options.pad_values.empty()) options_.pad_values.emplace_back(0);
}

int64_t BatchesBase::size() const {
  return rows_ / options_.size + (!options_.drop_last && rows_ % options_.size != 0 ? 1 : 0);
}

BatchPlace BatchesBase::place() const {
  const std::lock_guard lock(place_mutex);
  return place_;
}

void BatchesBase::set_place(const BatchPlace& place) {
  detail::forbid_in_trace("set_place");
  require(place.epoch >= 0, "io::batches: the place's epoch must not be negative but is ", place.epoch);
  require(place.row >= 0 && place.row <= rows_, "io::batches: the place is row ", place.row, " but the data has ",
          rows_, " rows");
  if (place.order.defined()) {
    require(options_.shuffle, "io::batches: the place is in a shuffled pass, but these batches are not shuffled");
    check_order(place.order, rows_);
  } else {
    require(!options_.shuffle || place.row == 0, "io::batches: these batches are shuffled, but the place has no order");
  }
  place_ = place;
  resumes_ = true;
}

BatchesBase::Pass BatchesBase::start(const detail::RowChoice& choice) const {
  const bool has_loader = dataset_ != nullptr || options_.num_workers > 0;
  if (has_loader) detail::forbid_in_trace("io::batches");
  BatchPlace from;
  if (notes_place()) {
    const std::lock_guard lock(place_mutex);
    if (resumes_) from = place_;
  }
  Pass pass{
      .orders = {}, .row = from.row, .seed = {}, .choice = choice ? choice : detail::RowChoice(all_rows), .loader = {}};
  if (options_.shuffle) {
    // Where the data is on both, an order drawn on the CPU reaches a GPU without a wait, but not the other way round.
    const bool on_cpu =
        has_loader || std::ranges::any_of(tensors_, [](const Tensor& tensor) { return tensor.device().is_cpu(); });
    if (!from.order.defined()) from.order = randperm(rows_, {.device = on_cpu ? Device::cpu() : tensors_[0].device()});
    for (const Tensor& tensor : tensors_) pass.orders.push_back(from.order.to(tensor.device()));
    if (dataset_ != nullptr) pass.orders.push_back(from.order.to(Device::cpu()));
  }
  if (dataset_ != nullptr) pass.seed = from.seed ? *from.seed : draw_pass_seed();
  if (has_loader) start_loader(pass);
  if (notes_place()) {
    const std::lock_guard lock(place_mutex);
    place_ = {place_.epoch, from.row, from.order, pass.seed};
    resumes_ = false;
  }
  note_if_over(pass);
  return pass;
}

void BatchesBase::start_loader(Pass& pass) const {
  pass.loader = std::make_shared<detail::BatchLoader>(detail::PassSource{
      .dataset = dataset_ != nullptr ? dataset_ : std::make_shared<const TensorRows>(tensors_),
      .options = options_,
      .order = pass.orders.empty() ? Tensor() : pass.orders[0].contiguous(),
      .seed = pass.seed.value_or(0),
      .end = options_.drop_last ? rows_ - (rows_ - pass.row) % options_.size : rows_,
      .choice = pass.choice,
  });
}

int64_t BatchesBase::rows_in_batch(const Pass& pass) const { return std::min(options_.size, rows_ - pass.row); }

bool BatchesBase::is_over(const Pass& pass) const {
  return rows_in_batch(pass) < (options_.drop_last ? options_.size : 1);
}

TensorList BatchesBase::take(const Pass& pass) const {
  TensorList batch;
  if (pass.loader != nullptr) {
    require(!is_over(pass), "io::batches: the pass is over");
    batch = pass.loader->take(pass.row);
  } else {
    const detail::RowRange chosen = pass.choice(rows_in_batch(pass));
    const int64_t first = pass.row + chosen.start, stop = pass.row + chosen.stop;
    for (size_t i = 0; i < tensors_.size(); ++i) {
      const Tensor rows = pass.orders.empty() ? tensors_[i].slice(0, first, stop)
                                              : index_select(tensors_[i], 0, pass.orders[i].slice(0, first, stop));
      batch.push_back(rows.to(options_.device.value_or(rows.device())));
    }
  }
  if (!notes_place()) return batch;
  const std::lock_guard lock(place_mutex);
  place_.row = pass.row + rows_in_batch(pass);
  place_.seed = pass.seed;
  if (!pass.orders.empty()) place_.order = pass.orders[0];
  return batch;
}

void BatchesBase::take(const Pass& pass, Tensor* batch, size_t count) const {
  TensorList taken = take(pass);
  require(taken.size() == count, "io::batches: the dataset's samples have ", taken.size(), " tensors, not ", count,
          ". Call io::batches<", taken.size(), ">(dataset, ...)");
  std::move(taken.begin(), taken.end(), batch);
}

void BatchesBase::advance(Pass& pass) const {
  pass.row += rows_in_batch(pass);
  note_if_over(pass);
}

void BatchesBase::note_if_over(const Pass& pass) const {
  if (!is_over(pass) || !notes_place()) return;
  const std::lock_guard lock(place_mutex);
  place_ = {.epoch = place_.epoch + 1};
}

}  // namespace kiln::io
