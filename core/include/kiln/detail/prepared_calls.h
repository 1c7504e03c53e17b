#pragma once

#include <vector>

#include "kiln/detail/trace.h"

namespace kiln::detail {

/// Op calls that must write all that they write or none of it. Whatever can refuse a call or run out of memory happens
/// to all of them before the first is launched: inference, and making outputs, scratch and contiguous stand-ins.
class PreparedCalls final : Tracer {
 public:
  /// Holds back the calls that `body` makes. As in a trace, it must read no value. Inside a trace, or inside another
  /// of these, the calls become part of that one, and `launch` does nothing.
  template <class Body>
  explicit PreparedCalls(const Body& body) {
    Tracer* const outer = current_tracer();
    const TracerScope scope(outer != nullptr ? outer : this);
    body();
  }

  void launch();

 private:
  void adopt(const std::shared_ptr<Storage>& storage) override;
  void add(const Call& call) override;
  Draw next_draw(Device device) override;

  std::vector<Call> calls_;
};

/// Runs the calls that `body` makes, or, if one cannot be prepared, none.
template <class Body>
void run_all_or_none(const Body& body) {
  PreparedCalls(body).launch();
}

}  // namespace kiln::detail
