#include "elementwise/each_index.h"
#include "random/transposing_dropout.h"

namespace kiln::detail {
namespace {

const Kernel& squares = add_kernel("transposing_dropout", {.name = "squares",
                                                           .device = DeviceType::cuda,
                                                           .strided = true,
                                                           .run = each_index_on_cuda<DropSquare>,
                                                           .may_overlap = true});

}  // namespace
}  // namespace kiln::detail
