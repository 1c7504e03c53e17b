#include "fixed_recorder.h"

#include <algorithm>

#include "kiln/autocast.h"
#include "kiln/detail/grad_hooks.h"
#include "kiln/grad_mode.h"
#include "kiln/kernel/require.h"
#include "kiln/ops/factory.h"

namespace kiln::detail {

FixedRecorder::Unchanged::Unchanged(const Tensor& tensor)
    : impl_(TensorAccess::handle(tensor)),
      layout_(impl_of(tensor)),
      storage_(&storage_of(tensor)),
      data_(storage_->data()),
      requires_grad_(tensor.requires_grad()),
      hooks_(hook_ids(impl_of(tensor))) {}

bool FixedRecorder::Unchanged::operator()() const {
  const std::shared_ptr<TensorImpl> impl = impl_.lock();
  return impl != nullptr && impl->storage.get() == storage_ && storage_->data() == data_ &&
         TensorAccess::wrap(impl).requires_grad() == requires_grad_ && layout_ == *impl && hook_ids(*impl) == hooks_;
}

FixedRecorder::FixedRecorder(std::shared_ptr<RuleCompiler> rule_compiler, const TensorList& arguments)
    : Recorder(std::move(rule_compiler), {}), arguments_(arguments) {
  is_fixed_ = true;
  step_->signature_ = ArgumentSignature::of(arguments);
  for (size_t i = 0; i < arguments.size(); ++i) {
    const ArgumentSignature& signature = step_->signature_[i];
    Tensor stand_in = signature.first_place < i && signature.defined ? stand_ins_[signature.first_place] : Tensor();
    if (signature.defined && !stand_in.defined()) {
      stand_in = stand_in_for(arguments[i], {.argument = static_cast<int>(i)});
      impl_of(stand_in).requires_grad = signature.requires_grad;
      if (const GradHooks* hooks = hooks_of(impl_of(arguments[i])))
        impl_of(stand_in).hooks = std::make_shared<GradHooks>(*hooks);
    }
    stand_ins_.push_back(std::move(stand_in));
  }
}

Tensor FixedRecorder::stand_in_for(const Tensor& tensor, FixedStep::Source source) {
  const TensorImpl& impl = impl_of(tensor);
  const auto alias = std::make_shared<Storage>(impl.device, impl.storage->bytes());
  if (impl.storage->has_memory()) alias->borrow(impl.storage, 0);
  source.begin = impl.offset * size_of(impl.dtype);
  sources_.emplace(alias, std::move(source));
  Tensor stand_in = make_tensor(impl, alias);
  expect_to_move(stand_in);
  return stand_in;
}

void FixedRecorder::add_constant(const Tensor& tensor) { step_->constants_.push_back(tensor); }

void FixedRecorder::observe(const Tensor& tensor) {
  const TensorImpl& impl = impl_of(tensor);
  if (is_made_here(*impl.storage) || sources_.contains(impl.storage)) return;
  impl.storage->end_loan();  // the plan will have its address built in
  captured_.try_emplace(impl.storage.get(), TensorAccess::handle(tensor), impl.shape);
  const auto seen = observed_.find(&impl);
  if (seen == observed_.end() || seen->second.is_gone()) observed_.insert_or_assign(&impl, Unchanged(tensor));
}

void FixedRecorder::note_new_history(const Tensor& tensor) {
  Recorder::note_new_history(tensor);
  if (!is_made_here(storage_of(tensor))) rewritten_.emplace_back(TensorAccess::handle(tensor));
}

std::optional<size_t> FixedRecorder::use_of(const Tensor& leaf) {
  const auto stand_in = std::ranges::find_if(stand_ins_, [&](const Tensor& other) { return other.is_same(leaf); });
  const bool is_argument = stand_in != stand_ins_.end();
  if (!is_argument && (is_made_here(storage_of(leaf)) || sources_.contains(impl_of(leaf).storage))) return {};
  observe(leaf);
  const auto [place, is_new] = use_of_.try_emplace(&impl_of(leaf), gradients_.size());
  if (is_new) {
    gradients_.emplace_back();
    step_->gradients_.push_back(
        {is_argument ? Tensor() : leaf, is_argument ? static_cast<int>(stand_in - stand_ins_.begin()) : -1});
  }
  return place->second;
}

Tensor FixedRecorder::read_grad(const Tensor& leaf) {
  const std::optional<size_t> place = use_of(leaf);
  if (!place) return Tracer::read_grad(leaf);  // NOLINT(bugprone-parent-virtual-call): it is no input
  FixedStep::GradientUse& use = step_->gradients_[*place];
  if (!use.is_replaced && !std::exchange(use.is_read, true)) {
    if (const auto& real = impl_of(use.leaf_in(arguments_)).grad) {
      gradients_[*place].before = stand_in_for(TensorAccess::wrap(real), {.gradient = static_cast<int>(*place)});
      use.before = *real;
    }
  }
  return use.is_replaced ? gradients_[*place].after : gradients_[*place].before;
}

void FixedRecorder::write_grad(const Tensor& leaf, const Tensor& gradient) {
  const std::optional<size_t> place = use_of(leaf);
  if (!place) return Recorder::write_grad(leaf, gradient);
  FixedStep::GradientUse& use = step_->gradients_[*place];
  require_in("compile", use.leaf_in(arguments_).is_leaf() || use.argument < 0, "backward reached argument ",
             use.argument,
             ", the result of an op outside a fixed step, and cannot go on from there. Compute it inside the step, "
             "detach it, or compile without `fixed`");
  use.is_replaced = !gradient.defined() || !gradient.is_same(gradients_[*place].before);
  gradients_[*place].after = use.is_replaced ? gradient : Tensor();
}

// Each call gives its results and gradients new memory, so nothing else may hold theirs.
Tensor FixedRecorder::with_own_storage(Tensor tensor, const char* what) {
  if (!tensor.defined()) return {};
  require_in("compile", !tensor.requires_grad(), "a fixed step cannot give ", what, " that the tape tracks, as its ",
             tensor.shape(),
             " is, since later calls record nothing. Detach it, use NoGrad, or compile without `fixed`");
  if (impl_of(tensor).base.use_count() == 1) impl_of(tensor).leave_base();
  const std::shared_ptr<Storage>& storage = impl_of(tensor).storage;
  const bool is_alone =
      is_made_here(*storage) && storage.use_count() == 2 && TensorAccess::handle(tensor).use_count() == 1;
  if (is_alone) return tensor;
  return empty_like(tensor).copy_(tensor);
}

void FixedRecorder::settle(TensorList& results) {
  // A leaf that only this list holds was made by the step.
  for (size_t i = 0; i < gradients_.size(); ++i) {
    FixedStep::GradientUse& use = step_->gradients_[i];
    if (use.argument >= 0 || TensorAccess::handle(use.leaf).use_count() > 1 || gradients_[i].before.defined()) continue;
    use = {};
    gradients_[i] = {};
  }
  for (Tensor& result : results) result = with_own_storage(std::move(result), "a result");
  for (Gradient& gradient : gradients_) {
    gradient.after = with_own_storage(std::move(gradient.after), "a gradient");
    set_fate(gradient.after, Recording::Fate::lent);
  }
  for (const auto& [storage, first] : captured_) {
    const std::shared_ptr<TensorImpl> tensor = first.first.lock();
    const bool is_named = tensor != nullptr && tensor.use_count() > 1 + tensor->view_count;
    require_in("compile", is_named, "a fixed step read a tensor ", first.second,
               " and then assigned another to its variable, which later calls would not see. Write it in place, with "
               "copy_ or +=, or compile without `fixed`");
  }
  require_in("compile", std::ranges::all_of(rewritten_, &std::weak_ptr<TensorImpl>::expired),
             "a fixed step wrote a value that the tape tracks into an argument or a captured tensor, which later calls "
             "would not record. Detach the value, write into a clone, or compile without `fixed`");
}

std::unique_ptr<FixedStep> FixedRecorder::record(const PlanCache::Function& function) {
  guard([grad_mode = is_grad_enabled(), dtype = autocast_dtype(), settings = current_settings(),
         forced = forced_kernels()] {
    return grad_mode == is_grad_enabled() && dtype == autocast_dtype() && settings == current_settings() &&
           forced == forced_kernels();
  });
  const TensorList results = Recorder::record([&] { return function(stand_ins_); });
  require_in("compile", !recording().has_hidden_overlap,
             "a fixed step writes a tensor that shares borrowed memory with another. Compile without `fixed`");
  describe(results);
  return std::move(step_);
}

void FixedRecorder::describe(const TensorList& results) {
  const Binding& binding = recording().binding;
  for (const Input& input : binding.inputs) {
    const auto stand_in = sources_.find(input.storage);
    FixedStep::Source source =
        stand_in != sources_.end() ? stand_in->second : FixedStep::Source{.captured = input.storage};
    source.begin = input.bytes == 0 ? 0 : input.begin - source.begin;
    source.bytes = input.bytes;
    source.is_written = input.is_written;
    step_->sources_.push_back(std::move(source));
  }
  std::unordered_map<const Storage*, int> output_of;
  for (const std::shared_ptr<Storage>& output : binding.outputs) {
    output_of.emplace(output.get(), std::ssize(step_->outputs_));
    step_->outputs_.push_back({output->device(), output->bytes(), output});
  }
  const auto product_of = [&](const Tensor& tensor) {
    if (!tensor.defined()) return FixedStep::Product{};
    const int output = output_of.at(&storage_of(tensor));
    step_->outputs_[output].kept.reset();
    return FixedStep::Product{output, impl_of(tensor)};
  };
  for (const Tensor& result : results) step_->results_.push_back(product_of(result));
  for (size_t i = 0; i < gradients_.size(); ++i) step_->gradients_[i].after = product_of(gradients_[i].after);
  for (auto& [impl, unchanged] : observed_) {
    if (!unchanged.is_gone()) guard(std::move(unchanged));
  }
}

}  // namespace kiln::detail
