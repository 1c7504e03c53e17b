#include "buckets.h"

#include <optional>
#include <utility>

#include "kiln/detail/tensor_access.h"
#include "kiln/detail/trace.h"
#include "kiln/grad_mode.h"
#include "kiln/kernel/require.h"
#include "kiln/ops/factory.h"
#include "sum_over_ranks.h"

namespace kiln::detail {

Buckets::Buckets(JobState& job, const TensorList& parameters, size_t bucket_bytes, uint32_t label)
    : job_(job), label_(label), is_traced_(current_tracer() != nullptr) {
  for (const Tensor& parameter : parameters) slots_.push_back({parameter, 0});
  for (size_t i = slots_.size(); i-- > 0;) {
    const Tensor& parameter = parameters[i];
    const bool fits = !buckets_.empty() && buckets_.back().bytes < bucket_bytes &&
                      parameter.dtype() == parameters[i + 1].dtype() &&
                      parameter.device() == parameters[i + 1].device();
    Bucket& bucket = fits ? buckets_.back() : buckets_.emplace_back();
    bucket.slots.push_back(i);
    bucket.bytes += parameter.nbytes();
    slots_[i].bucket = buckets_.size() - 1;
  }
}

Buckets::~Buckets() {
  for (const Slot& slot : slots_) slot.hook.remove();
}

TensorList Buckets::sum_during(const std::function<void()>& backward) {
  for (Slot& slot : slots_)
    slot.hook = register_hook(slot.parameter, [this, &slot](const Tensor& gradient) { arrive(slot, gradient); });
  backward();
  const NoGrad no_grad;
  while (sent_ < buckets_.size()) send(buckets_[sent_++]);
  if (uses_side_stream_) Stream::current(job_.device).wait(job_.nccl_stream);
  if (!is_traced_) drop_unused();
  TensorList sums;
  for (Slot& slot : slots_) sums.push_back(std::move(slot.gradient));
  return sums;
}

void Buckets::arrive(Slot& slot, const Tensor& gradient) {
  require(!slot.has_arrived, "DataParallel::backward: a backward pass inside this one reached a parameter");
  slot.gradient = gradient;
  slot.has_arrived = true;
  ++buckets_[slot.bucket].arrivals;
  while (sent_ < buckets_.size() && buckets_[sent_].arrivals == buckets_[sent_].slots.size()) send(buckets_[sent_++]);
}

// An eager step may use a parameter on some ranks alone, so the others send zeros. A traced one cannot branch on its
// data, so what it leaves out, all do.
void Buckets::send(const Bucket& bucket) {
  std::vector<Slot*> slots;
  TensorList gradients;
  uint32_t label = label_ << 16;
  for (const size_t i : bucket.slots) {
    Slot& slot = slots_[i];
    if (!slot.has_arrived && is_traced_) continue;
    const Tensor gradient = slot.has_arrived ? slot.gradient : zeros_like(slot.parameter);
    gradients.push_back(gradient.permute(memory_order(slot.parameter)));
    slots.push_back(&slot);
    label = label * 31 + static_cast<uint32_t>(i) + 1;
  }
  if (slots.empty()) return;

  std::optional<StreamScope> beside;  // a plan finds a lane by itself
  if (!is_traced_ && job_.uses_nccl_for(gradients[0].device())) {
    job_.nccl_stream.wait(Stream::current(job_.device));
    beside.emplace(job_.nccl_stream);
    uses_side_stream_ = true;
  }
  const TensorList sums = sum_over_ranks(gradients, label);
  for (size_t i = 0; i < slots.size(); ++i)
    slots[i]->gradient = sums[i].permute(inverse_of(memory_order(slots[i]->parameter)));
}

// An optimizer leaves a parameter without a gradient alone, but would decay one whose gradient is zero.
void Buckets::drop_unused() {
  std::vector<int64_t> users;
  users.reserve(slots_.size());
  for (const Slot& slot : slots_) users.push_back(slot.has_arrived ? 1 : 0);
  job_.ranks.sum(concat("ending a backward pass over ", users.size(), " parameters"), users.data(), std::ssize(users),
                 DType::i64);
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (users[i] == 0) slots_[i].gradient = {};
  }
}

}  // namespace kiln::detail
