// Writes in place, on the tape. A write changes the elements of every view of one tensor, their base. So it gives that
// base a new entry, whose rule sends the gradient of the written part to the value, and the rest to the base's earlier
// entry. A view sees that the base's count of writes has passed its own, and when it is next asked for its place on the
// tape it catches up: it gets an entry that leads to the base's.
//
// Both rules find a view's elements in a gradient by laying that out in memory as the base is. They are made of views
// and writes themselves, so they can be differentiated again.
#include "kiln/detail/writes.h"

#include <mutex>

#include "attach.h"
#include "gradient_memory.h"
#include "kiln/detail/dispatch.h"
#include "kiln/detail/registry.h"
#include "kiln/detail/tape_entry.h"
#include "kiln/detail/tape_listener.h"
#include "kiln/detail/write_count.h"
#include "kiln/grad_mode.h"
#include "kiln/kernel/require.h"

namespace kiln {
namespace detail {
namespace {

/// Where a view lies in its base.
class Window {
 public:
  Window(const Layout& base, const Layout& view) : base_(base), view_(view) {
    view_.offset -= std::exchange(base_.offset, 0);
  }

  bool shows_all() const { return view_ == base_; }
  const Strides& base_strides() const { return base_.strides; }

  /// A tensor that lies as the base does, with no values yet.
  Tensor new_base() const {
    const auto elements = static_cast<int64_t>(span_bytes(base_) / size_of(base_.dtype));
    return make_tensor(base_, impl_of(empty({elements}, {base_.dtype, base_.device})).storage);
  }

  /// The view of such a tensor.
  Tensor view_of(const Tensor& base) const {
    Layout layout = view_;
    layout.offset = layout.shape.numel() == 0 ? 0 : layout.offset + impl_of(base).offset;
    Tensor view = make_tensor(layout, impl_of(base).storage);
    link_view(view, base, false);
    if (impl_of(view).has_base()) --impl_of(view).recorded_writes;  // so that it gets its entry by catching up
    return view;
  }

