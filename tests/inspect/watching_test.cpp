#include <algorithm>
#include <cfloat>
#include <cmath>
#include <sstream>

#include "kiln/plot.h"
#include "kiln/progress_bar.h"
#include "support/support.h"

namespace kiln::test {
namespace {

bool shows(const std::string& text, std::string_view part) { return text.find(part) != std::string::npos; }

TEST(LinePlot, HasRoundTicksAndEscapedText) {
  const std::string svg = to_svg({"a <b> & c", "step", "loss", {{0, 2.5}, {250, NAN}, {500, 0}}});
  EXPECT_TRUE(shows(svg, ">a &lt;b&gt; &amp; c<"));
  for (const char* tick : {">100<", ">500<", ">0.5<", ">2.5<"}) EXPECT_TRUE(shows(svg, tick)) << tick;
  EXPECT_TRUE(shows(svg, "points='70,50 690,380 '"));  // from corner to corner
  EXPECT_FALSE(shows(to_svg({}), "nan"));
  EXPECT_THROW(save_svg(::testing::TempDir(), {}), Error);
}

TEST(ProgressBar, IsOneLineOnATerminalAndTenElsewhere) {
  for (const bool as_bar : {false, true}) {
    std::ostringstream out;
    {
      ProgressBar progress("epoch 1", 47, out, as_bar);
      for (int done = 1; done <= 47; ++done) progress.show(done, 0.5);
    }
    const std::string text = out.str();
    EXPECT_EQ(std::count(text.begin(), text.end(), '\n'), as_bar ? 1 : 10);
    EXPECT_EQ(shows(text, "\r"), as_bar);
    EXPECT_TRUE(shows(text, "step 47/47  loss 0.5000"));
  }
}

TEST(LinePlot, DrawsTheLargestAndTheSmallestNumbers) {
  EXPECT_TRUE(shows(to_svg({.points = {{0, -DBL_MAX}, {1, DBL_MAX}}}), "points='70,363.31 690,66.6903 '"));
  EXPECT_TRUE(shows(to_svg({.points = {{1, DBL_TRUE_MIN}}}), "points='690,380 '"));
}

TEST(ProgressBar, KeepsItsTitleOnOneLineAndNeedsNoLoss) {
  std::ostringstream out;
  ProgressBar progress("a\nb", INT64_MAX, out, false, 5);
  progress.show(5);
  progress.show(INT64_MAX);
  EXPECT_TRUE(out.str().starts_with("a\\x0ab  step 9223372036854775807/9223372036854775807  took")) << out.str();
  EXPECT_THROW(ProgressBar("", -1), Error);
}

}  // namespace
}  // namespace kiln::test
