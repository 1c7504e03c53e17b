#include "kiln/detail/prepared_calls.h"

#include "kiln/detail/dispatch.h"
#include "kiln/detail/observer.h"
#include "kiln/detail/tensor_access.h"

namespace kiln::detail {

void PreparedCalls::adopt(const std::shared_ptr<Storage>& storage) { storage->allocate(); }

void PreparedCalls::add(const Call& call) {
  calls_.push_back(call);
  if (call.device().is_cpu()) return;
  const Stream stream = Stream::current(call.device());
  for (const TensorList* operands : {&call.inputs(), &call.outputs()}) {
    for (const Tensor& operand : *operands) {
      if (operand.defined()) storage_of(operand).record_use(stream);
    }
  }
}

Draw PreparedCalls::next_draw(Device /*device*/) { return {take_draws(1), {}}; }

void PreparedCalls::launch() {
  for (Call& call : calls_) {
    const Stream stream = Stream::current(call.device());
    const auto run = [&] { CallAccess::launch(call, stream); };
    is_observed() ? detail::observe({call, Origin::current(), stream}, run) : run();
  }
  calls_.clear();
}

}  // namespace kiln::detail