 private:
  Layout base_, view_;
};

const Op& write_entry() {
  static const Op& op = unregistered_op("write");
  return op;
}

const Op& view_entry() {
  static const Op& op = unregistered_op("view_after_write");
  return op;
}

/// The inputs are the base as it was, and the value.
TensorList write_backward(const Backward& b, const Window& window) {
  Tensor whole = b.grad();
  if (window.shows_all()) return {b.needs(0) ? window.new_base().zero_() : Tensor(), whole};
  // A buffer that was filled row by row hands one gradient back from write to write, and each touches only its row.
  const bool is_ours = !is_grad_enabled() && is_sole_owner(whole, 2) && !storage_of(whole).is_shared() &&
                       !storage_of(whole).is_foreign() && has_strides(whole, window.base_strides());
  if (!is_ours) whole = window.new_base().copy_(whole);
  const Tensor part = window.view_of(whole), of_value = b.needs(1) ? part.clone() : Tensor();
  if (b.needs(0)) part.zero_();
  return {whole, of_value};
}

TensorList view_backward(const Backward& b, const Window& window) {
  const Tensor whole = window.new_base().zero_(), part = window.view_of(whole);
  part.copy_(b.grad());
  return {whole};
}

/// A tensor that lies as `view` does, and whose entry leads to that of `base`, if this has one.
Tensor view_again(const Tensor& base, const TensorImpl& view) {
  Layout distinct = view;  // without the repeats of an expanded view, for which `expand` has the rule
  for (int dim = 0; dim < view.shape.rank(); ++dim) {
    if (view.strides[dim] == 0 && view.shape[dim] > 1) distinct.shape[dim] = 1;
  }
  Tensor again = make_tensor(distinct, view.storage);
  if (!base.requires_grad()) return again;
  const auto rule = [window = Window(impl_of(base), distinct), is_opaque = view.is_opaque](const Backward& b) {
    require(!is_opaque, "a custom op or gradient gave a view of a tensor that was then written in place. Clone the ",
            "view, or write before taking it");
    return view_backward(b, window);
  };
  record_with_rules(view_entry(), {base}, again, {.name = {}, .backward = rule});
  const GradMode on(true);
  return distinct.shape == view.shape ? again : again.expand(view.shape);
}

/// The tensor of whose elements this one is a view, or else itself.
Tensor base_of(const Tensor& tensor) {
  return impl_of(tensor).has_base() ? TensorAccess::wrap(impl_of(tensor).base) : tensor;
}

void check_recordable(std::string_view function, const Tensor& target) {
  const Tensor base = base_of(target);
  require_in(function, !(base.is_leaf() && base.requires_grad()), "cannot write in place into a leaf ", base.shape(),
             " that requires a gradient, or a view of it. Make a new tensor, or write inside NoGrad");
  require_in(function, impl_of(base).cut_from.expired(), "cannot record a write into the view ", target.shape(),
             ", which was taken inside NoGrad. Take it outside, or write inside too");
  require_in(function, !impl_of(target).is_opaque, "cannot record a write into the view ", target.shape(),
             ", which a custom op or gradient gave. Clone it first");
  require_in(function, base.is_same(target) || !repeats_elements(base), "cannot record a write into a view of ",
             base.shape(), ", whose strides ", base.strides(), " repeat elements. Clone that first");
}

}  // namespace

uint64_t write_count(const Tensor& tensor) { return storage_of(tensor).version(); }

bool is_recorded_write(const Tensor& target, const Tensor& source) {
  if (!is_grad_enabled() || !is_floating(target.dtype())) return false;
  if (target.requires_grad() || (source.defined() && source.requires_grad())) return true;
  const TensorImpl& impl = impl_of(target);
  const std::shared_ptr<TensorImpl> origin = (impl.has_base() ? *impl.base : impl).cut_from.lock();
  return origin != nullptr && origin->entry != nullptr;  // which `record_write` refuses
}

void record_write(std::string_view function, const Tensor& target, const NewElements& elements,
                  const std::function<void()>& write) {
  TensorImpl& impl = impl_of(target);
  // A view that is all that is left of its base, as the result of many an op is, can stand for itself.
  if (!target.is_leaf() && impl.base.use_count() == 1 && impl.base->cut_from.expired()) impl.leave_base();
  check_recordable(function, target);
  {
    const NoGrad no_grad;
    write();
  }
  const Tensor base = base_of(target), &value = elements.value;
  if (Tracer* tracer = current_tracer()) tracer->note_new_history(base);
  if (elements.depend_on_old && !value.is_leaf())
    TapeListener::tell(impl_of(value).entry, CallAccess::finished(write_entry(), {target}, {target}));
  if (elements.depend_on_old && base.is_same(target) && value.dtype() == base.dtype()) {
    attach(base, impl_of(value).entry, impl_of(value).output_index);
  } else {
    const auto rule = [window = Window(impl_of(base), impl)](const Backward& b) { return write_backward(b, window); };
    record_with_rules(write_entry(), {base, value}, base, {.name = {}, .backward = rule});
  }
  ++impl_of(base).recorded_writes;
}

void record_with_rules(const Op& op, TensorList inputs, const Tensor& result, OpRecord rules) {
  TapeEntry::record_as(CallAccess::finished(op, std::move(inputs), {result}),
                       std::make_shared<OpRecord>(std::move(rules)));
}

}  // namespace detail

void Tensor::catch_up() const {
  static constinit std::mutex mutex;  // threads may share a view that they only read
  const std::lock_guard lock(mutex);
  detail::TensorImpl& view = impl();
  if (!view.is_behind()) return;
  const Tensor again = detail::view_again(detail::base_of(*this), view);
  view.entry = again.impl().entry;
  view.output_index = 0;
  view.requires_grad = view.entry != nullptr;
  view.recorded_writes = view.base->recorded_writes.load();
}

}  // namespace kiln
