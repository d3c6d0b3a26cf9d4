// The words in shared memory through which a worker orders and revokes one transfer. They work
// while the other process is frozen. The layout is part of the protocol: see docs/protocol.md.

#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

#include "kvdepot/key.h"

namespace kvdepot {

// The worker opens an entry under a fresh serial. Before the daemon writes to any chunk it claims
// that chunk here, and it cannot claim once the worker has revoked. So after Revoke() only the
// chunks still claimed can change, and that range only shrinks.
class alignas(64) ControlEntry {
 public:
  static constexpr uint32_t kMaxSerial = (1U << 29) - 1;
  static constexpr uint32_t kAllLayers = (1U << 11) - 1;

  // What a transfer that succeeded did. The numbers are those of its response.
  struct Receipt {
    uint64_t bytes = 0;
    uint32_t stored_objects = 0;
    uint32_t present_objects = 0;
    uint32_t skipped_objects = 0;
    uint32_t shed_objects = 0;
  };

  // The worker's side.

  // Requires that nothing is claimed by a live daemon.
  void Open(uint32_t serial) {
    ready_ = slots_read_ = succeeded_ = 0;
    progress_ = ProgressAt(serial, 0);
    claim_ = uint64_t{serial} << kSerialShift;
  }
  void Revoke(uint32_t serial) {
    uint64_t word = claim_;
    while (SerialOf(word) == serial && !claim_.compare_exchange_weak(word, word | kRevoked)) {
    }
  }
  ChunkRange Claimed(uint32_t serial) const {
    const uint64_t word = claim_;
    if (SerialOf(word) != serial) return {};
    return {.first = static_cast<uint32_t>(word & kChunkMask),
            .end = static_cast<uint32_t>((word >> kEndShift) & kChunkMask)};
  }
  // Whether the daemon has no claim of any kind, so that the entry may be reused.
  bool IsUnclaimed(uint32_t serial) const { return Claimed(serial) == ChunkRange{}; }
  // Writing the serial here, from the CPU or from a stream, marks the ordering point.
  std::atomic<uint32_t>& ready() { return ready_; }
  bool SlotsWereRead(uint32_t serial) const { return slots_read_ == serial; }

  // A stream waits for a load's first layers until this word has reached ProgressAt, by a signed
  // difference. It only grows, so a wait also ends when the entry has moved on to a later serial.
  std::atomic<uint32_t>& progress() { return progress_; }
  static uint32_t ProgressAt(uint32_t serial, uint32_t layers) {
    return serial * (kAllLayers + 1) + layers;
  }
  bool HasReached(uint32_t serial, uint32_t layers) const {
    return static_cast<int32_t>(progress_ - ProgressAt(serial, layers)) >= 0;
  }
  // Ends every wait, whatever has been loaded.
  void ReleaseWaits(uint32_t serial) { progress_ = ProgressAt(serial, kAllLayers); }

  // Tells of a success sooner than the response does, which has threads to wake on its way.
  std::optional<Receipt> ReceiptOf(uint32_t serial) const {
    return succeeded_ == serial ? std::optional(receipt_) : std::nullopt;
  }

  // The daemon's side.

  bool IsReady(uint32_t serial) const { return ready_ == serial; }
  // If this holds after a copy has ended, the worker had not yet reused what the copy read.
  bool IsLive(uint32_t serial) const {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    return IsLive(claim_, serial);
  }
  // Replaces the claimed range. Fails if the transfer was revoked.
  bool Claim(uint32_t serial, ChunkRange chunks) {
    uint64_t word = claim_;
    return IsLive(word, serial) && claim_.compare_exchange_strong(word, With(word, chunks));
  }
  // Narrows the claimed range, revoked or not.
  void Narrow(uint32_t serial, ChunkRange chunks) {
    uint64_t word = claim_;
    // A correct worker changes the word at most once, so two tries are enough.
    for (int attempt = 0; attempt < 2 && SerialOf(word) == serial; ++attempt) {
      if (claim_.compare_exchange_strong(word, With(word, chunks))) return;
    }
  }
  void MarkSlotsRead(uint32_t serial) {
    if (IsLive(serial)) slots_read_ = serial;
  }
  // Does nothing once the worker has released its waits.
  void MarkLayersLoaded(uint32_t serial, uint32_t layers) {
    uint32_t word = progress_;
    if (word - ProgressAt(serial, 0) < layers) {
      progress_.compare_exchange_strong(word, ProgressAt(serial, layers));
    }
  }
  // It claims first, which keeps the worker from reusing the entry while the receipt is half
  // written.
  void MarkSucceeded(uint32_t serial, const Receipt& receipt) {
    if (!Claim(serial, kReceiptClaim)) return;
    receipt_ = receipt;
    succeeded_ = serial;
    MarkLayersLoaded(serial, kAllLayers);
    Narrow(serial, {});
  }

 private:
  static constexpr int kEndShift = 17;
  static constexpr int kSerialShift = 34;
  static constexpr uint64_t kChunkMask = (1U << kEndShift) - 1;
  static constexpr uint64_t kRevoked = uint64_t{1} << 63;

  static constexpr ChunkRange kReceiptClaim = {1, 1};  // No chunk, yet not the idle {0, 0}.

  static uint32_t SerialOf(uint64_t word) { return (word >> kSerialShift) & kMaxSerial; }
  static bool IsLive(uint64_t word, uint32_t serial) { return word >> kSerialShift == serial; }
  static uint64_t With(uint64_t word, ChunkRange chunks) {
    return (word >> kSerialShift << kSerialShift) | uint64_t{chunks.end} << kEndShift |
           chunks.first;
  }

  std::atomic<uint64_t> claim_;
  std::atomic<uint32_t> ready_;
  std::atomic<uint32_t> slots_read_;
  Receipt receipt_;
  std::atomic<uint32_t> succeeded_;
  std::atomic<uint32_t> progress_;
};

static_assert(sizeof(ControlEntry) == 64 && std::atomic<uint64_t>::is_always_lock_free);

}  // namespace kvdepot
