#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

namespace kvdepot::tiers {

enum class IoMode {
  kAuto,      // io_uring and direct I/O, each where it is available.
  kFallback,  // Threads and the page cache.
};

struct DiskOptions {
  std::string path;                  // A folder, made if it is missing.
  uint64_t bytes = 0;                // For all its files together.
  uint64_t write_bytes_per_day = 0;  // An hour's share may go at once. 0 is no limit.
  IoMode io = IoMode::kAuto;
};

// The files are PEM.
struct TlsOptions {
  enum class Mode { kOff, kOn };

  Mode mode = Mode::kOff;
  std::string ca_path;           // Empty for the system's authorities.
  std::string certificate_path;  // These two are for a server that verifies its clients.
  std::string key_path;
  std::string server_name;  // Empty for the host in each server's address.
};

struct ClusterOptions {
  std::vector<std::string> addresses;  // HOST:PORT of one server, or of some nodes of a cluster.
  std::string user;                    // Empty for the default user.
  std::string password;                // Empty for none.
  std::string key_prefix = "kvdepot";
  std::chrono::milliseconds expiry = std::chrono::hours(24);    // From a record's last use.
  std::chrono::milliseconds timeout = std::chrono::seconds(1);  // A server silent so long is down.
  TlsOptions tls;
  std::string helper;  // In place of addresses: the socket of a helper for another kind of store.
};

struct EncryptionOptions {
  // Where records that are not encrypted still count.
  enum class PlainRecords { kDisk, kAll, kNone };

  std::string key;  // Empty for no encryption.
  PlainRecords plain_records = PlainRecords::kDisk;
};

// About the most of the daemon's memory that a tier takes; 0 if the options name none.
uint64_t MemoryFor(const DiskOptions& options);
uint64_t MemoryFor(const ClusterOptions& options);

}  // namespace kvdepot::tiers
