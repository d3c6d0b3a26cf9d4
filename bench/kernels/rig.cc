#include "bench/kernels/rig.h"

#include "bench/kernels/baselines.h"
#include "bench/median.h"
#include "common/limits.h"

namespace kvdepot::bench {
namespace {

constexpr size_t kFlushBytes = 256 * kMiB;
constexpr size_t kFewestLaunches = 10;
constexpr int kReplays = 21;

using Graph = std::unique_ptr<CUgraph_st, cuda::Deleter<cudaGraphDestroy>>;
using GraphInstance = std::unique_ptr<CUgraphExec_st, cuda::Deleter<cudaGraphExecDestroy>>;

absl::Status LaunchAll(size_t sets, const Rig::Launch& launch) {
  for (size_t i = 0; i < std::max(sets, kFewestLaunches); ++i)
    KVD_RETURN_IF_ERROR(launch(i % sets));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Rig> Rig::Create() {
  Rig rig;
  KVD_ASSIGN_OR_RETURN(rig.stream_, cuda::MakeStream());
  KVD_ASSIGN_OR_RETURN(rig.start_, cuda::MakeEvent(cudaEventDefault));
  KVD_ASSIGN_OR_RETURN(rig.stop_, cuda::MakeEvent(cudaEventDefault));
  KVD_ASSIGN_OR_RETURN(rig.flush_, rig.RandomBuffer(kFlushBytes));
  return rig;
}

size_t Rig::SetsFor(uint64_t bytes) { return std::clamp<size_t>(kGiB / bytes, 2, 200); }

absl::StatusOr<double> Rig::Microseconds(size_t sets, const Launch& launch) {
  KVD_RETURN_IF_ERROR(launch(0));  // Loads the kernel.
  KVD_CUDA(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeGlobal));
  const absl::Status captured = LaunchAll(sets, launch);
  cudaGraph_t raw_graph = nullptr;
  KVD_CUDA(cudaStreamEndCapture(stream(), &raw_graph));
  const Graph graph(raw_graph);
  KVD_RETURN_IF_ERROR(captured);
  cudaGraphExec_t raw_instance = nullptr;
  KVD_CUDA(cudaGraphInstantiate(&raw_instance, graph.get()));
  const GraphInstance instance(raw_instance);
  return Median(std::max(sets, kFewestLaunches), [&] {
    return cuda::Check(cudaGraphLaunch(instance.get(), stream()), "cudaGraphLaunch");
  });
}

absl::StatusOr<double> Rig::CopyMicroseconds(uint64_t traffic) {
  const size_t bytes = (traffic / 2 + 255) / 256 * 256;
  const size_t sets = SetsFor(traffic);
  KVD_ASSIGN_OR_RETURN(const Buffer from, RandomBuffer(sets * bytes));
  KVD_ASSIGN_OR_RETURN(const Buffer to, RandomBuffer(sets * bytes));
  const Launch copy = [&](size_t set) {
    return cuda::Check(cudaMemcpyAsync(to.at(set * bytes), from.at(set * bytes), bytes,
                                       cudaMemcpyDeviceToDevice, stream()),
                       "cudaMemcpyAsync");
  };
  // A graph may copy by other means than a stream does. The faster of the two is the limit.
  KVD_ASSIGN_OR_RETURN(const double in_graph, Microseconds(sets, copy));
  KVD_ASSIGN_OR_RETURN(const double on_stream, Median(std::max(sets, kFewestLaunches),
                                                      [&] { return LaunchAll(sets, copy); }));
  return std::min(in_graph, on_stream);
}

absl::StatusOr<double> Rig::Median(size_t launches, const std::function<absl::Status()>& enqueue) {
  std::vector<double> times;
  for (int replay = 0; replay < kReplays; ++replay) {
    KVD_CUDA(cudaMemsetAsync(flush_.at(0), replay, flush_.bytes, stream()));
    KVD_CUDA(cudaEventRecord(start_.get(), stream()));
    KVD_RETURN_IF_ERROR(enqueue());
    KVD_CUDA(cudaEventRecord(stop_.get(), stream()));
    KVD_CUDA(cudaEventSynchronize(stop_.get()));
    float milliseconds = 0;
    KVD_CUDA(cudaEventElapsedTime(&milliseconds, start_.get(), stop_.get()));
    times.push_back(1e3 * milliseconds / static_cast<double>(launches));
  }
  return bench::Median(times);
}

absl::StatusOr<Buffer> Rig::RandomBuffer(size_t bytes) {
  Buffer buffer{.bytes = (bytes + 7) / 8 * 8};
  KVD_ASSIGN_OR_RETURN(buffer.memory, cuda::Allocate(buffer.bytes));
  KVD_RETURN_IF_ERROR(Fill(buffer, ++seed_));
  return buffer;
}

// NOLINTBEGIN(readability-make-member-function-const): they enqueue work.

absl::Status Rig::Fill(const Buffer& buffer, uint64_t seed) {
  return cuda::Check(LaunchFill(buffer.at(0), buffer.bytes, seed, stream()), "LaunchFill");
}

absl::StatusOr<uint64_t> Rig::Digest(const Buffer& buffer) {
  uint64_t digest = 0;
  auto* const on_gpu = reinterpret_cast<uint64_t*>(flush_.at(0));
  KVD_RETURN_IF_ERROR(Copy(on_gpu, &digest, sizeof digest));
  KVD_CUDA(LaunchDigest(buffer.at(0), buffer.bytes, on_gpu, stream()));
  KVD_RETURN_IF_ERROR(Copy(&digest, on_gpu, sizeof digest));
  return digest;
}

absl::Status Rig::Copy(void* to, const void* from, size_t bytes) {
  KVD_CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream()));
  KVD_CUDA(cudaStreamSynchronize(stream()));
  return absl::OkStatus();
}

// NOLINTEND(readability-make-member-function-const)

}  // namespace kvdepot::bench
