#include "src/text.h"

#include "support/support.h"

namespace kiln::test {
namespace {

TEST(Utf8, ExcludesWhatUnicodeRulesOut) {
  const std::string valid = "a\u00E9\u732B\U0010FFFF";
  // A stray byte, a cut character, a needlessly long one, a surrogate, and two codes past the last.
  for (const char* bad : {"\x80", "\xe2\x82", "\xc0\xaf", "\xed\xa0\x80", "\xf4\x90\x80\x80", "\xf8\x88\x80\x80\x80"}) {
    EXPECT_FALSE(detail::is_utf8(valid + bad + "z"));
    EXPECT_FALSE(detail::is_utf8(valid + bad));
  }
  EXPECT_TRUE(detail::is_utf8(std::string(100'000, 'a') + valid));
}

TEST(Utf8, AnExcerptKeepsCharactersWhole) {
  const std::string start(98, 'a');
  EXPECT_EQ(detail::excerpt(start + "\u00E9"), '"' + start + "\u00E9\"");
  EXPECT_EQ(detail::excerpt(start + "\u732B"), '"' + start + "...\"");
  EXPECT_EQ(detail::excerpt("\u00E9\n\xff"), "\"\u00E9\\n\uFFFD\"");
}

}  // namespace
}  // namespace kiln::test
