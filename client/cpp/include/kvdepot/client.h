// The worker's side of kvdepot. docs/client.md has a full example.

#pragma once

#include <absl/status/statusor.h>

#include <chrono>
#include <future>
#include <map>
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
  std::string socket;  // Empty to look for the daemon, as the CLI does.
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

  // A daemon that does not answer for this long is taken for frozen, and the lookup misses.
  std::chrono::milliseconds lookup_timeout{500};

  // The UUID of a GPU on which the daemon takes its memory, for good, before this client is
  // attached. An engine that fills the GPU does this, without a layout, before it measures.
  std::string reserve_gpu;

  // How long a lookup may take while a live daemon fetches its hit from a lower tier. If it is
  // unset, the daemon decides; but a `lookup_timeout` other than the default then limits this too.
  std::optional<std::chrono::milliseconds> fetch_timeout;

  // Neither of these decides what is shared. Operators see the first in place of the model. The
  // second names the options that the keys cover, so that they can be told which one has changed.
  std::string display_name;
  std::map<std::string, std::string> key_options;

  // The engine's number of ranks, given here and not in the namespace so that engines of other
  // tensor-parallel sizes share its objects. Every layer must then give its `heads`.
  uint32_t instance_ranks = 0;
};

// How the daemon is set up.
struct DaemonInfo {
  uint64_t host_pool_bytes = 0;
  uint64_t gpu_bytes = 0;  // About what it takes on each GPU in use, with its CUDA context.
  std::string codec;
  bool has_lower_tiers = false;
};

// Which ranks a lookup is about. Where that is not all of them, the engine must resume from a
// length that is in the `lengths` of every hit. The numbers are those of the protocol.
enum class LookupRanks {
  kAll = 0,
  kLocal = 1,  // Those that have attached to this daemon, for an engine that spans machines.
  kOwn = 2,    // Only the caller, for an engine whose ranks each ask for themselves.
};

// What an engine may add to a lookup.
struct LookupOptions {
  // These chunks have just missed under other keys. The daemon's hit rate counts what they hit, but
  // does not count their tokens as asked for again.
  bool second_try = false;
  // How fast the engine would compute them, if it knows. A slower fetch is then given up.
  double prefill_tokens_per_second = 0;
  // Names the conversation, which helps eviction to follow it from turn to turn.
  std::string session;
  uint32_t prefills = 1;  // The requests that would share that rate, this one included.
  std::string salt;       // The keys' salt, so that a purge by salt finds them.

  // The rest is for `kvdepot explain`.
  std::string request_id;
  uint32_t first_chunk = 0;   // How many the engine holds, and has left out of the keys.
  std::optional<Key> parent;  // The key of the last of those.
  std::string prompt_id;      // A hash of the prompt's start that does not cover `key_options`.

  LookupRanks ranks = LookupRanks::kAll;
};

// The longest prefix that every rank can resume from.
struct Hit {
  uint32_t chunks = 0;
  uint64_t lease = 0;   // Any rank of the instance may load under it. Load it or release it.
  absl::Status status;  // Set if the miss is due to a failure.
  // The prefix that is cached but for a window or a recurrent state. If it is longer than the hit,
  // store those for its end, where this prompt leaves an earlier one.
  uint32_t shared_chunks = 0;
  // The parts of the hit that were fetched from the lower tiers.
  uint32_t disk_chunks = 0;
  uint32_t cluster_chunks = 0;
  // With kOwn, or if there are remote ranks: every length from which the ranks can resume, in
  // ascending order. The lease serves each, but keeps only the longest one's windows from eviction.
  std::vector<uint32_t> lengths;
  std::vector<uint32_t> remote_ranks;  // The ranks that kLocal has left out.
  // From Locate, for each key: bit 0 is set if the host pool has it, and bit 1 if the disk does.
  std::vector<uint8_t> places;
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
  std::string salt;  // As in LookupOptions.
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
  std::future<Hit> Lookup(std::span<const Key> keys, const LookupOptions& options);
  // Gives up a lease for all ranks. One that has ended is ignored.
  void Release(uint64_t lease);

  // Hints. Each result has the leading chunks that the host pool then holds, and no lease. It need
  // not be waited for.
  //
  // Makes a prompt's chunks the last to be evicted for up to 24 hours, also if they are stored
  // later. Under a name that is in use, it adds the keys and never shortens the time.
  std::future<Hit> Retain(const std::string& name, std::span<const Key> keys,
                          std::chrono::milliseconds time);
  // Ends that early, whichever engine of the namespace asked for it. An unknown name is ignored.
  std::future<Hit> ReleaseRetained(const std::string& name);
  // Brings what a lookup of these keys would need from the lower tiers into the host pool.
  std::future<Hit> Prefetch(std::span<const Key> keys, const std::string& salt = "");

  // Says in Hit::places which of these chunks, of any prompts, the machine holds. It changes
  // nothing. Give a salt for each key, or none.
  std::future<Hit> Locate(std::span<const Key> keys, std::span<const std::string> salts = {});

  Operation Load(const LoadRequest& request);
  Operation Store(const StoreRequest& request);

 private:
  class Impl;

  explicit Client(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace kvdepot
