#pragma once

#include "kiln/detail/prepared_calls.h"
#include "kiln/optim/optimizer.h"

namespace kiln::optim {

/// The parameters' gradients, each once, in a list for each device and dtype.
std::vector<TensorList> gradients_by_kind(const char* function, const TensorList& parameters);

/// Runs the calls that step `optimizer`, all or none. A rule that is written in ops runs as it comes, since it may read
/// values, and its temporaries would all be held at once.
template <class Body>
void run_whole_step(const Optimizer& optimizer, const Body& body) {
  if (dynamic_cast<const SGD*>(&optimizer) == nullptr && dynamic_cast<const Adam*>(&optimizer) == nullptr)
    return body();
  detail::run_all_or_none(body);
}

}  // namespace kiln::optim
