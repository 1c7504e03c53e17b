#include "formulas.h"
#include "kiln/kernel/require.h"

namespace kiln::detail {
namespace {

/// The line of NVRTC's log that names its first error, or else the first line.
std::string gist_of(const std::string& reason) {
  const size_t error = reason.find("error:");
  const size_t begin = error == std::string::npos ? 0 : reason.rfind('\n', error) + 1;
  return reason.substr(begin, reason.find('\n', begin) - begin);
}

/// Adds the ops of these fusions whose functors NVRTC cannot compile. Returns whether there were any.
bool refuse_culprits(const std::vector<FusionFailure>& failed, std::set<const Op*>& refused, Program& program) {
  const size_t before = refused.size();
  for (const FusionFailure& failure : failed) {
    for (const Formula& formula : failure.fusion->formulas) {
      for (const Formula::Node& node : formula.nodes) {
        if (node.op == nullptr || refused.contains(node.op)) continue;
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

}  // namespace

// Kernels are compiled last, all at once. A functor with a precompiled kernel may use names that NVRTC cannot see:
// then the work is done again without it.
void fuse_elementwise(Program& program, const KernelLoader& loader) {
  const std::vector<Call> calls = program.calls;
  const std::vector<Origin> origins = program.origins;
  std::set<const Op*> refused;
  std::vector<FusionFailure> failed;
  std::vector<std::shared_ptr<Fusion>> fusions;
  do {
    Rewriter rewriter(program);
    Formulas formulas(rewriter, refused, loader);
    fuse_chains(rewriter, formulas);
    fuse_siblings(rewriter, formulas);
    fold_column_sums(rewriter, formulas);
    batch_casts(rewriter, formulas);
    batch_counters(rewriter, formulas);
    std::move(rewriter).finish();
    fusions = formulas.fusions();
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
