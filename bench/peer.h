#pragma once

#include "result.h"

namespace bench {

/// How to run the PyTorch peer.
struct Peer {
  std::string python, script;
  Device device;
  int replays;
  std::vector<std::string> training_modes;  ///< Empty for the usual ones.
};

/// Times the cases that still lack a peer's time, all in one Python process. It says on stderr what it cannot do.
void run_peer(const Peer& peer, std::vector<Result>& results);

/// By the name of the case.
using PeerResults = std::map<std::string, PeerFigures>;

/// The peer's figures in an earlier run's JSON that were taken on a device of this name.
PeerResults read_peer_results(const std::string& path, const std::string& device_name);

}  // namespace bench
