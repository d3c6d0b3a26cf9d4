// The stores below the host pool: a disk and a cluster, behind one interface.

#pragma once

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/provenance.h"
#include "kvdepot/key.h"
#include "server/memory/allocator.h"
#include "server/tiers/options.h"

namespace kvdepot::tiers {

class Cipher;

// One namespace of one tenant: the least that can be purged.
struct Scope {
  Key tenant{};
  Key name_space{};

  auto operator<=>(const Scope&) const = default;

  template <typename H>
  friend H AbslHashValue(H state, const Scope& scope) {
    return H::combine(std::move(state), scope.tenant, scope.name_space);
  }
};

// How much around a scope a purge covers.
enum class Breadth : uint8_t { kEverything = 0, kTenant = 1, kNamespace = 2 };

// Changes with every purge that covers its scope, and lasts through restarts. Each tier has its
// own, and all daemons of one cluster share theirs. It has no order.
using Generation = uint64_t;

// A generation, and what tells a purge from a tier that has lost its contents.
struct Lineage {
  // Whether the tier has lost all that `earlier` rested on, and has not been purged since.
  bool FollowsLossOf(const Lineage& earlier) const;

  Generation generation = 0;
  std::array<Key, 3> tokens{};  // By breadth. Zeros in a tier that cannot tell.
};

// Where an object stands among others. It guides a write, and a read ignores it.
struct Placement {
  uint32_t prompt = 0;  // Equal for all chunks that descend from one first chunk.
  uint32_t chunk = 0;   // Its position in the prompt.
  uint32_t branch = 0;  // Equal for the chunks that should share a drive.
  bool was_hit = false;
};

// One object. The fields up to `decoded_bytes`, but for `memory`, are its identity.
struct Record {
  Scope scope;
  Generation generation = 0;
  Key space{};
  Key key{};
  uint64_t bytes = 0;                          // As stored; above 0.
  const memory::Allocation* memory = nullptr;  // Holds at least `bytes`. Contains needs none.
  uint64_t decoded_bytes = 0;                  // The object's own size if it is coded, or else 0.
  Placement placement;
  Provenance provenance;  // For a write.
  uint32_t oldest = 0;    // A copy that was stored before this counts as absent.
  // If not null, Contains and Read put here what they learn of a copy, even of one that is too old.
  Provenance* found = nullptr;
  // The keys just before it in its prompt, the nearest last, as far as they are known. A tier that
  // packs neighbours together needs them to write a pack, and to find the start of one.
  std::span<const Key> ancestors;
  const Cipher* cipher = nullptr;  // See Encrypted. It is a part of the identity.
};

enum class WriteMode {
  kBehind,  // Within the write budget. What is written outlasts the daemon.
  kFlush,   // Past the budget. On a disk, all written so far also outlasts a loss of power.
};

// What became of a record that was offered.
enum class Outcome : uint8_t {
  kFailed,  // Not known to be written, after a fault or at the deadline.
  kWritten,
  kPresent,  // Already there, and kept for longer now.
  kOverBudget,
  kNoRoom,  // It is larger than the tier, or would overwrite what is held.
  kPurged,  // Its generation is known to be over.
};

struct Amount {
  Amount& operator+=(const Amount& other) {
    records += other.records;
    bytes += other.bytes;
    return *this;
  }

  uint64_t records = 0;
  uint64_t bytes = 0;
};

// A pass over all the records of a tier. What is written meanwhile may be left out.
struct Sweep {
  enum Action {
    kCount,
    kDrop,   // Frees their room on a disk. A cluster frees it by eviction.
    kErase,  // Also overwrites all of a disk that holds no live record; deletes from a cluster.
  };

  Action action = kCount;
  // Both may be called on several threads.
  std::function<bool(const Scope&, const Provenance&)> selects;
  std::function<bool()> is_wanted;  // The pass fails once this is false.
};

// A disk keeps the most recently offered records that fill this share of it, unless they leave
// no gap that is large enough for a new one.
inline constexpr double kProtectedShare = 15.0 / 16;

// Every call is thread-safe, blocks, and returns by its deadline. After that, the records' memory
// is never touched again. A fault is a miss; what has failed is then left alone for a while, and
// calls that need it fail at once.
class Tier {
 public:
  struct Report {
    std::string name;  // "disk" or "cluster".
    std::string mode;  // How it does its I/O, in words.
    // These three are 0 for a cluster, which other daemons fill too.
    uint64_t capacity_bytes = 0;
    uint64_t used_bytes = 0;
    uint64_t records = 0;
    uint64_t read_bytes = 0;
    uint64_t written_bytes = 0;
    uint64_t failures = 0;    // One for a damaged record, and one for a fault of a disk or server.
    uint64_t late_calls = 0;  // Cut short by their deadline.
    bool reachable = false;   // When last tried; for a cluster, any of its servers.
    absl::Status last_error;
  };

