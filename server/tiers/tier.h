// The stores below the host pool: a disk and a cluster, behind one interface.

#pragma once

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kvdepot/key.h"
#include "server/memory/allocator.h"
#include "server/tiers/options.h"

namespace kvdepot::tiers {

// One namespace of one tenant: the least that can be purged.
struct Scope {
  Key tenant{};
  Key name_space{};

  bool operator==(const Scope&) const = default;
};

// How much around a scope a purge covers.
enum class Breadth : uint8_t { kEverything = 0, kTenant = 1, kNamespace = 2 };

// Changes with every purge that covers its scope, and lasts through restarts. Each tier has its
// own, and all daemons of one cluster share theirs. It has no order.
using Generation = uint64_t;

// One object. All fields but `memory` are its identity.
struct Record {
  Scope scope;
  Generation generation = 0;
  Key space{};
  Key key{};
  uint64_t bytes = 0;                          // As stored; above 0.
  const memory::Allocation* memory = nullptr;  // Holds at least `bytes`. Contains needs none.
  uint64_t decoded_bytes = 0;                  // The object's own size if it is coded, or else 0.
};

enum class WriteMode {
  kBehind,  // Within the write budget. What is written outlasts the daemon.
  kFlush,   // Past the budget. On a disk, all written so far also outlasts a loss of power.
};

// What became of a batch of writes. Each record counts once.
struct Tally {
  size_t written = 0;
  size_t present = 0;  // Already there, and kept for longer now.
  size_t dropped = 0;  // Over the write budget, larger than the tier, or known to be purged.
  size_t failed = 0;   // Not known to be written, after a fault or at the deadline.

  bool operator==(const Tally&) const = default;
};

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
    uint64_t dropped_writes = 0;
    uint64_t failures = 0;    // One for a damaged record, and one for a fault of a disk or server.
    uint64_t late_calls = 0;  // Cut short by their deadline.
    bool reachable = false;   // When last tried; for a cluster, any of its servers.
    absl::Status last_error;
  };

  virtual ~Tier() = default;

  // One for each scope. Even with no scopes, it finds out whether a cluster is reachable.
  virtual absl::StatusOr<std::vector<Generation>> GenerationsOf(std::span<const Scope> scopes,
                                                                absl::Time deadline) = 0;

  // Whether each record seems to be there.
  virtual std::vector<bool> Contains(std::span<const Record> records, absl::Time deadline) = 0;

  // True where the record's memory now holds exactly what was written under its identity. The
  // memory of the others may hold anything. Earlier records are read first.
  virtual std::vector<bool> Read(std::span<const Record> records, absl::Time deadline) = 0;

  // A tier forgets what it has not been offered for longest, so offer what is in use again.
  virtual Tally Write(std::span<const Record> records, WriteMode mode, absl::Time deadline) = 0;

  // Changes the generation of all scopes that it covers; for good, if it succeeds. The parts of
  // `scope` that are narrower than `breadth` do not matter.
  virtual absl::Status Purge(Breadth breadth, const Scope& scope, absl::Time deadline) = 0;

  // Does no I/O.
  virtual Report GetReport() const = 0;
};

// Locks the folder, and recovers what it holds.
absl::StatusOr<std::unique_ptr<Tier>> OpenDisk(const DiskOptions& options);

// Fails only for bad options: it connects when it is used.
absl::StatusOr<std::unique_ptr<Tier>> OpenCluster(const ClusterOptions& options);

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
