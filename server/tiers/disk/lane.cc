#include "server/tiers/disk/lane.h"

#include <absl/cleanup/cleanup.h>
#include <absl/time/clock.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>

#include "common/status.h"

namespace kvdepot::tiers::disk {
namespace {

// On huge pages, a buffer is one range for the disk, and quick to pin.
std::byte* AllocateBuffers() {
  void* const buffers = std::aligned_alloc(2 * kMiB, Lane::kBufferBytes);
  if (buffers == nullptr) throw std::bad_alloc();
  (void)madvise(buffers, Lane::kBufferBytes, MADV_HUGEPAGE);
  return static_cast<std::byte*>(buffers);
}

absl::Status StatusOf(IoQueue::Direction direction, int result, size_t wanted) {
  if (result == static_cast<int>(wanted)) return absl::OkStatus();
  const std::string action =
      direction == IoQueue::Direction::kRead ? "cannot read" : "cannot write";
  if (result >= 0) {
    return absl::DataLossError(fmt::format("{} more than {} of {} bytes", action, result, wanted));
  }
  errno = -result;
  return SystemError(action);
}

absl::Status Late() { return absl::DeadlineExceededError("the disk did not finish in time"); }

}  // namespace

void AppendPieces(const Folder& folder, size_t record, const Listing& listing,
                  std::vector<Piece>& pieces) {
  const uint64_t file_bytes = folder.manifest().data_file_bytes;
  for (uint64_t offset = 0; offset < listing.bytes; offset += pieces.back().bytes) {
    const uint64_t at = (listing.position + offset) % folder.manifest().ring_bytes();
    const uint64_t bytes =
        std::min({listing.bytes - offset, Lane::kPieceBytes, file_bytes - at % file_bytes});
    pieces.push_back({record, offset, bytes, folder.data(at / file_bytes).get(), at % file_bytes});
  }
}

Lane::Lane(std::unique_ptr<IoQueue> queue, absl::Duration patience)
    : buffers_(AllocateBuffers(), std::free), queue_(std::move(queue)), patience_(patience) {}

Lane::~Lane() {
  for (; running_ > 0; --running_) queue_->Wait(absl::InfiniteFuture());
}

absl::Status Lane::Read(std::span<const Piece> pieces, Take take, absl::Time deadline) {
  const auto finish = [&](const Piece& piece, std::span<std::byte> buffer, absl::Status status) {
    if (status.ok()) {
      take(piece, std::span<const std::byte>(buffer.first(piece.bytes)));
    } else {
      take(piece, std::move(status));
    }
    return absl::OkStatus();
  };
  const auto nothing = [](const Piece&, std::span<std::byte>) {};
  return Run(IoQueue::Direction::kRead, pieces, nothing, finish, deadline);
}

absl::Status Lane::Write(std::span<const Piece> pieces, Fill fill, absl::Time deadline) {
  const auto fill_and_pad = [&](const Piece& piece, std::span<std::byte> buffer) {
    fill(piece, buffer.first(piece.bytes));
    std::ranges::fill(buffer.subspan(piece.bytes), std::byte{0});
  };
  const auto pass_on = [](const Piece&, std::span<std::byte>, absl::Status status) {
    return status;
  };
  return Run(IoQueue::Direction::kWrite, pieces, fill_and_pad, pass_on, deadline);
}

absl::Status Lane::Run(IoQueue::Direction direction, std::span<const Piece> pieces, Fill fill,
                       Finish finish, absl::Time deadline) {
  while (running_ > 0) KVD_RETURN_IF_ERROR(AwaitOne(deadline));
  // Small pieces need a deeper queue to keep a disk busy, and leave room for one.
  uint64_t stride = kBlockBytes;
  for (const Piece& piece : pieces) stride = std::max(stride, WholeBlocks(piece.bytes));
  const size_t depth = std::min(IoQueue::kDepth, kBufferBytes / stride);
  const auto buffer_of = [&](size_t i) {
    return std::span(buffers_.get() + i % depth * stride, WholeBlocks(pieces[i].bytes));
  };

  const absl::Cleanup hold_nothing_back = [this] { queue_->Submit(); };
  for (size_t started = 0, finished = 0; finished < pieces.size();) {
    if (absl::Now() >= deadline) return Late();
    if (started < pieces.size() && started < finished + depth) {
      const Piece& piece = pieces[started];
      fill(piece, buffer_of(started));
      results_[started % depth].reset();
      if (running_++ == 0) last_progress_ = absl::Now();
      queue_->Start(
          {started % depth, direction, piece.file, piece.file_offset, buffer_of(started)});
      ++started;
    } else if (const std::optional<int> result = results_[finished % depth]) {
      const std::span<std::byte> buffer = buffer_of(finished);
      KVD_RETURN_IF_ERROR(
          finish(pieces[finished], buffer, StatusOf(direction, *result, buffer.size())));
      ++finished;
    } else {
      KVD_RETURN_IF_ERROR(AwaitOne(deadline));
    }
  }
  return absl::OkStatus();
}

absl::Status Lane::AwaitOne(absl::Time deadline) {
  const absl::Time stalled_at = last_progress_ + patience_;
  const std::optional<IoQueue::Completion> done = queue_->Wait(std::min(deadline, stalled_at));
  if (!done && deadline < stalled_at) return Late();
  if (!done) return absl::UnavailableError("no answer for " + absl::FormatDuration(patience_));
  results_[done->tag] = done->result;
  --running_;
  last_progress_ = absl::Now();
  return absl::OkStatus();
}

}  // namespace kvdepot::tiers::disk
