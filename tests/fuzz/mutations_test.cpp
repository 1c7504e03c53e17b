#include <random>

#include "target.h"

namespace kiln::test::fuzz {
namespace {

// Most changes keep the length, since most formats state it.
std::string mutated(std::string input, const Texts& words, std::mt19937& random) {
  const size_t at = random() % input.size();
  const std::string& word = words[random() % words.size()];
  switch (random() % 6) {
    case 0: return input.insert(at, word);
    case 1: return input.erase(at, 1 + random() % 8);
    case 2: return input.replace(at, word.size(), word);
    case 3: return input.replace(at, 1, 1, input[random() % input.size()]);
    default: return input.replace(at, 1, 1, static_cast<char>(random()));
  }
}

class Fuzz : public ::testing::TestWithParam<const Target*> {};
INSTANTIATE_TEST_SUITE_P(, Fuzz, ::testing::ValuesIn(targets), [](const auto& row) { return row.param->name; });

TEST_P(Fuzz, AcceptsItsSeedsAndSurvivesTheirMutations) {
  const Target& target = *GetParam();
  const Texts seeds = target.seeds(), words = target.words();
  for (const std::string& seed : seeds) EXPECT_TRUE(target.run(seed)) << ::testing::PrintToString(seed);
  std::mt19937 random(1);
  for (int i = 0; i < case_count(200, 20000); ++i) {
    const std::string input = mutated(seeds[random() % seeds.size()], words, random);
    ASSERT_NO_THROW(target.run(input)) << ::testing::PrintToString(input);
  }
}

}  // namespace
}  // namespace kiln::test::fuzz