  virtual ~Tier() = default;

  // One for each scope. Even with no scopes, it finds out whether a cluster is reachable.
  virtual absl::StatusOr<std::vector<Lineage>> LineagesOf(std::span<const Scope> scopes,
                                                          absl::Time deadline) = 0;
  absl::StatusOr<std::vector<Generation>> GenerationsOf(std::span<const Scope> scopes,
                                                        absl::Time deadline);

  // Whether each record seems to be there.
  virtual std::vector<bool> Contains(std::span<const Record> records, absl::Time deadline) = 0;

  // True where the record's memory now holds exactly what was written under its identity. The
  // memory of the others may hold anything. Earlier records are read first.
  virtual std::vector<bool> Read(std::span<const Record> records, absl::Time deadline) = 0;

  // A tier forgets what it has not been offered for longest, so offer what is in use again.
  virtual std::vector<Outcome> Write(std::span<const Record> records, WriteMode mode,
                                     absl::Time deadline) = 0;
  // While it holds, a disk overwrites nothing that has been offered since the hold began.
  virtual void Hold(bool /*hold*/) {}

  // The share of one drive that a record of this size takes, or of its tenant's quota there if that
  // is more; 0 if the tier does not know its size.
  virtual double ShareOf(uint64_t /*bytes*/, const Key& /*tenant*/) const { return 0; }
  // How many branches a write should have in order to keep all drives busy.
  virtual size_t branches_at_once() const { return 1; }
  // A tier that takes longer than this to say whether it has one chunk has stalled.
  virtual absl::Duration answer_time() const { return absl::Milliseconds(100); }

  // Changes the generation of all scopes that it covers; for good, if it succeeds. The parts of
  // `scope` that are narrower than `breadth` do not matter.
  virtual absl::Status Purge(Breadth breadth, const Scope& scope, absl::Time deadline) = 0;

  // Returns what was selected. It is slow, and has a deadline for each step.
  virtual absl::StatusOr<Amount> Run(const Sweep& sweep) = 0;

  // A note is a text that the daemon keeps beside the records. Each folder of a disk has a copy,
  // and reading gives all that there are. A write fails unless it reaches all.
  virtual absl::StatusOr<std::vector<std::string>> ReadNote(const std::string& name,
                                                            absl::Time deadline) = 0;
  virtual absl::Status WriteNote(const std::string& name, const std::string& text,
                                 absl::Time deadline) = 0;

  // These two are for a disk. Beyond its quota, a tenant loses the records that it has not offered
  // for longest.
  virtual std::map<Scope, Amount> Holdings() const { return {}; }
  virtual void SetQuota(const Key& /*tenant*/, std::optional<uint64_t> /*bytes*/) {}

  // Does no I/O.
  virtual Report GetReport() const = 0;
};

// Locks the folder, and recovers what it holds.
absl::StatusOr<std::unique_ptr<Tier>> OpenDisk(const DiskOptions& options);

// One tier over several folders. It goes on without those that fail to open, unless all do or
// another daemon has one.
absl::StatusOr<std::unique_ptr<Tier>> OpenDisks(std::span<const DiskOptions> folders);

// Whether a call to a cluster failed because nothing listens at a server's address.
bool IsConnectionRefused(const absl::Status& error);

// Fails only for bad options: it connects when it is used.
absl::StatusOr<std::unique_ptr<Tier>> OpenCluster(const ClusterOptions& options);

// The same tier, with all that it writes encrypted. Whoever can write to the tier's store can plant
// a plain record, so those count only if `reads_plain` is set.
std::unique_ptr<Tier> Encrypted(std::unique_ptr<Tier> tier, std::string_view secret,
                                bool reads_plain);

// One thing that a probe saw. Unless it is fine, the text names the fix.
struct Finding {
  enum Level { kFine, kWarning, kProblem };

  Level level = kFine;
  std::string text;
};

// Whether a tier would work with these options. Changes nothing, so a daemon may be using it.
std::vector<Finding> Probe(const DiskOptions& options);
std::vector<Finding> Probe(const ClusterOptions& options);

}  // namespace kvdepot::tiers
