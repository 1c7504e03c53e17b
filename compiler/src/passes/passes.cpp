#include "passes.h"

#include "../region/region.h"
#include "formulas.h"

namespace kiln::detail {
namespace {

/// A rewrite that is tried on each call of an op.
struct Pattern {
  std::string_view op = {};
  void (*rewrite)(Rewriter&, const Link&) = nullptr;
};

/// One sweep through the calls with one or two patterns, or else a function of the whole program.
struct Pass {
  Pattern first = {}, second = {};
  void (*whole)(Rewriter&) = nullptr;

  void run(Rewriter& rewriter) const {
    if (whole != nullptr) return whole(rewriter);
    for (int step = 0; step < rewriter.size(); ++step) {
      for (const Pattern& pattern : {first, second}) {
        if (const Link link = link_at(rewriter, step, pattern.op)) pattern.rewrite(rewriter, link);
      }
    }
  }
};

// These make the step simpler for all the others.
constexpr Pass first_passes[] = {
    {.whole = drop_dead_calls},
    {{"softmax", fuse_written_attention}, {"add", join_slice_gradients}},
    {.whole = drop_dead_calls},
    {{"copy", drop_copy_after_attention}},
    {{"attention", share_repeated_heads}, {"attention_grad", share_repeated_heads}},
    {{"conv2d", multiply_patches}, {"conv2d_weight_grad", multiply_patches}},
    {{"gather", read_index_unrepeated}, {"scatter_add", read_index_unrepeated}},
    {.whole = merge_repeated_calls},
};

constexpr Pass later_passes[] = {
    {.whole = merge_products},
    {.whole = merge_repeated_cats},
    {.whole = drop_dead_calls},
    // Patterns of particular ops.
    {{"index_add", choose_base_of_index_add}},
    {{"index_add", fold_terms_into_index_add}, {"sum", fold_selections_into_sum}},
    {{"cat", join_attention_grads}},
    {{"max_pool2d", pool_before_monotonic}},
    {{"conv2d", split_off_bias}, {"matmul", write_out_vector_products}},
    {{"sum", sum_before_unpooling}},
    {{"cross_entropy", split_large_loss}},
    // What they leave.
    {.whole = drop_dead_calls},
    {{"fill", drop_zeroing}},
    {{"copy", drop_copy}},
    {.whole = fold_constants},
    {{"clip_norm", clip_in_update}},
    {.whole = cast_in_update},
    {.whole = recompute_activations},
    {.whole = lay_pieces_in_place},
};

/// Returns why the regions have no kernels, in which case the program is of no use; or nothing.
std::string rewrite(Program& program, bool has_regions) {
  const auto run = [](const Pass& pass, Rewriter& rewriter) { pass.run(rewriter); };
  run_in_turn(program, first_passes, run);
  if (has_regions) fuse_regions(program);
  run_in_turn(program, later_passes, run);
  RegionKernels kernels(program.calls);
  fuse(program, KernelLoader());
  start_calls_early(program);
  return kernels.load();
}

}  // namespace

Program rewritten_program(const Recording& recording, const Variables& variables, bool has_regions) {
  Program program = make_program(recording, variables);
  const std::string failure = are_values_observed() ? "" : rewrite(program, has_regions);
  if (failure.empty()) return program;
  program = make_program(recording, variables);
  rewrite(program, false);
  program.notes.push_back("not fused: products with their neighbours, because a generated kernel failed: " +
                          gist_of(failure));
  return program;
}

}  // namespace kiln::detail
