// fuzz TARGET [libFuzzer's flags] [FILE...]
// Runs one target, and keeps its corpus and findings in the folder fuzz-TARGET. With files, it runs just those.
// Without arguments, it lists the targets.
#include <algorithm>
#include <iomanip>
#include <iostream>

#include "target.h"

namespace kiln::test::fuzz {
namespace {

const Target* chosen = nullptr;

void write_dictionary(const std::string& path) {
  std::ofstream file(path);
  for (const std::string& word : chosen->words()) {
    file << '"' << std::hex << std::setfill('0');
    for (const char byte : word) file << "\\x" << std::setw(2) << int{static_cast<uint8_t>(byte)};
    file << "\"\n";
  }
}

// The user's flags come last, and so overrule these.
Texts prepare(const Texts& given) {
  const auto found =
      std::ranges::find_if(targets, [&](const Target* t) { return given.size() > 1 && t->name == given[1]; });
  if (found == targets.end()) {
    for (const Target* target : targets) std::cout << target->name << '\n';
    std::exit(given.size() > 1 ? 2 : 0);  // NOLINT(concurrency-mt-unsafe): there is one thread
  }
  chosen = *found;
  const std::string folder = "fuzz-" + given[1] + '/', corpus = folder + "corpus/";
  Texts arguments{given[0],        "-timeout=10",     "-malloc_limit_mb=64",
                  "-max_len=8192", "-len_control=10", "-artifact_prefix=" + folder};
  if (std::all_of(given.begin() + 2, given.end(), [](const std::string& word) { return word.starts_with('-'); })) {
    std::filesystem::create_directories(corpus);
    int number = 0;
    for (const std::string& seed : chosen->seeds())
      std::ofstream(corpus + "seed-" + std::to_string(++number), std::ios::binary) << seed;
    write_dictionary(folder + "dictionary");
    arguments.insert(arguments.end(), {"-dict=" + folder + "dictionary", corpus});
  }
  arguments.insert(arguments.end(), given.begin() + 2, given.end());
  return arguments;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, concurrency-mt-unsafe): libFuzzer's names, and there is one thread
extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  setenv("KILN_NO_CACHE", "1", 1);  // so that each tensor has its own allocation, which the sanitizer watches
  set_num_threads(1);
  static Texts arguments = prepare({*argv, *argv + *argc});
  static std::vector<char*> pointers(arguments.size() + 1);
  std::ranges::transform(arguments, pointers.begin(), [](std::string& argument) { return argument.data(); });
  *argc = static_cast<int>(arguments.size());
  *argv = pointers.data();
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  chosen->run({data, data + size});
  return 0;
}
// NOLINTEND(readability-identifier-naming, concurrency-mt-unsafe)

}  // namespace kiln::test::fuzz
