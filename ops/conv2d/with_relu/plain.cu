#include "conv2d/with_relu/plain.h"

namespace kiln::detail::conv {

Kernel plain_conv_on_cuda() {
  return {.name = "plain", .device = DeviceType::cuda, .run = each_index_on_cuda<PlainWithRelu>, .may_overlap = true};
}

}  // namespace kiln::detail::conv
