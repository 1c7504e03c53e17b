// The three jobs of sanitize.sh. A *kernel* here is either one of an op's or a `__global__` function, and a case is
// written as its group, a tab and its name.
#include <kiln/kernel/require.h>
#include <kiln/kiln.h>

#include <algorithm>
#include <iostream>
#include <map>

#include "cases.h"
#include "launches.h"

namespace kiln::test {
namespace {

constexpr const char* usage = R"(Usage: gpu_kernels list          print every kernel
       gpu_kernels choose I N    run every Nth group from the Ith, and print the cases that launch something new
       gpu_kernels run [--skip-libraries]
                                 run the cases on the standard input, and print the kernels that they launch
)";

struct Launched {
  std::set<LaunchKind> launches;
  std::set<std::string> kernels;
};

Launched run_case(const CaseGroup& group, const Case& one, Skipped skipped) {
  skip_launches(skipped);
  take_launches();
  const KernelLog log;
  try {
    one.run();
    if (skipped != Skipped::all) synchronize();
  } catch (const Error& error) {
    if (one.kind != Case::Kind::derived) fail(group.name, ": ", one.name, ": ", error.what());
  }
  Launched launched{take_launches(), {}};
  for (const LaunchKind& launch : launched.launches) launched.kernels.insert(function_name(launch.instance));
  for (const KernelLog::Entry& entry : log.entries()) {
    if (entry.device.is_cuda()) launched.kernels.insert(entry.op + ' ' + entry.kernel);
  }
  return launched;
}

void list_kernels(const std::vector<CaseGroup>& groups) {
  std::set<std::string> kernels = all_function_names();
  for (const CaseGroup& group : groups) kernels.insert(group.kernels.begin(), group.kernels.end());
  for (const std::string& kernel : kernels) std::cout << kernel << '\n';
}

/// There are thousands of cases, so they only seem to launch, unless a graph must capture them. Each group
/// starts afresh, so the choice does not depend on how the groups are shared out.
void choose_cases(const CaseGroup& group) {
  Launched seen;
  group.visit_each([&](const Case& one) {
    const bool is_generated = one.kind == Case::Kind::generated;
    const size_t before = seen.launches.size() + seen.kernels.size();
    Launched launched = run_case(group, one, is_generated ? Skipped::none : Skipped::all);
    seen.launches.merge(launched.launches);
    seen.kernels.merge(launched.kernels);
    if (is_generated || seen.launches.size() + seen.kernels.size() > before)
      std::cout << group.name << '\t' << one.name << '\n';
  });
}

void run_cases(const std::vector<CaseGroup>& groups, Skipped skipped) {
  std::map<std::string, std::set<std::string>> wanted;
  for (std::string group, name; std::getline(std::cin, group, '\t') && std::getline(std::cin, name);)
    wanted[group].insert(name);
  for (const CaseGroup& group : groups) {
    if (!wanted.contains(group.name)) continue;
    group.visit_each([&](const Case& one) {
      if (!wanted[group.name].contains(one.name)) return;
      std::cout << "case " << group.name << ": " << one.name << '\n' << std::flush;  // before a sanitizer's report
      for (const std::string& kernel : run_case(group, one, skipped).kernels)
        std::cout << "launched " << kernel << '\n';
    });
  }
}

bool run_job(const std::vector<std::string>& words) {
  std::vector<CaseGroup> groups = step_cases();
  std::ranges::move(layer_cases(), std::back_inserter(groups));
  std::ranges::move(sample_cases(), std::back_inserter(groups));
  if (words == std::vector<std::string>{"list"}) {
    list_kernels(groups);
  } else if (words.size() == 3 && words[0] == "choose") {
    const size_t count = std::max(std::stoi(words[2]), 1);
    for (size_t i = std::stoul(words[1]); i < groups.size(); i += count) choose_cases(groups[i]);
  } else if (words == std::vector<std::string>{"run"}) {
    run_cases(groups, Skipped::none);
  } else if (words == std::vector<std::string>{"run", "--skip-libraries"}) {
    run_cases(groups, Skipped::libraries);
  } else {
    return false;
  }
  return true;
}

}  // namespace
}  // namespace kiln::test

int main(int argc, char** argv) {
  try {
    if (kiln::test::run_job({argv + 1, argv + argc})) return 0;
    std::cerr << kiln::test::usage;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
  }
  return 1;
}
