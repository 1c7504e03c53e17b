#include "kiln/nn/checkpointing.h"

#include "kiln/detail/draw_log.h"
#include "kiln/detail/recomputation.h"

namespace kiln {

TensorList detail::run_checkpointed(std::function<TensorList(const TensorList&)> function, const TensorList& inputs) {
  return Recomputation::run(std::move(function), inputs);
}

bool nn::is_recomputing() { return detail::is_recomputing(); }

}  // namespace kiln
