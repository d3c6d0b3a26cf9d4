#include "server/memory/host_pool.h"

#include <absl/time/clock.h>
#include <spdlog/spdlog.h>

#include <algorithm>

#include "common/status.h"
#include "common/text.h"

namespace kvdepot::memory {
namespace {

size_t PagingThreads() { return std::clamp(std::thread::hardware_concurrency() / 2, 1U, 8U); }

}  // namespace

absl::StatusOr<std::unique_ptr<HostPool>> HostPool::Create(Options options) {
  options.bytes -= options.bytes % kPageBytes;
  options.segment_bytes -= options.segment_bytes % kPageBytes;
  std::unique_ptr<HostPool> pool(new HostPool(std::move(options)));
  if (!pool->options_.path.empty()) {
    KVD_RETURN_IF_ERROR(Within("host_pool.path", pool->OpenFolder()));
  }
  KVD_ASSIGN_OR_RETURN(Segments fresh,
                       pool->Reserve(pool->capacity_ - pool->allocator_.capacity()));
  pool->threads_->Post(
      [&pool = *pool, fresh = std::move(fresh)]() mutable { pool.Start(std::move(fresh)); });
  return pool;
}

HostPool::~HostPool() {
  Stop();
  threads_.reset();
  StampSegments();
}

absl::Status HostPool::OpenFolder() {
  KVD_ASSIGN_OR_RETURN(folder_, PoolFolder::Open(options_.path));
  KVD_RETURN_IF_ERROR(folder_->CheckRoom(RoomFor(options_.bytes)));
  KVD_ASSIGN_OR_RETURN(Recovered recovered,
                       Recover(*folder_, options_.bytes, options_.segment_bytes));
  if (recovered.left_out > 0) {
    spdlog::warn("{} objects lay beyond the pool's new size, and are dropped", recovered.left_out);
  }
  catalog_ = std::move(recovered.catalog);
  recovered_ = std::move(recovered.records);
  allocator_.KeepRecordsIn(*catalog_);
  const absl::MutexLock lock(&mutex_);
  for (auto& [number, kept] : recovered.segments) {
    allocator_.AddSegment(kept.segment.memory(), kept.segment.FindNode(), number, kept.used);
    segments_.emplace(number, Entry{std::move(kept.segment)});
  }
  return absl::OkStatus();
}

absl::StatusOr<HostPool::Segments> HostPool::Reserve(uint64_t bytes) {
  Segments fresh;
  const absl::MutexLock lock(&mutex_);
  for (uint32_t number = 0; bytes > 0; ++number) {
    if (segments_.contains(number)) continue;
    KVD_ASSIGN_OR_RETURN(Segment segment,
                         Segment::Reserve(std::min(bytes, options_.segment_bytes)));
    bytes -= segment.memory().size();
    fresh.emplace(number, std::move(segment));
  }
  return fresh;
}

void HostPool::Start(Segments fresh) {
  const absl::Time start = absl::Now();
  nodes_ = options_.nodes();
  {
    ThreadPool threads("host-pool", PagingThreads());
    const absl::MutexLock lock(&mutex_);
    for (const auto& [number, entry] : segments_) {
      threads.Post([this, &kept = entry.segment] { kept.FaultIn(stopping_); });
    }
  }
  if (!stopping_) StampSegments();
  const absl::Status status = Add(std::move(fresh));
  if (status.ok()) {
    spdlog::info("host pool of {} ready after {:.1f} s", FormatBytes(options_.bytes),
                 absl::ToDoubleSeconds(absl::Now() - start));
  } else if (!stopping_) {
    spdlog::error("the host pool stops growing: {}", MessageOf(status));
    SetError(growth_error_, status);
  }
  started_.Notify();
}

absl::Status HostPool::Add(Segments fresh) {
  absl::Mutex mutex;
  absl::Status failure;
  const auto update = [&](const absl::Status& status) {
    const absl::MutexLock lock(&mutex);
    failure.Update(status);
    return failure.ok();
  };
  {
    ThreadPool threads("host-pool", PagingThreads());
    for (auto& entry : fresh) {
      threads.Post([&] {
        if (update(absl::OkStatus())) update(Add(entry.first, std::move(entry.second)));
      });
    }
  }
  return failure;
}

absl::Status HostPool::Add(uint32_t number, Segment segment) {
  const int node = nodes_.empty() ? kAnyNode : nodes_[number % nodes_.size()];
  RunOnNode(node);
  if (folder_) KVD_RETURN_IF_ERROR(folder_->ReplaceSegment(number, segment.memory()));
  segment.Populate(stopping_);
  Entry entry{std::move(segment)};

  const absl::MutexLock lock(&mutex_);
  if (stopping_) return absl::UnavailableError("the daemon is shutting down");
  if (folder_) KVD_RETURN_IF_ERROR(folder_->Stamp(number, catalog_->stamp()));
  if (pinner_.pin) KVD_RETURN_IF_ERROR(Pin(number, entry));
  allocator_.AddSegment(entry.segment.memory(), node, number);
  segments_.emplace(number, std::move(entry));
  return absl::OkStatus();
}

void HostPool::PinWith(Pinner pinner) {
  threads_->Post([this, pinner = std::move(pinner)] {
    {
      const absl::MutexLock lock(&mutex_);
      if (!pinner_.pin) pinner_ = pinner;
    }
    absl::StatusOr<bool> more = true;
    while (more.value_or(false) && !stopping_) more = PinNext();
    if (!more.ok()) spdlog::error("copies will be slow: {}", MessageOf(more.status()));
    SetError(pin_error_, more.status());
  });
}

absl::StatusOr<bool> HostPool::PinNext() {
  const absl::MutexLock lock(&mutex_);
  for (auto& [number, entry] : segments_) {
    if (entry.pinned || entry.retired) continue;
    KVD_RETURN_IF_ERROR(Pin(number, entry));
    return true;
  }
  return false;
}

absl::Status HostPool::Pin(uint32_t number, Entry& entry) {
  const absl::Time start = absl::Now();
  KVD_RETURN_IF_ERROR(pinner_.pin(entry.segment.memory()));
  // Pinning holds a lock of the GPU driver, which is not fair. Without this pause, attaches and
  // copies would wait until the whole pool is pinned.
  absl::SleepFor(absl::Now() - start);
  entry.pinned = true;
  pinned_bytes_ += entry.segment.memory().size();
  // Pinning faults in whatever the kernel had swapped out. StampSegments reports a failure.
  if (folder_) folder_->Stamp(number, catalog_->stamp()).IgnoreError();
  return absl::OkStatus();
}

absl::Status HostPool::Resize(uint64_t bytes) {
  started_.WaitForNotification();
  bytes -= bytes % kPageBytes;
  // The last segments go whole, and a shorter one makes up the difference.
  uint64_t staying = allocator_.capacity();
  uint64_t mapped = 0;
  std::vector<uint32_t> leaving;
  {
    const absl::MutexLock lock(&mutex_);
    for (auto next = segments_.end(); next != segments_.begin();) {
      const auto& [number, entry] = *--next;
      mapped += entry.segment.memory().size();
      if (entry.retired || staying <= bytes) continue;
      staying -= entry.segment.memory().size();
      leaving.push_back(number);
    }
  }
  if (folder_) KVD_RETURN_IF_ERROR(folder_->CheckRoom(mapped + bytes - staying));
  KVD_ASSIGN_OR_RETURN(Segments fresh, Reserve(bytes - staying));

  capacity_ = bytes;
  absl::Status status = Add(std::move(fresh));
  if (status.ok()) {
    const absl::MutexLock lock(&mutex_);
    for (const uint32_t number : leaving) {
      segments_.at(number).retired = true;
      allocator_.Retire(number);
    }
  }
  capacity_ = allocator_.capacity();
  SetError(growth_error_, absl::OkStatus());
  return status;
}

absl::StatusOr<bool> HostPool::ReleaseRetired() {
  bool all = true;
  const absl::MutexLock lock(&mutex_);
  for (auto next = segments_.begin(); next != segments_.end();) {
    auto& [number, entry] = *next++;
    if (!entry.retired) continue;
    if (!allocator_.IsDrained(number)) {
      all = false;
      continue;
    }
    if (entry.pinned) {
      KVD_RETURN_IF_ERROR(pinner_.unpin(entry.segment.memory()));
      entry.pinned = false;
      pinned_bytes_ -= entry.segment.memory().size();
    }
    if (folder_) KVD_RETURN_IF_ERROR(folder_->RemoveSegment(number));
    allocator_.RemoveSegment(number);
    segments_.erase(std::prev(next));
  }
  return all;
}

void HostPool::StampSegments() {
  if (!catalog_) return;
  const absl::MutexLock lock(&mutex_);
  absl::Status status;
  for (const auto& [number, entry] : segments_) {
    status.Update(folder_->Stamp(number, catalog_->stamp()));
  }
  if (!status.ok()) spdlog::warn("the pool will not outlast a restart: {}", MessageOf(status));
  catalog_->SetState(Catalog::State::kStamped);
}

void HostPool::SetError(absl::Status& error, const absl::Status& status) {
  const absl::MutexLock lock(&error_mutex_);
  error = status;
}

HostPool::Report HostPool::GetReport() const {
  const absl::MutexLock lock(&error_mutex_);
  return {.capacity_bytes = capacity_,
          .ready_bytes = allocator_.capacity(),
          .pinned_bytes = pinned_bytes_,
          .used_bytes = allocator_.used_bytes(),
          .error = growth_error_.ok() ? pin_error_ : growth_error_};
}

}  // namespace kvdepot::memory
