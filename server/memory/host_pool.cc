#include "server/memory/host_pool.h"

#include <absl/time/clock.h>
#include <numa.h>
#include <numaif.h>
#include <spdlog/spdlog.h>
#include <sys/mman.h>

#include <algorithm>

#include "common/status.h"
#include "common/text.h"
#include "common/thread_pool.h"

namespace kvdepot::memory {
namespace {

constexpr uint64_t kPageBytes = 4 * kKiB;

uint64_t RoundUp(uint64_t value, uint64_t unit) { return (value + unit - 1) / unit * unit; }

// From the start of one segment to the start of the next.
uint64_t PitchOf(const HostPool::Options& options) {
  return RoundUp(options.segment_bytes, kHugePageBytes) + kHugePageBytes;
}

uint64_t SegmentsOf(const HostPool::Options& options) {
  return RoundUp(options.bytes, options.segment_bytes) / options.segment_bytes;
}

// A page lands on the node of the thread that first touches it. Containers often forbid mbind, but
// they let a thread choose among their CPUs.
void RunOnNode(int node) {
  static std::atomic_flag warned;
  if (node != kAnyNode && numa_run_on_node(node) != 0 && !warned.test_and_set()) {
    spdlog::warn("{}; some of the host pool will be far from its GPU",
                 MessageOf(SystemError(fmt::format("cannot run on NUMA node {}", node))));
  }
}

int NodeOf(Extent segment) {
  int node = kAnyNode;
  (void)get_mempolicy(&node, nullptr, 0, segment.data(), MPOL_F_NODE | MPOL_F_ADDR);
  return node;
}

}  // namespace

absl::StatusOr<std::unique_ptr<HostPool>> HostPool::Create(Options options) {
  options.bytes = options.bytes / kPageBytes * kPageBytes;
  const size_t length = SegmentsOf(options) * PitchOf(options) + kHugePageBytes;
  void* const start = mmap(nullptr, length, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) {
    return SystemError(fmt::format("cannot reserve a host pool of {} (lower host_pool.size)",
                                   FormatBytes(options.bytes)));
  }
  // Without huge pages the pool is slower to pin, and works all the same.
  (void)madvise(start, length, MADV_HUGEPAGE);
  (void)madvise(start, length, MADV_DONTDUMP);
  std::unique_ptr<HostPool> pool(
      new HostPool(std::move(options), {static_cast<std::byte*>(start), length}));
  if (!pool->options_.path.empty()) {
    KVD_RETURN_IF_ERROR(Within("host_pool.path", pool->OpenFolder()));
  }
  pool->grower_ = std::thread(&HostPool::Grow, pool.get());
  return pool;
}

HostPool::HostPool(Options options, Extent mapping)
    : options_(std::move(options)), mapping_(mapping) {
  const Extent aligned =
      mapping_.subspan(-reinterpret_cast<uintptr_t>(mapping_.data()) % kHugePageBytes);
  for (uint64_t i = 0; i < SegmentsOf(options_); ++i) {
    const uint64_t left = options_.bytes - i * options_.segment_bytes;
    segments_.push_back(
        aligned.subspan(i * PitchOf(options_), std::min(options_.segment_bytes, left)));
  }
  is_kept_.resize(segments_.size());
}

HostPool::~HostPool() {
  Stop();
  if (grower_.joinable()) grower_.join();
  StampSegments();
  munmap(mapping_.data(), mapping_.size());
}

absl::Status HostPool::OpenFolder() {
  const uint64_t with_catalog = RoundUp(options_.bytes, kHugePageBytes) + kHugePageBytes;
  KVD_ASSIGN_OR_RETURN(folder_, PoolFolder::Open(options_.path, with_catalog));
  KVD_ASSIGN_OR_RETURN(Recovered recovered, Recover(*folder_, segments_));
  if (recovered.left_out > 0) {
    spdlog::warn("{} objects lay beyond the pool's new size, and are dropped", recovered.left_out);
  }
  catalog_ = std::move(recovered.catalog);
  recovered_ = std::move(recovered.records);
  allocator_.KeepRecordsIn(*catalog_, segments_);
  const absl::MutexLock lock(&pin_mutex_);
  for (const auto& [number, used] : recovered.used) {
    is_kept_[number] = true;
    ready_.push_back(number);
    allocator_.AddSegment(segments_[number], NodeOf(segments_[number]), used);
  }
  return absl::OkStatus();
}

void HostPool::Grow() {
  NameThread("pool-grower");
  const absl::Time start = absl::Now();
  const std::vector<int> nodes = options_.nodes();
  {
    ThreadPool threads("pool-grower", std::clamp(std::thread::hardware_concurrency() / 2, 1U, 8U));
    for (uint32_t i = 0; i < segments_.size(); ++i) {
      threads.Post([this, i, node = nodes.empty() ? kAnyNode : nodes[i % nodes.size()]] {
        if (is_kept_[i]) return FaultIn(segments_[i]);
        if (const absl::Status status = Prepare(i, node); !status.ok()) {
          spdlog::error("the host pool stops growing: {}", MessageOf(status));
          Stop();
          const absl::MutexLock lock(&error_mutex_);
          error_.Update(status);
        }
      });
    }
  }
  if (stopping_) return;
  StampSegments();
  spdlog::info("host pool of {} ready after {:.1f} s", FormatBytes(options_.bytes),
               absl::ToDoubleSeconds(absl::Now() - start));
}

// A read maps a page of shared memory for writing too. Stores may be writing to the segment
// meanwhile, which does no harm, since what is read is not used.
ABSL_ATTRIBUTE_NO_SANITIZE_THREAD void HostPool::FaultIn(Extent segment) const {
  for (size_t at = 0; at < segment.size() && !stopping_; at += kPageBytes) {
    (void)*static_cast<const volatile std::byte*>(&segment[at]);
  }
}

absl::Status HostPool::Prepare(uint32_t number, int node) {
  if (stopping_) return absl::OkStatus();
  const Extent segment = segments_[number];
  RunOnNode(node);
  if (folder_) KVD_RETURN_IF_ERROR(folder_->ReplaceSegment(number, segment));
  for (size_t at = 0; at < segment.size() && !stopping_; at += kPageBytes) {
    *static_cast<volatile std::byte*>(&segment[at]) = std::byte{0};
  }
  const absl::MutexLock lock(&pin_mutex_);
  if (stopping_) return absl::OkStatus();
  if (pinner_) KVD_RETURN_IF_ERROR(Pin(number));
  ready_.push_back(number);
  allocator_.AddSegment(segment, node);
  return absl::OkStatus();
}

absl::Status HostPool::PinWith(const Pinner& pinner) {
  const absl::MutexLock lock(&pin_mutex_);
  if (!pinner_) pinner_ = pinner;
  for (const uint32_t number : ready_) {
    if (pinned_.contains(number)) continue;
    if (stopping_) return absl::UnavailableError("the host pool has stopped; see the daemon's log");
    KVD_RETURN_IF_ERROR(Pin(number));
  }
  return absl::OkStatus();
}

absl::Status HostPool::Pin(uint32_t number) {
  KVD_RETURN_IF_ERROR(pinner_(segments_[number]));
  pinned_.insert(number);
  pinned_bytes_ += segments_[number].size();
  // Pinning faults in whatever the kernel had swapped out. StampSegments reports a failure.
  if (folder_) folder_->Stamp(number, catalog_->stamp()).IgnoreError();
  return absl::OkStatus();
}

void HostPool::StampSegments() {
  if (!catalog_) return;
  const absl::MutexLock lock(&pin_mutex_);
  absl::Status status;
  for (const uint32_t number : ready_) status.Update(folder_->Stamp(number, catalog_->stamp()));
  if (!status.ok()) spdlog::warn("the pool will not outlast a restart: {}", MessageOf(status));
  catalog_->SetState(Catalog::State::kStamped);
}

HostPool::Report HostPool::GetReport() const {
  const absl::MutexLock lock(&error_mutex_);
  return {.capacity_bytes = options_.bytes,
          .ready_bytes = allocator_.capacity(),
          .pinned_bytes = pinned_bytes_,
          .used_bytes = allocator_.used_bytes(),
          .error = error_};
}

}  // namespace kvdepot::memory
