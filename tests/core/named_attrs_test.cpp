#include "kiln/kernel/named_attrs.h"

#include <gtest/gtest.h>

#include "kiln/detail/registry.h"

namespace kiln {
namespace {

enum class Mode : uint8_t { plain, fancy };

struct Settings {
  float rate = 0.5F;
  int16_t count = 7;
  uint64_t seed = 1;
  bool flag = false;
  Mode mode = Mode::plain;
};

Settings settings(const AttrValues& values) {
  static const Op& op = name_attrs<Settings>({{"rate", &Settings::rate},
                                              {"count", &Settings::count},
                                              {"seed", &Settings::seed},
                                              {"flag", &Settings::flag},
                                              {"mode", &Settings::mode}},
                                             detail::unregistered_op("settings"));
  return make_attrs(op, values).as<Settings>();
}

TEST(NamedAttrs, SetsWhatIsGivenAndKeepsTheDefaults) {
  const Settings made = settings({{"rate", 2}, {"seed", INT64_MAX}, {"flag", true}, {"mode", 1}});
  EXPECT_EQ(made.rate, 2);
  EXPECT_EQ(made.count, 7);
  EXPECT_EQ(made.seed, uint64_t{INT64_MAX});
  EXPECT_TRUE(made.flag);
  EXPECT_EQ(made.mode, Mode::fancy);
  EXPECT_EQ(settings({{"count", -32768}}).count, -32768);
}

TEST(NamedAttrs, RefusesWhatAMemberCannotHold) {
  const AttrValues bad = {{"count", 1.5}, {"count", 32768}, {"seed", -1}, {"flag", 2}, {"mode", 256}, {"other", 0}};
  for (const auto& value : bad) EXPECT_THROW(settings({value}), Error) << value.first;
}

}  // namespace
}  // namespace kiln
