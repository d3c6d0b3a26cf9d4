#pragma once

#include <absl/status/status.h>

#include "server/transfer/piece.h"

namespace kvdepot::transfer {

// A load, store or write-back, as a source of pieces. All calls come from its executor's thread.
class Job {
 public:
  enum class Kind { kLoad, kStore, kWriteBack };
  enum class State { kWaiting, kReady, kEnded };

  virtual ~Job() = default;

  virtual Kind kind() const = 0;
  // Called on arrival, and again for as long as the job is waiting. The calls below come only if it
  // becomes ready.
  virtual State Prepare() { return State::kReady; }

  // Owners get equal shares of PCIe.
  virtual uint64_t owner() const = 0;
  // Roughly.
  virtual uint64_t remaining_bytes() const = 0;

  // True at first. It may turn true again when a piece ends.
  virtual bool HasMore() const = 0;
  // Of about `max_cost` or less. It is empty if there turns out to be nothing to copy, or not yet.
  virtual Piece NextPiece(uint64_t max_cost) = 0;
  // Once for each piece, in order.
  virtual void PieceEnded(const Piece& piece, const absl::Status& status) = 0;
  // The last call: there is no more, and nothing is in flight.
  virtual void Finish() = 0;
};

}  // namespace kvdepot::transfer
