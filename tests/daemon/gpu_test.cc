// What only a GPU can show: ordering after a stream, virtual memory, and a full GPU.

#include <csignal>

#include "client/harness/attach.h"
#include "client/harness/gpu_memory.h"
#include "common/limits.h"
#include "tests/support/child_worker.h"
#include "tests/support/example_layers.h"
#include "tests/support/slow_kernel.h"

namespace kvdepot::test {
namespace {

using harness::WorkerMemory;
using Bytes = std::vector<std::byte>;

void MustRun(cudaError_t error) { Must(cuda::Check(error, "a CUDA call")); }

uint64_t FreeGpuBytes() {
  size_t free = 0;
  size_t total = 0;
  MustRun(cudaMemGetInfo(&free, &total));
  return free;
}

// Enqueues a kernel that overwrites all of `to` with `from`, but only after a while.
void OverwriteSlowly(WorkerMemory& to, WorkerMemory& from, cudaStream_t stream) {
  MustRun(LaunchSlowCopy(to.bytes().data(), from.bytes().data(), to.bytes().size(), 300, stream));
}

// Memory like PyTorch's expandable segments: allocations of 20 MiB, mapped back to back.
std::unique_ptr<WorkerMemory> AllocateVirtual(size_t pieces, bool shareable = true) {
  constexpr size_t kPiece = 20 * kMiB;
  MustRun(cudaSetDevice(0));
  const CUmemLocation location{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = 0};
  const CUmemAllocationProp properties{
      .type = CU_MEM_ALLOCATION_TYPE_PINNED,
      .requestedHandleTypes =
          shareable ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : CU_MEM_HANDLE_TYPE_NONE,
      .location = location};
  const CUmemAccessDesc access{.location = location, .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  const size_t bytes = pieces * kPiece;
  CUdeviceptr start = 0;
  Must(KVD_DRIVER(cuMemAddressReserve, &start, bytes, 0, 0, 0));
  for (size_t at = 0; at < bytes; at += kPiece) {
    CUmemGenericAllocationHandle handle = 0;
    Must(KVD_DRIVER(cuMemCreate, &handle, kPiece, &properties, 0));
    Must(KVD_DRIVER(cuMemMap, start + at, kPiece, 0, handle, 0));
    Must(KVD_DRIVER(cuMemRelease, handle));
  }
  Must(KVD_DRIVER(cuMemSetAccess, start, bytes, &access, 1));
  const auto free = [=](std::byte* /*start*/) {
    EXPECT_OK(KVD_DRIVER(cuMemUnmap, start, bytes));
    EXPECT_OK(KVD_DRIVER(cuMemAddressFree, start, bytes));
  };
  return std::make_unique<harness::GpuMemory>(
      std::shared_ptr<std::byte>(cuda::PointerTo(start), free), bytes);
}

// One opaque layer of 96 KiB pages that starts inside `memory`, so that pages straddle allocations.
constexpr size_t kPageBytes = 96 * kKiB;
constexpr size_t kPageOffset = 21 * kMiB;
constexpr size_t kPages = 2048;

ClientOptions OpaqueOptions(const WorkerMemory& memory) {
  const Layer layer{
      .dtype = {"uint8", 1},
      .tensors = {
          {.axes = Dense({{AxisRole::kPage, kPages}, {AxisRole::kChannel, kPageBytes}}, 1)}}};
  return {.name_space = {"opaque", "1"},
          .layout = LayoutOf({layer}, {{{0}, 16}}, memory.bytes().data() + kPageOffset)};
}

class FaultsStreamOrder : public DaemonTest {};
ON_A_GPU(FaultsStreamOrder);

TEST_P(FaultsStreamOrder, AStreamWaitsForALayerAndAStoreOnTopFollows) {
  StartDaemon();
  Worker worker = NewWorker();
  Worker copy(backend(), kSmallModel, 64);
  const std::vector<Key> keys = PromptKeys(1, 32);
  const Ids blocks = Shuffled(64, 32, 1);
  worker.Store(keys);
  Must(worker.kv().Poison());
  const cuda::Stream stream = Must(cuda::MakeStream());

  FreezeDaemon();
  const Operation load =
      worker.client().Load({.keys = keys, .addresses = {Blocks{blocks}}, .by_layer = true});
  const size_t bytes = worker.kv().memory().bytes().size() / kSmallModel.layers;
  for (uint32_t layer = 0; layer < kSmallModel.layers; ++layer) {
    ASSERT_OK(load.EnqueueWaitForLayer(layer, stream.get()));
    MustRun(cudaMemcpyAsync(&copy.kv().memory().bytes()[layer * bytes],
                            &worker.kv().memory().bytes()[layer * bytes], bytes, cudaMemcpyDefault,
                            stream.get()));
  }
  const Operation store = worker.client().Store({.keys = PromptKeys(2, 32),
                                                 .addresses = {Blocks{blocks}},
                                                 .depends_on = {load},
                                                 .after = stream.get()});
  absl::SleepFor(absl::Milliseconds(50));
  EXPECT_EQ(cudaStreamQuery(stream.get()), cudaErrorNotReady);
  ThawDaemon();
  MustRun(cudaStreamSynchronize(stream.get()));
  EXPECT_OK(copy.Verify(keys, blocks));
  EXPECT_EQ(store.Wait().stored_objects, 32);
}

// Failure case 37.
TEST_P(FaultsStreamOrder, AFailedLoadReleasesTheStreamAndRevokesTheStoreOnTop) {
  StartDaemon();
  Worker worker = NewWorker();
  const Ids blocks = Shuffled(64, 32, 1);
  const cuda::Stream stream = Must(cuda::MakeStream());
  for (const int signal : {SIGCONT, SIGKILL}) {  // A chunk that is missing, and then a death.
    FreezeDaemon();
    const Operation load = worker.client().Load(
        {.keys = PromptKeys(1, 32), .addresses = {Blocks{blocks}}, .by_layer = true});
    ASSERT_OK(load.EnqueueWaitForLayer(1, stream.get()));
    const Operation store = worker.client().Store({.keys = PromptKeys(2, 32),
                                                   .addresses = {Blocks{blocks}},
                                                   .depends_on = {load},
                                                   .after = stream.get()});
    EXPECT_EQ(cudaStreamQuery(stream.get()), cudaErrorNotReady);
    daemon().process().Signal(signal);
    MustRun(cudaStreamSynchronize(stream.get()));
    EXPECT_EQ(load.Wait().unfilled_chunks.size(), 32);
    EXPECT_FALSE(store.Wait().status.ok());
    if (signal == SIGKILL) Must(daemon().Start());
    EXPECT_TRUE(BecomesPending(0));
    EXPECT_EQ(Holdings().objects(), 0);
  }
}

// Failure case 2.
TEST_P(FaultsStreamOrder, CopiesWaitForASlowKernelOnTheSameBlocks) {
  StartDaemon();
  Worker worker = NewWorker();
  Worker late_values(backend(), kSmallModel, 64);
  const cuda::Stream own_stream = Must(cuda::MakeStream());
  uint64_t prompt = 0;
  for (cudaStream_t stream : {own_stream.get(), cudaStream_t{}}) {
    const std::vector<Key> keys = PromptKeys(++prompt, 32);
    const Ids from = Shuffled(64, 32, prompt);
    const Ids to = Shuffled(64, 32, prompt + 10);

    Must(late_values.Fill(keys, from));
    OverwriteSlowly(worker.kv().memory(), late_values.kv().memory(), stream);
    const Operation store =
        worker.client().Store({.keys = keys, .addresses = {Blocks{from}}, .after = stream});
    EXPECT_EQ(cudaStreamQuery(stream), cudaErrorNotReady) << "the call waited for the stream";
    EXPECT_EQ(store.Wait().stored_objects, 32);

    Must(late_values.kv().Poison());
    OverwriteSlowly(worker.kv().memory(), late_values.kv().memory(), stream);
    ASSERT_OK(worker.client()
                  .Load({.keys = keys, .addresses = {Blocks{to}}, .after = stream})
                  .Wait()
                  .status);
    MustRun(cudaStreamSynchronize(stream));
    EXPECT_OK(worker.Verify(keys, to));
  }
}

// Failure case 35.
TEST_P(FaultsStreamOrder, AStalledStreamHoldsUpOnlyItsOwnTransfer) {
  StartDaemon();
  Worker worker = NewWorker();
  const std::vector<Key> keys = PromptKeys(1, 8);
  const Ids blocks = Range(0, 8);
  worker.Store(keys);
  const cuda::Stream stalled = Must(cuda::MakeStream());
  const cuda::Stream idle = Must(cuda::MakeStream());
  MustRun(LaunchSlowCopy(nullptr, nullptr, 0, 3000, stalled.get()));
  const Operation stuck = worker.client().Load({.keys = keys,
                                                .addresses = {Blocks{blocks}},
                                                .after = stalled.get(),
                                                .timeout = std::chrono::milliseconds(100)});
  EXPECT_OK(worker.client()
                .Load({.keys = keys, .addresses = {Blocks{blocks}}, .after = idle.get()})
                .Wait()
                .status);
  EXPECT_THAT(stuck.Wait().status, FailsWith(StatusCode::kDeadlineExceeded, ""));
  EXPECT_EQ(cudaStreamQuery(stalled.get()), cudaErrorNotReady);

  worker.Detach();  // The stream has yet to write to the client's control block.
  EXPECT_EQ(cudaStreamSynchronize(stalled.get()), cudaSuccess);
}

// These read the GPU's free memory, so nothing else may use the GPU meanwhile.
class FaultsGpuMemory : public DaemonTest {
 protected:
  // Takes all GPU memory but about `left`.
  static std::vector<cuda::DeviceMemory> FillGpu(uint64_t left) {
    std::vector<cuda::DeviceMemory> taken;
    for (uint64_t free = FreeGpuBytes(); free > left + 4 * kMiB; free = FreeGpuBytes()) {
      taken.push_back(Must(cuda::Allocate((free - left) / (4 * kMiB) * (2 * kMiB))));
    }
    return taken;
  }

  // Stores from one allocation, frees it, and loads into a new one.
  void ExpectHitsToSurviveFreeing(const std::function<std::unique_ptr<WorkerMemory>()>& allocate) {
    const std::vector<Key> keys = PromptKeys(1, kPages);
    const Ids from = Shuffled(kPages, kPages, 1);
    const Ids to = Shuffled(kPages, kPages, 2);
    Bytes stored(kPages * kPageBytes);
    harness::FillWithNoise(stored, 1);

    std::unique_ptr<WorkerMemory> memory = allocate();
    Must(memory->Write(kPageOffset, stored));
    auto client = Must(harness::Attach(OpaqueOptions(*memory), socket()));
    EXPECT_EQ(client->Store({.keys = keys, .addresses = {Blocks{from}}}).Wait().stored_objects,
              kPages);
    const uint64_t free_while_attached = FreeGpuBytes();
    client.reset();
    memory.reset();
    EXPECT_GE(FreeGpuBytes(), free_while_attached + stored.size());

    memory = allocate();
    Bytes loaded(stored.size());
    Must(memory->Write(kPageOffset, loaded));
    client = Must(harness::Attach(OpaqueOptions(*memory), socket()));
    ASSERT_OK(client->Load({.keys = keys, .addresses = {Blocks{to}}}).Wait().status);
    Must(memory->Read(kPageOffset, loaded));
    for (size_t i = 0; i < kPages; ++i) {
      ASSERT_EQ(memcmp(&loaded[to[i] * kPageBytes], &stored[from[i] * kPageBytes], kPageBytes), 0)
          << i;
    }
  }
};
INSTANTIATE_TEST_SUITE_P(, FaultsGpuMemory, testing::Values(kCudaDirect, kCudaStaged),
                         testing::PrintToStringParamName());

// Failure case 26.
TEST_P(FaultsGpuMemory, VirtualMemoryIsFreedBetweenAttachmentsAndHitsSurvive) {
  StartDaemon("256MiB");
  ExpectHitsToSurviveFreeing([] { return AllocateVirtual(12); });
  EXPECT_THAT(Client::Create(OpaqueOptions(*AllocateVirtual(12, /*shareable=*/false))),
              FailsWith(StatusCode::kInvalidArgument, "CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR"));
}

TEST_P(FaultsGpuMemory, AFreedAndReusedAddressIsMappedAnew) {
  StartDaemon("256MiB");
  ExpectHitsToSurviveFreeing([] { return Must(harness::AllocateOnGpu(240 * kMiB)); });
}

// Failure case 11.
TEST_P(FaultsGpuMemory, AKilledWorkersMemoryIsFreeWithinTwoSeconds) {
  StartDaemon("512MiB");
  const Worker first = NewWorker();  // The daemon takes its own share now.
  const uint64_t before = FreeGpuBytes();
  const auto child = StartChildWorker(backend(), socket(), "storing");
  EXPECT_LE(FreeGpuBytes(), before - kChildBlocks * kLargeModel.block_bytes());
  child->Signal(SIGKILL);
  EXPECT_TRUE(Eventually([&] { return FreeGpuBytes() + 16 * kMiB >= before; }, absl::Seconds(2)));
}

// Failure case 36.
TEST_P(FaultsGpuMemory, ANearlyFullGpuGetsLessStagingOrAClearRefusal) {
  StartDaemon("64MiB", "gpu_pool.staging_size: 2GiB");
  Worker worker(backend(), kLargeModel, 32);
  ClientOptions options = worker.kv().Options();
  options.socket = socket();
  const auto client = [&] {
    const auto spare = Must(cuda::Allocate(kGiB));
    auto taken = FillGpu(64 * kMiB);
    auto waiting = Must(Client::Create(options));
    EXPECT_TRUE(
        Eventually([&] { return absl::IsResourceExhausted(waiting->WaitUntilAttached({})); }));
    EXPECT_THAT(MessageOf(waiting->WaitUntilAttached({})),
                testing::ContainsRegex("needs about [0-9.]+ MiB and [0-9.]+ MiB is free"));
    return std::pair(std::move(taken), std::move(waiting));
  }();
  ASSERT_OK(client.second->WaitUntilAttached(std::chrono::seconds(30)));
  EXPECT_LT(Status().gpus(0).staging_bytes(), kGiB);

  worker.Attach(socket());
  worker.Store(PromptKeys(1, 32));
  EXPECT_EQ(worker.Restore(PromptKeys(1, 32)), 32);
}

TEST_P(FaultsGpuMemory, AReservedGpuServesAWorkerThatTookAllTheRest) {
  StartDaemon("64MiB", "gpu_pool.reserve: all");
  ASSERT_TRUE(Eventually([&] { return Status().gpus_size() > 0; }));
  Worker worker(backend(), kLargeModel, 32);
  const auto taken = FillGpu(64 * kMiB);
  worker.Attach(socket());
  EXPECT_EQ(Status().gpus(0).staging_bytes(), 256 * kMiB);
  worker.Store(PromptKeys(1, 32));
  EXPECT_EQ(worker.Restore(PromptKeys(1, 32)), 32);
}

}  // namespace
}  // namespace kvdepot::test
