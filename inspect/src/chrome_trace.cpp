// The trace has a process for the host and one for each GPU, whose threads are its streams.
#include <nlohmann/json.hpp>
#include <set>

#include "kiln/detail/save_text.h"
#include "kiln/kernel/require.h"
#include "kiln/profiler.h"
#include "profile_words.h"

namespace kiln {
namespace {

using Json = nlohmann::json;

struct Track {
  int process = 0;
  int thread = 0;

  friend auto operator<=>(const Track&, const Track&) = default;
};

constexpr Track host;

/// Writes each event as it comes: a tree of them all would take many times the size of their text.
class TraceText {
 public:
  void name_track(Track track, const std::string& process, const std::string& thread) {
    if (!named_.insert(track).second) return;
    add(track, {{"ph", "M"}, {"name", "process_name"}, {"args", {{"name", process}}}});
    add(track, {{"ph", "M"}, {"name", "thread_name"}, {"args", {{"name", thread}}}});
  }

  void add_span(Track track, const std::string& name, const char* category, double start, double seconds,
                const Json& details) {
    add(track, {{"ph", "X"},
                {"name", name},
                {"cat", category},
                {"ts", start * 1e6},
                {"dur", seconds * 1e6},
                {"args", details}});
  }

  std::string finish() && { return std::move(text_ += "\n]}\n"); }

 private:
  void add(Track track, Json event) {
    event["pid"] = track.process;
    event["tid"] = track.thread;
    text_ += std::exchange(separator_, ",\n");
    text_ += event.dump(-1, ' ', false, Json::error_handler_t::replace);
  }

  std::string text_ = R"({"traceEvents":[)";
  const char* separator_ = "\n";
  std::set<Track> named_;
};

void add_launch(TraceText& trace, const Profile::Launch& launch) {
  const Json details = {{"kernel", launch.kernel}, {"phase", detail::part_of_step(launch)},
                        {"module", launch.module}, {"inputs", launch.inputs},
                        {"bytes", launch.bytes},   {"operations", launch.operations}};
  Track track = host;
  if (launch.device.is_cuda()) {
    track = {1 + launch.device.index(), launch.stream};
    trace.name_track(track, to_string(launch.device), detail::concat("stream ", launch.stream));
    trace.add_span(host, launch.op, "launch", launch.host_start, launch.host_seconds, details);
  }
  trace.add_span(track, launch.op, detail::phase_name(launch.phase), launch.start, launch.seconds, details);
}

}  // namespace

void Profile::save_trace(const std::string& path) const {
  TraceText trace;
  trace.name_track(host, "host", "profiled thread");
  for (const Range& range : ranges)
    trace.add_span(host, range.name, "range", range.host_start, range.host_seconds,
                   {{"kernel_us", range.kernel_seconds * 1e6}});
  for (const Launch& launch : launches) add_launch(trace, launch);
  detail::save_text("save_trace", path, ".json", std::move(trace).finish());
}

}  // namespace kiln
