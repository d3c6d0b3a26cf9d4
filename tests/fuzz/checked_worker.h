#pragma once

#include <map>
#include <optional>

#include "server/depot/depot.h"
#include "tests/fuzz/memory_model.h"

namespace kvdepot::fuzz {

// A worker of a real depot in this process. Its messages take the daemon's way from the parsing on,
// and after each transfer every byte of its memory is compared with the model.
class CheckedWorker {
 public:
  // What the descriptor socket would have delivered, after the two regions.
  enum Descriptor : uint32_t { kControlBlock = 2, kUnsealable, kEmpty };
  // Every control entry is open and ready under this serial.
  static constexpr uint32_t kSerial = 1;
  // Region 1 starts with the slots 0, 1, 2 and so on, in this many bytes.
  static constexpr size_t kSlotBufferBytes = 512;

  // With `staged`, the depot has a stand-in for the GPU cache.
  CheckedWorker(v1::AttachRequest request, bool staged);
  CheckedWorker(const CheckedWorker&) = delete;
  ~CheckedWorker();

  // The rest requires this: it is attached, with memory that the model covers.
  bool CanTransfer() const;

  // Valid addresses for `keys`, as blocks or as slots, drawn from the seed. Unset if there are too
  // few blocks, or if the copy would be slow.
  std::optional<v1::Transfer> ValidTransfer(const std::string& keys, uint64_t seed) const;

  // Both replace an attachment of the right length with the real one. They return whether the
  // transfer succeeded.
  bool Store(v1::StoreRequest message);
  bool Load(v1::LoadRequest message);  // Lease 1 stands for that of a lookup.

 private:
  absl::Status Attach();
  template <typename Response, typename Request>
  absl::StatusOr<Response> Call(Request& message, const Image& before, Image& after);
  uint64_t LeaseOn(const std::string& keys);

  depot::Depot& depot_;
  const v1::AttachRequest request_;
  std::shared_ptr<const depot::Attachment> attachment_;
  v1::AttachResponse response_;
  // By key and layer. Unset if it cannot be known whether, or from where, the bytes were stored.
  std::map<std::pair<std::string, uint32_t>, std::optional<std::string>> stored_;
};

}  // namespace kvdepot::fuzz
