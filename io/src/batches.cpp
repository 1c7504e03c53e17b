#include "kiln/io/batches.h"

#include <algorithm>
#include <mutex>
#include <vector>

#include "kiln/detail/trace.h"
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

}  // namespace

BatchesBase::BatchesBase(TensorList tensors, const BatchOptions& options)
    : tensors_(std::move(tensors)), options_(options) {
  require(options.size > 0, "io::batches: the batch size must be positive but is ", options.size);
  require(!tensors_.empty(), "io::batches: needs at least one tensor");
  for (size_t i = 0; i < tensors_.size(); ++i) {
    const Tensor& tensor = tensors_[i];
    require(tensor.defined(), "io::batches: tensor ", i, " is undefined");
    require(tensor.rank() > 0, "io::batches: tensor ", i, " is a scalar, which has no rows");
    require(tensor.size(0) == tensors_[0].size(0), "io::batches: tensor ", i, " is ", tensor.shape(),
            " but tensor 0 is ", tensors_[0].shape(), "; all need the same number of rows");
  }
}

int64_t BatchesBase::size() const {
  const int64_t rows = tensors_[0].size(0);
  return rows / options_.size + (!options_.drop_last && rows % options_.size != 0 ? 1 : 0);
}

BatchPlace BatchesBase::place() const {
  const std::lock_guard lock(place_mutex);
  return place_;
}

void BatchesBase::set_place(const BatchPlace& place) {
  detail::forbid_in_trace("set_place");
  const int64_t rows = tensors_[0].size(0);
  require(place.epoch >= 0, "io::batches: the place's epoch must not be negative but is ", place.epoch);
  require(place.row >= 0 && place.row <= rows, "io::batches: the place is row ", place.row, " but the data has ", rows,
          " rows");
  if (place.order.defined()) {
    require(options_.shuffle, "io::batches: the place is in a shuffled pass, but these batches are not shuffled");
    check_order(place.order, rows);
  } else {
    require(!options_.shuffle || place.row == 0, "io::batches: these batches are shuffled, but the place has no order");
  }
  place_ = place;
  resumes_ = true;
}

BatchesBase::Pass BatchesBase::start() const {
  BatchPlace from;
  if (notes_place()) {
    const std::lock_guard lock(place_mutex);
    if (resumes_) from = place_;
  }
  Pass pass{.orders = {}, .row = from.row};
  if (options_.shuffle) {
    // Where the data is on both, an order drawn on the CPU reaches a GPU without a wait, but not the other way round.
    const bool on_cpu = std::ranges::any_of(tensors_, [](const Tensor& tensor) { return tensor.device().is_cpu(); });
    if (!from.order.defined())
      from.order = randperm(tensors_[0].size(0), {.device = on_cpu ? Device::cpu() : tensors_[0].device()});
    for (const Tensor& tensor : tensors_) pass.orders.push_back(from.order.to(tensor.device()));
  }
  if (notes_place()) {
    const std::lock_guard lock(place_mutex);
    place_ = {place_.epoch, from.row, from.order};
    resumes_ = false;
  }
  note_if_over(pass);
  return pass;
}

int64_t BatchesBase::rows_in_batch(const Pass& pass) const {
  return std::min(options_.size, tensors_[0].size(0) - pass.row);
}

bool BatchesBase::is_over(const Pass& pass) const {
  return rows_in_batch(pass) < (options_.drop_last ? options_.size : 1);
}

void BatchesBase::take(const Pass& pass, Tensor* batch) const {
  const int64_t stop = pass.row + rows_in_batch(pass);
  for (size_t i = 0; i < tensors_.size(); ++i) {
    batch[i] = pass.orders.empty() ? tensors_[i].slice(0, pass.row, stop)
                                   : index_select(tensors_[i], 0, pass.orders[i].slice(0, pass.row, stop));
  }
  if (!notes_place()) return;
  const std::lock_guard lock(place_mutex);
  place_.row = stop;
  if (!pass.orders.empty()) place_.order = pass.orders[0];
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
