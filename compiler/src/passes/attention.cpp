// Attention's kernels follow strides, and take grouped queries. So most copies round them are needless.
#include <algorithm>

#include "kiln/detail/attention.h"
#include "kiln/detail/cat_pieces.h"
#include "kiln/detail/trace.h"
#include "passes.h"

namespace kiln::detail {
namespace {

/// Where a copy from `piece` to `part` puts the elements of `gradient`, which shares its whole storage with `piece`.
/// Nothing unless its rows stay whole and start at multiples of their length, which keeps them aligned.
std::optional<Tensor> destination(const Tensor& gradient, const Tensor& piece, const Tensor& part) {
  if (!covers_storage(piece) || piece.dtype() != gradient.dtype()) return {};
  std::optional<Tensor> place = same_elements(gradient, piece, part);
  const int64_t row = gradient.size(-1);
  if (!place || impl_of(*place).offset % row != 0 || (row > 1 && place->stride(-1) != 1)) return {};
  for (int dim = 0; dim + 1 < gradient.rank(); ++dim) {
    if (gradient.size(dim) > 1 && place->stride(dim) % row != 0) return {};
  }
  return place;
}

/// A reader of the copy's output, made to read its input. Nothing unless that is a call that takes any strides as well.
std::optional<Call> reading_past(const Link& copy, const Call* reader) {
  if (reader == nullptr) return {};
  const std::string& op = reader->op().name();
  if (op != "copy" && op != "cat" && !reader->op().record().elementwise) return {};
  Call changed = *reader;
  for (Tensor& input : CallAccess::inputs(changed)) {
    if (!input.defined() || !shares_storage(input, copy->output())) continue;
    const auto source = covers_storage(input) ? same_elements(input, copy->output(), copy->input(0)) : std::nullopt;
    if (!source) return {};
    input = *source;
  }
  return changed;
}

/// Key or value with each head once, if a copy made it by repeating each. Undefined otherwise.
Tensor unrepeated(const Rewriter& rewriter, const Link& attention, size_t slot) {
  const Tensor& x = attention->input(slot);
  const Link copy = plain_copy_behind(rewriter, {attention.step, x});
  if (!copy || !rewriter.is_unchanged(copy->input(0), copy.step - 1, attention.step)) return {};
  const Tensor &from = copy->input(0), &to = copy->output();
  int64_t group = 1;
  for (int dim = 0; dim < from.rank(); ++dim) group *= from.stride(dim) == 0 ? from.size(dim) : 1;
  if (group <= 1 || x.size(1) % group != 0) return {};

  Layout layout = impl_of(x);  // as [batch, heads / group, group, length, size]
  layout.shape.insert(1, x.size(1) / group);
  layout.strides.insert(1, x.stride(1) * group);
  layout.shape[2] = group;
  const std::optional<Tensor> source = same_elements(make_tensor(layout, impl_of(x).storage), to, from);
  if (!source || source->stride(2) != 0) return {};
  layout = impl_of(*source);
  layout.shape.erase(2);
  layout.strides.erase(2);
  return make_tensor(layout, impl_of(from).storage);
}

}  // namespace

void drop_copy_after_attention(Rewriter& rewriter, const Link& copy) {
  const Tensor from = copy->input(0), to = copy->output();
  const int source = rewriter.last_writer(copy.step, from);
  if (!link_at(rewriter, source, "attention") && !link_at(rewriter, source, "attention_grad")) return;
  if (from.dtype() != to.dtype() || from.shape() != to.shape() || !covers_storage(from) || !covers_storage(to)) return;
  if (is_same_layout(from, to)) {
    rewriter.bypass(copy.step, to, from);
    return;
  }
  if (rewriter.is_visible(to) || !rewriter.is_left_alone(copy.step, from) || !rewriter.is_left_alone(copy.step, to))
    return;
  std::vector<std::pair<int, Call>> readers;
  for (const int step : rewriter.readers(copy.step, to)) {
    std::optional<Call> changed = reading_past(copy, rewriter.call(step));
    if (!changed) return;
    readers.emplace_back(step, std::move(*changed));
  }
  for (auto& reader : readers) rewriter.replace({reader.first}, [&] { CallAccess::execute(reader.second); });
  if (!rewriter.is_needed(copy.step, to)) rewriter.remove(copy.step);
}

void share_repeated_heads(Rewriter& rewriter, const Link& attention) {
  Call grouped = *attention.call;
  TensorList& inputs = CallAccess::inputs(grouped);
  Tensor &key = inputs[AttentionSlot::key], &value = inputs[AttentionSlot::value];
  key = unrepeated(rewriter, attention, AttentionSlot::key);
  value = unrepeated(rewriter, attention, AttentionSlot::value);
  if (!key.defined() || !value.defined() || key.size(1) != value.size(1)) return;
  const Kernel& kernel = attention.kernel();
  if (kernel.accepts == nullptr || kernel.accepts(grouped))
    rewriter.replace({attention.step}, [&] { CallAccess::execute(grouped); });
}

// Where query, key and value are parts of one tensor, `cat` joins their gradients.
void join_attention_grads(Rewriter& rewriter, const Link& cat) {
  const Link gradient = link_at(rewriter, rewriter.last_writer(cat.step, cat->input(0)), "attention_grad");
  // A result that is new cannot be among the gradient's inputs.
  if (!gradient || !rewriter.is_new_at(cat.step, cat->output())) return;

  Call direct = *gradient.call;
  bool is_possible = true;
  for_each_piece(*cat.call, [&](const Tensor& part, const Tensor& piece) {
    const std::optional<Producer> producer = rewriter.producer(cat.step, piece);
    is_possible = is_possible && producer && producer->step == gradient.step;
    if (!is_possible) return;
    Tensor& output = CallAccess::outputs(direct)[producer->index];
    const bool is_placed = !shares_storage(output, piece);  // the piece is joined twice
    const std::optional<Tensor> place = is_placed ? std::nullopt : destination(output, piece, part);
    is_possible = place.has_value();
    if (place) output = *place;
  });
  if (!is_possible || !CallAccess::kernel(direct).strided) return;
  rewriter.replace({gradient.step, cat.step}, [&] { current_tracer()->add(direct); });
}

}  // namespace kiln::detail
