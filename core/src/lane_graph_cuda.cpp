#include "kiln/detail/lane_graph.h"

#include <algorithm>
#include <array>
#include <map>
#include <utility>
#include <vector>

#include "runtime_cuda.h"
#include "transfer_batch.h"

namespace kiln::detail::gpu {
namespace {

/// A kernel node, and the argument that the executable graph holds for it.
struct TransferNode {
  cudaGraphNode_t node;
  TransferBatch batch;
};

cudaStream_t create_lane(bool is_urgent) {
  int least = 0, greatest = 0;
  check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "reading the range of priorities");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, is_urgent ? greatest : least), "making a stream");
  return stream;
}

/// They last, because a library's handle remembers the stream that it was last given. Hold `capture_mutex`.
std::vector<Stream> lane_streams(Device device, int count) {
  static auto* const of_device = new std::array<std::vector<Stream>, max_devices>;
  std::vector<Stream>& streams = (*of_device)[device.index()];
  while (std::ssize(streams) < count) streams.push_back(wrap_stream(device, create_lane(streams.empty())));
  return {streams.begin(), streams.begin() + count};
}

/// The node of the kernel that a capturing stream has just taken.
cudaGraphNode_t last_node(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  const cudaGraphNode_t* nodes = nullptr;
  size_t count = 0;
#if CUDART_VERSION >= 13000
  const cudaGraphEdgeData* edges = nullptr;
  check(cudaStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &nodes, &edges, &count), "finding a graph's node");
#else
  check(cudaStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &nodes, &count), "finding a graph's node");
#endif
  require(count == 1, "a captured launch left ", count, " last nodes, not one");
  return nodes[0];
}

class StreamLanes final : public LaneCapture {
 public:
  explicit StreamLanes(std::vector<Stream> streams) : streams_(std::move(streams)) {}

  const Stream& stream(int lane) const override { return streams_[lane]; }

  void mark(int lane, int name) override { marks_[name] = gpu::mark(handle_of(streams_[lane])); }

  void wait(int lane, int name) override {
    check(cudaStreamWaitEvent(handle_of(streams_[lane]), marks_.at(name).get(), 0), "ordering two lanes");
  }

  void add_transfers(int lane, std::span<const Transfer> transfers) override {
    cudaStream_t stream = handle_of(streams_[lane]);
    while (!transfers.empty()) {
      TransferBatch batch(transfers.first(std::min<size_t>(transfers.size(), TransferBatch::capacity)));
      const cudaKernelNodeParams params = batch.node();
      void* argument = &batch;
      check(cudaLaunchKernel(params.func, params.gridDim, params.blockDim, &argument, 0, stream), "capturing copies");
      nodes_.push_back({last_node(stream), batch});
      transfers = transfers.subspan(batch.count);
    }
  }

  /// Runs `queue_work` between a fork of lane 0 and a join, which a capture needs in order to end.
  void fork_and_join(const std::function<void(LaneCapture&)>& queue_work) {
    const auto join = [&] {
      for (const Stream& lane : streams_) streams_[0].wait(lane);
    };
    for (const Stream& lane : streams_) lane.wait(streams_[0]);
    try {
      queue_work(*this);
    } catch (...) {
      cudaStreamCaptureStatus status{};
      ignore(cudaStreamIsCapturing(handle_of(streams_[0]), &status));
      if (status == cudaStreamCaptureStatusActive) join();
      throw;
    }
    join();
  }

  std::vector<TransferNode> take_nodes() { return std::move(nodes_); }

 private:
  std::vector<Stream> streams_;
  std::map<int, Event> marks_;
  std::vector<TransferNode> nodes_;
};

class CudaLaneGraph final : public LaneGraph {
 public:
  CudaLaneGraph(RecordedGraph recorded, std::vector<TransferNode> nodes, bool has_branches)
      : recorded_(std::move(recorded)), nodes_(std::move(nodes)) {
    cudaGraphExec_t made = nullptr;
    const unsigned flags = has_branches ? cudaGraphInstantiateFlagUseNodePriority : 0;
    check(cudaGraphInstantiateWithFlags(&made, recorded_.get(), flags), "instantiating a graph");
    executable_.reset(made);
  }

  void launch(const Stream& stream, std::span<const Transfer> transfers) override {
    const DeviceScope scope(stream.device());
    for (TransferNode& node : nodes_) {
      const auto wanted = transfers.first(node.batch.count);
      if (!std::equal(wanted.begin(), wanted.end(), node.batch.transfers)) update(node, wanted);
      transfers = transfers.subspan(wanted.size());
    }
    with_room([&] { check(cudaGraphLaunch(executable_.get(), handle_of(stream)), "launching a graph"); });
  }

 private:
  // Launches that are already queued keep the argument that they had.
  void update(TransferNode& node, std::span<const Transfer> wanted) {
    TransferBatch batch = node.batch;
    std::ranges::copy(wanted, batch.transfers);
    void* argument = &batch;
    cudaKernelNodeParams params = batch.node();
    params.kernelParams = &argument;
    check(cudaGraphExecKernelNodeSetParams(executable_.get(), node.node, &params), "giving a graph its addresses");
    node.batch = batch;
  }

  RecordedGraph recorded_;  // it owns the nodes, by which those of the executable are named
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> executable_;
  std::vector<TransferNode> nodes_;
};

}  // namespace

std::unique_ptr<LaneGraph> capture_lanes(Device device, int lanes,
                                         const std::function<void(LaneCapture&)>& queue_work) {
  const DeviceScope scope(device);
  return with_room([&] {
    const std::lock_guard lock(capture_mutex);
    StreamLanes capture(lane_streams(device, lanes));
    RecordedGraph recorded = record(capture.stream(0), [&](const Stream&) { capture.fork_and_join(queue_work); });
    return std::make_unique<CudaLaneGraph>(std::move(recorded), capture.take_nodes(), lanes > 1);
  });
}

}  // namespace kiln::detail::gpu
