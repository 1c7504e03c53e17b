#include "conv2d/with_relu/plain.h"
#include "elementwise/each_index.h"

namespace kiln::detail {
namespace {

const Kernel& relu_plain = add_kernel(
    "conv2d_relu",
    {.name = "plain", .device = DeviceType::cuda, .run = each_index_on_cuda<PlainConvRelu>, .may_overlap = true});
const Kernel& parameter_grads_plain = add_kernel(
    "conv2d_parameter_grads",
    {.name = "plain", .device = DeviceType::cuda, .run = each_index_on_cuda<PlainParameterGrads>, .may_overlap = true});

}  // namespace
}  // namespace kiln::detail
