#include "attention/hopper/source.h"
#include "support/nvrtc.h"
#include "support/support.h"

namespace kiln::test {
namespace {

class HopperAttentionSource : public WithNvrtc {};

TEST_F(HopperAttentionSource, CompilesWithoutAGpu) {
  using namespace attention::hopper;
  for (const Tiling& tiling : {tiling_for(false, 128, 4096), tiling_for(true, 40, 256)})
    EXPECT_TRUE(detail::rtc::compile(source_of(DType::f16, tiling), 90).starts_with("\177ELF"));
}

}  // namespace
}  // namespace kiln::test
