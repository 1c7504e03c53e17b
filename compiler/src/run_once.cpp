// Runs a recording that gets no plan.
#include <unordered_map>
#include <unordered_set>

#include "executor.h"
#include "kiln/detail/trace.h"

namespace kiln::detail {

void run_once(const Recording& recording, Writes writes) {
  const Binding& binding = recording.binding;
  Program program = make_program(recording, Variables::none(binding));
  std::unordered_map<const Storage*, size_t> last_use;  // of the temporaries
  for (const auto& storage : program.temporaries) last_use.emplace(storage.get(), 0);
  for (size_t i = 0; i < program.calls.size(); ++i) {
    for_each_use(program.calls[i], [&](const Tensor& tensor, bool /*is_written*/) {
      if (const auto use = last_use.find(&storage_of(tensor)); use != last_use.end()) use->second = i;
    });
  }
  for (const Program::Output& output : program.outputs) last_use[&storage_of(output.bytes)] = program.calls.size();
  for (const Input& input : binding.inputs) input.storage->record_use(Stream::current(input.storage->device()));

  const RandomState random = take_draws(writes == Writes::run ? program.draws : 0);
  for (size_t i = 0; i < program.words.size(); ++i) {
    storage_of(program.words[i]).allocate();
    write_word(program.words[i], program.value_of_word(i, binding, random));
  }

  std::unordered_set<const Storage*> spoilt;  // what a skipped call would have written
  ObservedLaunches observed;
  for (size_t i = 0; i < program.calls.size(); ++i) {
    Call& call = program.calls[i];
    // An optimizer's calls take all their memory first, so that it steps all the weights or none.
    const auto is_update = [&](size_t j) {
      return j < program.calls.size() && program.origins[j].phase == Phase::update;
    };
    for (size_t j = i; writes == Writes::run && (i == 0 || !is_update(i - 1)) && is_update(j); ++j)
      for_each_use(program.calls[j], [](const Tensor& tensor, bool /*is_written*/) { storage_of(tensor).allocate(); });
    const bool is_skipped =
        writes == Writes::skip && any_use(call, [&](const Tensor& tensor, bool is_written) {
          return spoilt.contains(&storage_of(tensor)) || (is_written && !last_use.contains(&storage_of(tensor)));
        });
    for_each_use(call, [&](const Tensor& tensor, bool is_written) {
      if (!is_skipped) return storage_of(tensor).allocate();
      if (is_written) spoilt.insert(&storage_of(tensor));
    });
    const auto launch = [&] { launch_alone(call); };
    if (!is_skipped) is_observed() ? observed.launch(call, program.origins[i], launch) : launch();
    for_each_use(call, [&](const Tensor& tensor, bool /*is_written*/) {
      const auto use = last_use.find(&storage_of(tensor));
      if (use != last_use.end() && use->second == i) storage_of(tensor).drop_memory();
    });
  }
  for (size_t i = 0; i < program.outputs.size(); ++i) {
    Storage& values = storage_of(program.outputs[i].bytes);
    if (spoilt.contains(&values)) continue;
    values.allocate();  // no call uses an `empty` that the step keeps
    binding.outputs[i]->swap_memory(values);
  }
}

}  // namespace kiln::detail
