#include "peer.h"

#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <sstream>

#include "process.h"

namespace bench {
namespace {

/// Gives what the script printed, even if it then failed.
std::string run_script(const Peer& peer, const std::string& input) {
  const std::string threads = std::to_string(num_threads());
  try {
    const Outcome outcome =
        run_process({peer.python, peer.script}, input, {"OMP_NUM_THREADS=" + threads, "MKL_NUM_THREADS=" + threads});
    if (outcome.status < 0) std::cerr << "the peer was stopped, so some of its times may be missing\n";
    return outcome.printed;
  } catch (const Error& error) {
    std::cerr << "no peer: " << error.what() << '\n';
    return "";
  }
}

PeerResults parse_results(std::istream& lines, const std::optional<std::string>& device_name) {
  PeerResults results;
  for (std::string text; std::getline(lines, text);) {
    const Json line = Json::parse(text, nullptr, false);
    if (!line.contains("peer_modes_us") || (device_name && line.value("device", "") != *device_name)) continue;
    PeerFigures& figures = results[line.at("case")];
    line.at("peer_modes_us").get_to(figures.modes_us);
    if (line.contains("peer_peak_mib")) figures.peak_mib = line.at("peer_peak_mib").get<double>();
  }
  return results;
}

}  // namespace

void run_peer(const Peer& peer, std::vector<Result>& results) {
  Json cases = Json::array();
  for (const Result& result : results) {
    if (!result.is_timed() || result.peer_us() || result.source.flag("no_peer")) continue;
    cases.push_back(result.source.fields());
    cases.back().update({{"copies", result.copies}, {"calls", result.calls}, {"replays", peer.replays}});
  }
  if (cases.empty()) return;
  const Json request = {{"device", to_string(peer.device)},
                        {"threads", num_threads()},
                        {"training_modes", peer.training_modes},
                        {"cases", cases}};
  std::istringstream printed(run_script(peer, request.dump()));
  const PeerResults known = parse_results(printed, {});
  for (Result& result : results) {
    if (const auto found = known.find(result.source.name()); found != known.end()) result.peer = found->second;
  }
}

PeerResults read_peer_results(const std::string& path, const std::string& device_name) {
  std::ifstream file(path);
  if (!file) throw Error("cannot read the peer's times from " + path);
  PeerResults known = parse_results(file, device_name);
  if (known.empty()) std::cerr << path << " holds no peer's time for " << device_name << '\n';
  return known;
}

}  // namespace bench
