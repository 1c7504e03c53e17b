#pragma once

#include <functional>
#include <memory>

#include "kiln/kernel/call.h"

namespace kiln::detail {

class TapeEntry;

/// Is told of each entry that this thread records until the scope ends, with its call. It must record none itself.
/// The output of an op that is done in place, as in `x *= y`, has no values yet. The listener is then told of that
/// entry again, with a call whose output is the written tensor.
class TapeListener {
 public:
  using Function = std::function<void(const std::shared_ptr<TapeEntry>&, const Call&)>;

  explicit TapeListener(Function function);
  ~TapeListener();
  TapeListener(const TapeListener&) = delete;
  TapeListener& operator=(const TapeListener&) = delete;

  /// Does nothing if this thread has no listener.
  static void tell(const std::shared_ptr<TapeEntry>& entry, const Call& call);

 private:
  Function function_;
  const TapeListener* previous_;
};

}  // namespace kiln::detail
