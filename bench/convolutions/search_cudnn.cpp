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
  std::vector<Descriptor> knobs;
  std::vector<cudnnBackendDescriptor_t> pointers(CUDNN_KNOB_TYPE_COUNTS);
  for (auto& pointer : pointers) pointer = knobs.emplace_back(CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR).get();
  const int64_t count = suggestion.configuration.read(CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, CUDNN_TYPE_BACKEND_DESCRIPTOR,
                                                      std::ssize(pointers), static_cast<void*>(pointers.data()));
  for (int64_t i = 0; i < count; ++i) {
    cudnnBackendKnobType_t type{};
    int64_t value = 0;
    knobs[i].read(CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, CUDNN_TYPE_KNOB_TYPE, 1, &type);
    knobs[i].read(CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, CUDNN_TYPE_INT64, 1, &value);
    identity.insert(identity.end(), {type, value});
  }
  return identity;
}

bool is_compiled_at_run_time(const Suggestion& suggestion) {
  std::array<cudnnBackendBehaviorNote_t, CUDNN_BEHAVIOR_NOTE_TYPE_COUNT> notes{};
  const int64_t count =
      suggestion.engine().read(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE, notes.size(), notes.data());
  return std::count(notes.begin(), notes.begin() + count, CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION) > 0;
}

/// Tensor cores, reduced precision of sums, FFT, not deterministic, Winograd, compiled at run time.
std::string letters_of(const Suggestion& suggestion) {
  std::string letters;
  for (const auto& [note, letter] : {std::pair{CUDNN_NUMERICAL_NOTE_TENSOR_CORE, 't'},
                                     {CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION, 'r'},
                                     {CUDNN_NUMERICAL_NOTE_FFT, 'f'},
                                     {CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC, 'n'},
                                     {CUDNN_NUMERICAL_NOTE_WINOGRAD, 'w'}}) {
    if (suggestion.has_note(note)) letters += letter;
  }
  return is_compiled_at_run_time(suggestion) ? letters + 'c' : letters;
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
      engines[known[identity]].name += concat(is_a ? 'A' : 'B', place++);
      accepted += is_acceptable ? 1 : 0;
    }
  }
  return engines;
}

}  // namespace bench
