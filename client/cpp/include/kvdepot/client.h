// The worker's side of kvdepot. docs/client.md has a full example.

#pragma once

#include <absl/status/statusor.h>

#include <chrono>
#include <future>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "kvdepot/key.h"
#include "kvdepot/layout.h"
#include "kvdepot/operation.h"
#include "kvdepot/shared_memory.h"

struct CUstream_st;

namespace kvdepot {

struct ClientOptions {
  std::string socket;  // Empty for the daemon's default.
  Namespace name_space;
  std::string tenant;    // Empty for the one that the token or the user is bound to, or "default".
  std::string token;     // The tenant's secret, if the daemon's settings give it one.
  std::string instance;  // One name for all of an engine's ranks and its scheduler.
  uint32_t rank = 0;
  uint32_t chunk_tokens = 0;  // 0 for the least common multiple of the groups' tokens per block.

  // None for a scheduler. GPU memory must stay allocated until the client has been destroyed.
  std::optional<Layout> layout;
  // Arrays, on the layout's device, that transfers may name as slot buffers.
  std::vector<std::span<const int64_t>> slot_buffers;
  // What holds those tensors and arrays that are in host memory.
  std::vector<SharedMemory> host_memory;

  std::chrono::milliseconds lookup_timeout{500};

  // The UUID of a GPU on which the daemon takes its memory, for good, before this client is
  // attached. An engine that fills the GPU does this, without a layout, before it measures.
  std::string reserve_gpu;
};

// How the daemon is set up.
struct DaemonInfo {
  uint64_t host_pool_bytes = 0;
  uint64_t gpu_bytes = 0;  // About what it takes on each GPU in use, with its CUDA context.
  std::string codec;
  bool has_lower_tiers = false;
};

// The longest prefix that every rank can resume from.
struct Hit {
  uint32_t chunks = 0;
  uint64_t lease = 0;   // Any rank of the instance may load under it. Load it or release it.
  absl::Status status;  // Why it is a miss, if that is not the cache's content.
  // The prefix that is cached but for a window or a recurrent state. If it is longer than the hit,
  // store those for its end, where this prompt leaves an earlier one.
  uint32_t shared_chunks = 0;
};

// Where one engine group keeps the chunks of a transfer. A negative number means "none".
struct Blocks {
  std::span<const int64_t> ids;  // One for each block.
};
struct Slots {
  std::span<const int64_t> slots;  // One for each token.
};
struct SlotBuffer {
  const int64_t* slots;  // In one of ClientOptions::slot_buffers; read after the ordering point.
};
using Addresses = std::variant<Blocks, Slots, SlotBuffer>;

// The spans in these are not needed once the call has returned.
struct LoadRequest {
  std::span<const Key> keys;         // Consecutive chunks, up to where the engine resumes.
  std::vector<Addresses> addresses;  // One for each engine group.
  uint64_t lease = 0;                // 0 loads whatever is still cached.
  bool keep_lease = false;           // For a hit that is loaded in several calls.
  bool by_layer = false;             // In the layout's order; see Operation::WaitForLayer.
  // The copy waits for all that is now enqueued on this CUDA stream. Unset: the blocks are idle.
  std::optional<CUstream_st*> after;
  std::chrono::milliseconds timeout = std::chrono::seconds(30);
};
struct StoreRequest {
  std::span<const Key> keys;         // From the start of the prompt, or from `keys_from`.
  uint32_t first_chunk = 0;          // In the prompt. Those before it are not stored.
  std::vector<Addresses> addresses;  // One for each engine group, from the first chunk on.
  bool ends_request = false;         // A later request may resume after the last key.
  // The loads on top of which this KV is computed. If one of them fails, nothing is stored. Without
  // `after`, they must have ended.
  std::vector<Operation> depends_on;
  std::optional<CUstream_st*> after;
  std::chrono::milliseconds timeout = std::chrono::seconds(30);
  // The chunk whose key comes first. Of the keys before `first_chunk`, only the last is needed.
  uint32_t keys_from = 0;
};

// One rank's or scheduler's attachment. It attaches in the background, and again whenever the
// daemon has gone and come back; meanwhile lookups miss and transfers fail, both at once. No call
// but the destructor and the two waits below waits for the daemon. Thread-safe.
//
// In a process that was forked while a client was open, every client and operation fails at once.
class Client {
 public:
  // Fails only if the memory cannot be exported, the timeout is out of range, or after such a fork.
  static absl::StatusOr<std::unique_ptr<Client>> Create(const ClientOptions& options);

  // Cancels what is pending, and gives the daemon two seconds to let go of the memory.
  ~Client();

  // Returns why it is not attached; early, if the daemon has refused the options or this user.
  absl::Status WaitUntilAttached(std::chrono::milliseconds timeout) const;
  // Waits as that does, and returns false if the time ran out. It is for waiting in slices.
  bool AttachWaitEndsWithin(std::chrono::milliseconds time) const;

  // Tokens under one key.
  uint32_t chunk_tokens() const;

  // Nothing while it is not attached, or if the daemon is too old to tell.
  std::optional<DaemonInfo> daemon_info() const;

  // Leave out leading chunks that the engine already holds.
  std::future<Hit> Lookup(std::span<const Key> keys);
  // A `second_try` is for chunks that have just missed under other keys. The daemon's hit rate
  // counts what it hits, but does not count its tokens as asked for again.
  std::future<Hit> Lookup(std::span<const Key> keys, bool second_try);
  // Gives up a lease for all ranks. One that has ended is ignored.
  void Release(uint64_t lease);

  Operation Load(const LoadRequest& request);
  Operation Store(const StoreRequest& request);

 private:
  class Impl;

  explicit Client(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace kvdepot
