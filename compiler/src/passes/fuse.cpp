#include <algorithm>

#include "../formula/tiling.h"
#include "formulas.h"
#include "kiln/kernel/require.h"
#include "passes.h"

namespace kiln::detail {
namespace {

/// Adds the ops of these fusions whose functors NVRTC cannot compile. Returns whether there were any.
bool refuse_culprits(const std::vector<FusionFailure>& failed, std::set<const Op*>& refused, Program& program) {
  const size_t before = refused.size();
  std::set<const Op*> tried = refused;
  for (const FusionFailure& failure : failed) {
    for (const Formula& formula : failure.fusion->formulas) {
      for (const Formula::Node& node : formula.nodes) {
        if (node.op == nullptr || !tried.insert(node.op).second) continue;
        const std::string reason = KernelLoader::why_functor_fails(*node.op);
        if (reason.empty()) continue;
        refused.insert(node.op);
        program.notes.push_back(
            concat("not fused: ", node.op->name(), ", whose functor does not compile: ", gist_of(reason)));
      }
    }
  }
  return refused.size() > before;
}

/// On a GPU, a large call on its own is quicker as generated code if it transposes, or takes totals.
void generate_lone_calls(Rewriter& rewriter, Formulas& formulas) {
  constexpr int64_t large = int64_t{1} << 20;
  for (int step = 0; step < rewriter.size(); ++step) {
    const Call* const call = rewriter.call(step);
    if (call == nullptr || !call->device().is_cuda() || fusion_of(*call) != nullptr) continue;
    FormulaList own = formulas.at(rewriter, step);
    if (own.size() != 1 || own.front().count() < large || own.front().nodes.size() == 1) continue;
    const Matrix matrix = matrix_of(own.front());
    if (matrix.transposes ||
        (!matrix.holds_rows && has_totals(own.front(), matrix) && !own.front().stands_for_a_lookup))
      formulas.fuse(rewriter, {step}, std::move(own));
  }
}

/// On a GPU, has a large formula read, in place of each scattered array, a copy in its own order.
void gather_scattered_loads(Rewriter& rewriter, Formulas& formulas) {
  constexpr int64_t large = int64_t{1} << 21;
  for (int step = 0; step < rewriter.size(); ++step) {
    FormulaList own = formulas.at(rewriter, step);
    if (own.size() != 1 || !own.front().device.is_cuda() || own.front().count() < large) continue;
    Formula& formula = own.front();
    std::vector<Formula::Array*> scattered;
    for (Formula::Node& node : formula.nodes) {
      if (node.kind == Formula::Node::Kind::load && is_scattered(formula, node.array)) scattered.push_back(&node.array);
    }
    if (scattered.empty()) continue;
    rewriter.replace({step}, [&] {
      for (Formula::Array* array : scattered) *array = formula.array_of(formula.view_of(*array).contiguous());
      formulas.call(std::move(own));
    });
  }
}

/// Gives each fused launch whose totals take several parts a second one, which adds those up.
void split_launches(Rewriter& rewriter, Formulas& formulas) {
  for (int step = 0; step < rewriter.size(); ++step) {
    const Fusion* const fusion = rewriter.call(step) != nullptr ? fusion_of(*rewriter.call(step)) : nullptr;
    if (fusion == nullptr || std::ranges::none_of(fusion->formulas, needs_splitting)) continue;
    const bool is_replaced = rewriter.replace({step}, [&] {
      for (FormulaList launch = fusion->formulas; !launch.empty();) {
        FormulaList later;
        for (Formula& formula : launch) std::ranges::move(split_totals(formula), std::back_inserter(later));
        formulas.call(std::exchange(launch, std::move(later)));
      }
    });
    require(is_replaced, "a formula's parts must write all that it wrote");
  }
}

/// A product writes f32 itself only where no neighbour has taken the cast in, since 16 bits are half the traffic.
void widen_products(Rewriter& rewriter, Formulas& /*formulas*/) {
  for (int step = 0; step < rewriter.size(); ++step) {
    if (const Link cast = link_at(rewriter, step, "copy")) widen_product(rewriter, cast);
  }
}

/// A second pass over a large tensor starts where the first has ended, and finds that end still in the cache.
void choose_directions(const std::vector<Call>& calls, const std::vector<std::shared_ptr<Fusion>>& fusions) {
  constexpr size_t most_calls_apart = 4, large = size_t{8} << 20;
  auto fusion = fusions.begin();
  for (size_t i = 0; i < calls.size(); ++i) {
    if (fusion_of(calls[i]) == nullptr) continue;
    bool is_second = false;
    for (size_t earlier = i - std::min(i, most_calls_apart); earlier < i; ++earlier) {
      const Call& other = calls[earlier];
      const auto is_read = [&](const Tensor& input) {
        return input.defined() && input.nbytes() >= large && uses_storage(calls[i], input);
      };
      bool writes_much = false;
      for_each_use(
          other, [&](const Tensor& tensor, bool is_written) { writes_much |= is_written && tensor.nbytes() >= large; });
      is_second = !writes_much && (is_second || std::ranges::any_of(other.inputs(), is_read));
    }
    for (Formula& formula : (*fusion++)->formulas) formula.runs_backwards = !is_second;
  }
}

// Computing a value again can let more launches join, and so can the sums of a total's parts.
constexpr void (*stages[])(Rewriter&, Formulas&) = {
    expand_channel_norms,
    [](Rewriter& rewriter, Formulas& /*formulas*/) { drop_dead_calls(rewriter); },
    take_side_sums,
    expand_pooling,
    join_formulas,
    recompute_values,
    expand_unpooling,
    join_formulas,
    recompute_values,
    take_held_readers,
    gather_scattered_loads,
    generate_lone_calls,
    split_launches,
    join_formulas,
    split_launches,
    take_epilogues,
    take_loads,
    widen_products,
    batch_formulas,
};

}  // namespace

std::string gist_of(const std::string& reason) {
  const size_t error = reason.find("error:");
  const size_t begin = error == std::string::npos ? 0 : reason.rfind('\n', error) + 1;
  return reason.substr(begin, reason.find('\n', begin) - begin);
}

// Kernels are compiled last, all at once. A functor with a precompiled kernel may use names that NVRTC cannot see:
// then the work is done again without it.
void fuse(Program& program, const KernelLoader& loader) {
  const std::vector<Call> calls = program.calls;
  const std::vector<Origin> origins = program.origins;
  std::set<const Op*> refused;
  std::vector<FusionFailure> failed;
  std::vector<std::shared_ptr<Fusion>> fusions;
  do {
    Formulas formulas(refused, loader);
    run_in_turn(program, stages, [&](const auto& stage, Rewriter& rewriter) { stage(rewriter, formulas); });
    fusions = formulas.fusions_in(program);
    choose_directions(program.calls, fusions);
    failed = loader.load(fusions);
    if (failed.empty()) {
      program.attachments.insert(program.attachments.end(), fusions.begin(), fusions.end());
      if (!formulas.why_unavailable().empty())
        program.notes.push_back("not fused: elementwise ops and casts, because " + formulas.why_unavailable());
      return;
    }
    program.calls = calls;
    program.origins = origins;
  } while (refuse_culprits(failed, refused, program));
  program.notes.push_back("not fused: elementwise ops and casts, because a generated kernel failed: " +
                          gist_of(failed.front().reason));
}

}  // namespace kiln::detail
