#include <map>

#include "convolutions/search.h"

namespace bench {
namespace {

using namespace kiln::detail::conv::cudnn;
using kiln::detail::concat;

/// The engine's number, and then each setting with its value.
std::vector<int64_t> identity_of(const Suggestion& suggestion) {
  std::vector<int64_t> identity(1);
  suggestion.engine().read(CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, 1, identity.data());
  for (const auto& [knob, value] : suggestion.knobs()) identity.insert(identity.end(), {knob, value});
  return identity;
}

/// Tensor cores, reduced precision of sums, FFT, not deterministic, noted as Winograd, compiled at run time.
std::string letters_of(const Suggestion& suggestion) {
  std::string letters;
  for (const auto& [note, letter] : {std::pair{CUDNN_NUMERICAL_NOTE_TENSOR_CORE, 't'},
                                     {CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION, 'r'},
                                     {CUDNN_NUMERICAL_NOTE_FFT, 'f'},
                                     {CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC, 'n'},
                                     {CUDNN_NUMERICAL_NOTE_WINOGRAD, 'w'}}) {
    if (suggestion.has_note(note)) letters += letter;
  }
  return suggestion.is_compiled_at_run_time() ? letters + 'c' : letters;
}

}  // namespace

std::vector<Engine> engines_to_search(kiln::Device device, const CudnnProblem& problem) {
  std::vector<Engine> engines;
  std::map<std::vector<int64_t>, size_t> known;
  for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_INSTANT, CUDNN_HEUR_MODE_B}) {
    const bool is_a = mode == CUDNN_HEUR_MODE_INSTANT;
    int place = 0, accepted = 0;
    for (const Suggestion& suggestion : suggestions(device, problem, mode)) {
      const bool has_enough = place >= (is_a ? 10 : 3);
      if (has_enough && accepted >= 3) break;
      const bool is_acceptable = suggestion.is_acceptable(problem);
      if (!suggestion.keeps_dtype(problem) || (has_enough && !is_acceptable)) continue;
      const std::vector<int64_t> identity = identity_of(suggestion);
      if (!known.contains(identity)) {
        const std::optional<CudnnPlan> plan = make_plan(device, suggestion);
        if (!plan) continue;
        known[identity] = engines.size();
        engines.push_back({concat('#', identity[0], letters_of(suggestion)),
                           !suggestion.has_note(CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC), *plan});
      }
      Engine& engine = engines[known[identity]];
      engine.name += concat(is_a ? 'A' : 'B', place++);
      if (is_acceptable && accepted < (suggestion.is_compiled_at_run_time() ? 1 : 3))
        engine.work = work_of(problem.layer, suggestion, engine.plan.workspace_bytes);
      accepted += is_acceptable ? 1 : 0;
    }
  }
  return engines;
}

}  // namespace bench
