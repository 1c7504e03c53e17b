// Every lesson's program: checks the steps that were linked into it, and prints their tables.
#include <algorithm>
#include <iostream>
#include <set>

#include "../../common/program.h"
#include "harness/checks.h"
#include "harness/registry.h"
#include "harness/tables.h"
#include "kiln/kernel/require.h"

namespace lesson {
namespace {

int teach(const Lesson& lesson) {
  const std::string place = build().is_simulated ? "in the simulator" : "on " + device().hardware_name();
  std::cout << lesson.title << (build().is_exercise ? ": the exercise, " : ", ") << place << '\n' << std::flush;
  kiln::require(!all_steps().empty(), "the program has no steps: its .cu file should define a `Steps`");

  Failures failures;
  int checked = 0;
  for (const Step& step : all_steps()) {
    if (step.run == nullptr) continue;
    std::string text = check_step(lesson, step);
    if (step.is_broken) {
      std::cout << "\n\"" << step.name << "\" is wrong on purpose. The report:\n" << text << "\n\n";
      text = text.empty() ? "the checks should have found its fault" : "";
    } else {
      ++checked;
    }
    if (!text.empty()) failures[&step] = std::move(text);
  }
  // A fault on a GPU spoils all later work there, and would hide its own report.
  if (failures.empty() || build().is_simulated) {
    std::set<const Step*> shown;
    for (const Table& table : lesson.tables) {
      for (const Step* step : print_table(lesson, table, failures)) shown.insert(step);
    }
    for (const Step& step : all_steps()) {
      if (!shown.contains(&step)) failures.emplace(&step, "it accepts the call of no table, so it was not measured");
    }
  }

  for (const auto& [step, text] : failures)
    std::cout << "\nFAILED: \"" << step->name << "\" of " << step->op << '\n' << text << '\n';
  if (!failures.empty()) {
    if (build().is_exercise && !lesson.hint.empty()) std::cout << "\nHint: " << lesson.hint << '\n';
    if (!build().is_simulated) std::cout << "\nWith --simulator, a wrong access is traced to its thread and block.\n";
    return 1;
  }
  std::cout << '\n' << checked << (checked == 1 ? " kernel" : " kernels") << " passed check_op.\n";
  if (build().is_exercise) std::cout << "The exercise is solved.\n";
  if (!build().is_exercise && lesson.finale) lesson.finale(device());
  return 0;
}

}  // namespace
}  // namespace lesson

int main(int argc, char** argv) {
  return example::exit_status([&] {
    const std::vector<std::string> words(argv + 1, argv + argc);
    kiln::require(words.empty() || words[0] == "--once", "usage: ", argv[0], " [--once [STEP...]]");
    if (!lesson::build().is_simulated && kiln::cuda_device_count() == 0) {
      std::cerr << "This program needs a GPU. The one without \"_gpu\" in its name runs in the simulator.\n";
      return 77;  // which tests take for "skipped"
    }
    kiln::set_allow_tf32(false);
    if (lesson::build().is_simulated) kiln::set_num_threads(1);  // the references are small
    if (words.empty()) return lesson::teach(lesson::describe());
    lesson::run_once(lesson::describe(), {words.begin() + 1, words.end()});
    return 0;
  });
}
