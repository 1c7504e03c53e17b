#include "kiln/kernel/require.h"
#include "kiln/onnx.h"

namespace kiln {

bool has_onnx() { return false; }

void detail::fail_input_count(size_t count) {
  fail("the model cannot be called with ", count, count == 1 ? " tensor" : " tensors");
}

void detail::export_onnx(const PlanCache::Function& /*function*/, const nn::Module* /*module*/,
                         const TensorList& /*inputs*/, const std::string& /*path*/, const OnnxOptions& /*options*/) {
  fail("export_onnx: this build of kiln cannot write ONNX files");
}

}  // namespace kiln
