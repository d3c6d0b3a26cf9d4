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
constexpr uint64_t kHugePageBytes = 2 * kMiB;

uint64_t RoundUp(uint64_t value, uint64_t unit) { return (value + unit - 1) / unit * unit; }

// From the start of one segment to the start of the next.
uint64_t PitchOf(const HostPool::Options& options) {
  return RoundUp(options.segment_bytes, kHugePageBytes) + kHugePageBytes;
}

uint64_t SegmentsOf(const HostPool::Options& options) {
  return RoundUp(options.bytes, options.segment_bytes) / options.segment_bytes;
}

// Placement is only a preference, and containers often forbid stating it.
void PreferNode(Extent segment, int node) {
  bitmask* const nodes = numa_bitmask_setbit(numa_allocate_nodemask(), node);
  if (mbind(segment.data(), segment.size(), MPOL_PREFERRED, nodes->maskp, nodes->size + 1, 0) !=
      0) {
    spdlog::debug("{}", MessageOf(SystemError("cannot place the host pool on the GPU's node")));
  }
  numa_bitmask_free(nodes);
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
  return std::unique_ptr<HostPool>(
      new HostPool(std::move(options), {static_cast<std::byte*>(start), length}));
}

HostPool::HostPool(Options options, Extent mapping)
    : options_(std::move(options)), mapping_(mapping), grower_([this] { Grow(); }) {}

HostPool::~HostPool() {
  Stop();
  grower_.join();
  munmap(mapping_.data(), mapping_.size());
}

void HostPool::Grow() {
  const absl::Time start = absl::Now();
  const std::vector<int> nodes = options_.nodes();
  const Extent aligned =
      mapping_.subspan(-reinterpret_cast<uintptr_t>(mapping_.data()) % kHugePageBytes);
  {
    ThreadPool threads(std::clamp(std::thread::hardware_concurrency() / 2, 1U, 8U));
    for (uint64_t i = 0; i < SegmentsOf(options_); ++i) {
      const Extent segment = aligned.subspan(
          i * PitchOf(options_),
          std::min(options_.segment_bytes, options_.bytes - i * options_.segment_bytes));
      threads.Post([this, segment, node = nodes.empty() ? kAnyNode : nodes[i % nodes.size()]] {
        if (const absl::Status status = Prepare(segment, node); !status.ok()) {
          spdlog::error("the host pool stops growing: {}", MessageOf(status));
          Stop();
          const absl::MutexLock lock(&error_mutex_);
          error_.Update(status);
        }
      });
    }
  }
  if (stopping_) return;
  spdlog::info("host pool of {} ready after {:.1f} s", FormatBytes(options_.bytes),
               absl::ToDoubleSeconds(absl::Now() - start));
}

absl::Status HostPool::Prepare(Extent segment, int node) {
  if (node != kAnyNode) PreferNode(segment, node);
  for (size_t at = 0; at < segment.size() && !stopping_; at += kPageBytes) {
    *static_cast<volatile std::byte*>(&segment[at]) = std::byte{0};
  }
  const absl::MutexLock lock(&pin_mutex_);
  if (stopping_) return absl::OkStatus();
  if (pinner_) {
    KVD_RETURN_IF_ERROR(pinner_(segment));
    pinned_bytes_ += segment.size();
  } else {
    unpinned_.push_back(segment);
  }
  allocator_.AddSegment(segment, node);
  return absl::OkStatus();
}

absl::Status HostPool::PinWith(const Pinner& pinner) {
  const absl::MutexLock lock(&pin_mutex_);
  if (!pinner_) pinner_ = pinner;
  for (; !unpinned_.empty(); unpinned_.pop_back()) {
    if (stopping_) return absl::UnavailableError("the host pool has stopped; see the daemon's log");
    KVD_RETURN_IF_ERROR(pinner_(unpinned_.back()));
    pinned_bytes_ += unpinned_.back().size();
  }
  return absl::OkStatus();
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
