#pragma once

#include <string>
#include <vector>

namespace bench {

/// What a program did.
struct Outcome {
  std::string printed;  ///< On stdout, even if it then failed. Its stderr is this program's.
  int status = 0;       ///< Negative if it was stopped.
};

/// Runs a command to its end, with `input` on its stdin and `variables`, each NAME=VALUE, set in its environment.
/// An error if it cannot be started.
Outcome run_process(std::vector<std::string> command, const std::string& input = "",
                    std::vector<std::string> variables = {});

}  // namespace bench
