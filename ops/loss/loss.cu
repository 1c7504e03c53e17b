#include "kiln/kernel/elementwise.cuh"
#include "loss/functors.h"

namespace kiln {
namespace {

const Kernel& kernel = add_elementwise_cuda_kernel<functors::BinaryCrossEntropy>("binary_cross_entropy_with_logits");
const Kernel& huber_kernel = add_elementwise_cuda_kernel<functors::Huber>("huber");
const Kernel& weighted_kernel = detail::add_lean_cuda_kernel<functors::WeightedLoss, float>("weighted_loss");
const Kernel& probability_kernel =
    add_elementwise_cuda_kernel<functors::ProbabilityCrossEntropy>("binary_cross_entropy");

}  // namespace
}  // namespace kiln
