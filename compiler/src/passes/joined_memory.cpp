// Joins and partings that need not copy, because the pieces can lie inside their whole.
#include <algorithm>

#include "../in_place.h"
#include "../memory_plan.h"
#include "kiln/detail/cat_pieces.h"
#include "kiln/detail/trace.h"
#include "kiln/ops/factory.h"
#include "passes.h"

namespace kiln::detail {
namespace {

/// A whole has its memory from the first use of any piece to the last, which for a larger one could raise the peak.
constexpr size_t most_whole_bytes = size_t{64} << 20;

bool is_aligned_run(const Tensor& part) {
  return part.numel() > 0 && part.is_contiguous() && is_aligned(part, plan_alignment);
}

class Inlayer {
 public:
  explicit Inlayer(Rewriter& rewriter) : rewriter_(rewriter) {}

  /// Nothing may write a piece or the whole after the cat. One piece may be a stranger, such as a recurrence's first
  /// state: copying that in takes the launch that the cat took.
  void try_cat(const Link& cat) {
    const Tensor whole = cat->output();
    if (!is_new_in_plan(cat.step, whole) || !rewriter_.is_left_alone(cat.step, whole) ||
        whole.nbytes() > most_whole_bytes)
      return;
    if (cat->inputs().size() <= 8 && has_elementwise_reader(cat.step, whole)) return;  // it can read the pieces
    std::vector<size_t> strangers;
    std::unordered_set<const Storage*> own;
    size_t count = 0;
    bool are_runs = true;
    for_each_piece(*cat.call, [&](const Tensor& part, const Tensor& piece) {
      are_runs = are_runs && is_aligned_run(part);
      const bool is_own = is_whole(piece) && !rewriter_.is_visible(piece) && rewriter_.is_left_alone(cat.step, piece) &&
                          !taken_.contains(&storage_of(piece)) && own.insert(&storage_of(piece)).second;
      if (!is_own) strangers.push_back(count);
      ++count;
    });
    if (!are_runs || count != cat->inputs().size() || strangers.size() > 1 || own.empty()) return;

    Call call = *cat.call;
    mark_in_place(call);
    if (strangers.empty()) {
      rewriter_.change(cat.step, call);
    } else {
      rewriter_.replace({cat.step}, [&] {
        Tensor& piece = CallAccess::inputs(call)[strangers[0]];
        piece = empty(piece.shape(), piece.options()).copy_(piece);
        current_tracer()->add(call);
      });
    }
    take(call);
  }

  /// The copies must be all that reads the whole, and share it out, so that each piece may then be written.
  void try_copies(const Link& first) {
    const Tensor source = first->input(0);
    const std::optional<Producer> made = rewriter_.producer(first.step, source);
    if (!made || rewriter_.next_user(made->step, source) != first.step || covers_storage(source)) return;
    if (rewriter_.is_visible(source) || !rewriter_.is_left_alone(made->step, source) ||
        taken_.contains(&storage_of(source)))
      return;
    std::map<int64_t, Link> by_offset;
    for (const int reader : rewriter_.readers(made->step, source)) {
      const Link copy = link_at(rewriter_, reader, "copy");
      if (!copy || !copy->input(0).is_contiguous() || copy->input(0).dtype() != source.dtype()) return;
      if (!by_offset.emplace(impl_of(copy->input(0)).offset, copy).second) return;
    }
    int64_t end = 0;
    for (const auto& [offset, copy] : by_offset) {
      if (offset != end) return;
      end += copy->input(0).numel();
    }
    if (end * size_of(source.dtype()) != storage_of(source).bytes()) return;

    for (const auto& [offset, copy] : by_offset) {
      const Tensor &part = copy->input(0), &piece = copy->output();
      if (!is_aligned_run(part) || !is_whole(piece) || !is_new_in_plan(copy.step, piece)) continue;
      if (piece.shape() != part.shape() || piece.dtype() != part.dtype() || piece.device() != part.device()) continue;
      Call call = *copy.call;
      mark_in_place(call);
      take(call);
      rewriter_.change(copy.step, call);
    }
  }

 private:
  bool is_new_in_plan(int step, const Tensor& tensor) const {
    return covers_storage(tensor) && !storage_of(tensor).has_memory() && rewriter_.is_new_at(step, tensor);
  }

  bool has_elementwise_reader(int step, const Tensor& tensor) const {
    return std::ranges::any_of(rewriter_.readers(step, tensor), [&](int reader) {
      return rewriter_.call(reader) != nullptr && rewriter_.call(reader)->op().record().elementwise;
    });
  }

  void take(const Call& call) {
    for (const Inlay& inlay : inlays_of(call)) taken_.insert({inlay.piece, inlay.whole});
  }

  Rewriter& rewriter_;
  std::unordered_set<const Storage*> taken_;  // each is a piece or a whole, and is so only once
};

}  // namespace

void lay_pieces_in_place(Rewriter& rewriter) {
  Inlayer inlayer(rewriter);
  for (int step = 0; step < rewriter.size(); ++step) {
    if (const Link cat = link_at(rewriter, step, "cat")) {
      inlayer.try_cat(cat);
    } else if (const Link copy = link_at(rewriter, step, "copy")) {
      inlayer.try_copies(copy);
    }
  }
}

}  // namespace kiln::detail
