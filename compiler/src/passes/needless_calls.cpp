// Calls that a replay need not run.
#include <algorithm>

#include "../formula/formula.h"
#include "kiln/detail/cat_pieces.h"
#include "passes.h"

namespace kiln::detail {
namespace {

/// A constant keeps its memory for the plan's life.
constexpr size_t most_constant_bytes = size_t{1} << 14;

using Key = std::vector<int64_t>;

void add_view(Key& key, const Tensor& view) {
  key.insert(key.end(), {static_cast<int64_t>(view.dtype()), impl_of(view).offset, view.rank()});
  for (int dim = 0; dim < view.rank(); ++dim) key.insert(key.end(), {view.size(dim), view.stride(dim)});
}

// Only a kernel that may fuse is known to depend on nothing but its operands and its attributes.
Key key_of_call(const Rewriter& rewriter, int step) {
  const Call& call = *rewriter.call(step);
  if (!CallAccess::kernel(call).may_fuse || CallAccess::writes_inputs(call)) return {};
  const std::span<const std::byte> attrs = CallAccess::take_apart(CallAccess::attrs(call)).second;
  Key key(Recording::words_for(attrs.size()));
  std::ranges::copy(attrs, reinterpret_cast<std::byte*>(key.data()));
  key.insert(key.end(), {reinterpret_cast<intptr_t>(&call.op()), call.device().is_cuda() ? call.device().index() : -1});
  add_view(key, call.output());
  for (const Tensor& input : call.inputs()) {
    key.push_back(input.defined() ? reinterpret_cast<intptr_t>(&storage_of(input)) : 0);
    if (!input.defined()) continue;
    key.push_back(rewriter.last_writer(step, input));
    add_view(key, input);
  }
  return key;
}

// Joins of the same runs are the same bytes in any shape.
Key key_of_cat(const Rewriter& rewriter, int step) {
  const Link cat = link_at(rewriter, step, "cat");
  if (!cat || cat->output().numel() == 0) return {};
  Key key = {static_cast<int64_t>(cat->output().dtype())};
  for_each_piece(*cat.call, [&](const Tensor& part, const Tensor& piece) {
    const bool is_run = part.is_contiguous() && piece.is_contiguous();
    key.insert(key.end(), {reinterpret_cast<intptr_t>(&storage_of(piece)), rewriter.last_writer(step, piece),
                           impl_of(piece).offset, impl_of(part).offset, piece.numel(), is_run ? 0 : piece.rank()});
    for (int dim = 0; !is_run && dim < piece.rank(); ++dim)
      key.insert(key.end(), {piece.size(dim), piece.stride(dim), part.stride(dim)});
  });
  return key;
}

/// Does once the calls that have the same key, which two may only if they write the same bytes. One with an empty key
/// stays.
void merge_repeats(Rewriter& rewriter, Key (*key_of)(const Rewriter&, int step)) {
  std::map<Key, std::pair<int, Tensor>> seen;  // the last step that was kept, and its output
  for (int step = 0; step < rewriter.size(); ++step) {
    const Call* const call = rewriter.call(step);
    if (call == nullptr || call->outputs().size() != 1 || !covers_storage(call->output())) continue;
    Key key = key_of(rewriter, step);
    if (key.empty()) continue;
    const Tensor output = call->output();
    const auto [earlier, is_first] = seen.try_emplace(std::move(key), step, output);
    if (is_first) continue;
    const auto& [made_at, made] = earlier->second;
    if (!rewriter.is_unchanged(made, made_at, step) || !rewriter.bypass(step, output, made))
      earlier->second = {step, output};
  }
}

/// The other operand of a sum of `zeros` and a tensor that is like the result; undefined for any other sum.
Tensor added_to(const Tensor& zeros, const Call& add) {
  for (size_t i = 0; i < 2; ++i) {
    const Tensor& other = add.inputs()[1 - i];
    if (!is_same_view(add.inputs()[i], zeros) || !other.defined() || shares_storage(other, zeros)) continue;
    if (other.shape() == add.output().shape() && other.dtype() == add.output().dtype()) return other;
  }
  return {};
}

/// Whether the copy's output is its input's storage again, byte for byte.
bool is_duplicate(const Tensor& from, const Tensor& to) {
  return is_same_layout(from, to) && covers_storage(from) && covers_storage(to) && !shares_storage(from, to);
}

/// Has the call that made `from`, for this copy alone, write `to` instead.
void write_in_place_of_copy(Rewriter& rewriter, int step, const Tensor& from, const Tensor& to) {
  if (storage_of(to).has_memory()) return;  // it is the user's, and a call that fails must not leave it half written
  const std::optional<Producer> made = rewriter.producer(step, from);
  if (!made || rewriter.only_reader(made->step, from) != step) return;
  if (rewriter.next_user(made->step - 1, to) != step) return;
  for (const Tensor& input : rewriter.call(made->step)->inputs()) {
    if (input.defined() && shares_storage(input, from)) return;
  }
  rewriter.remove(step);
  rewriter.redirect(made->step, from, to);
}

}  // namespace

// From the end, so that a call's death frees those before it.
void drop_dead_calls(Rewriter& rewriter) {
  for (int step = rewriter.size() - 1; step >= 0; --step) {
    const Call* const call = rewriter.call(step);
    const auto is_needed = [&](const Tensor& used, bool is_written) {
      return is_written && rewriter.is_needed(step, used);
    };
    if (call != nullptr && !any_use(*call, is_needed)) rewriter.remove(step);
  }
}

void merge_repeated_calls(Rewriter& rewriter) { merge_repeats(rewriter, key_of_call); }
void merge_repeated_cats(Rewriter& rewriter) { merge_repeats(rewriter, key_of_cat); }

// The copy that is left keeps the sign of a -0, which the sum would lose.
void drop_zeroing(Rewriter& rewriter, const Link& fill) {
  const Tensor zeros = fill->input(0);
  if (!fill.kernel().may_fuse || fill->attrs<FillAttrs>().value.as<double>() != 0 || !covers_storage(zeros)) return;
  const Link add = link_at(rewriter, rewriter.next_user(fill.step, zeros), "add");
  const Tensor addend = add ? added_to(zeros, *add.call) : Tensor();
  if (!addend.defined()) return;
  const Tensor total = add->output();
  const bool is_replaced = rewriter.replace({add.step}, [&] { total.copy_(addend); });
  if (is_replaced && !rewriter.is_needed(fill.step, zeros)) rewriter.remove(fill.step);
}

void drop_copy(Rewriter& rewriter, const Link& copy) {
  const Tensor from = copy->input(0), to = copy->output();
  if (is_duplicate(from, to) && !rewriter.bypass(copy.step, to, from))
    write_in_place_of_copy(rewriter, copy.step, from, to);
}

void fold_constants(Rewriter& rewriter) {
  std::unordered_set<const Storage*> constants;
  const auto is_constant = [&](const Formula::Node& node) {
    return node.kind == Formula::Node::Kind::functor ||
           (node.kind == Formula::Node::Kind::load && constants.contains(&storage_of(node.array.tensor)));
  };
  for (int step = 0; step < rewriter.size(); ++step) {
    const FormulaList own = rewriter.call(step) != nullptr ? formulas_of(*rewriter.call(step)) : FormulaList();
    if (own.size() != 1 || own[0].stores.size() != 1 || !std::ranges::all_of(own[0].nodes, is_constant)) continue;
    const Tensor& out = own[0].stores.front().array.tensor;
    if (out.nbytes() > most_constant_bytes || !covers_storage(out) || rewriter.is_visible(out)) continue;
    if (!rewriter.is_new_at(step, out) || !rewriter.is_left_alone(step, out)) continue;

    Call call = *rewriter.call(step);
    if (call.scratch_bytes() > 0 || call.outputs().size() > 1) continue;
    rewriter.make_permanent(out);
    CallAccess::launch(call, Stream::current(call.device()));
    rewriter.remove(step);
    constants.insert(&storage_of(out));
  }
}

}  // namespace kiln::detail
