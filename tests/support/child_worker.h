// A worker in a process of its own, for tests that kill it.

#pragma once

#include <span>

#include "tests/support/daemon_test.h"

namespace kvdepot::test {

inline constexpr size_t kChildBlocks = 128;  // Of kLargeModel.

// The worker stores PromptKeys(0, 8), takes a lease on it, and then does as `mode` says:
//   idle     sleeps
//   forked   sleeps, as does a forked child that holds all its descriptors
//   storing  stores PromptKeys(n, kChildBlocks) for n = 1, 2, ...
//   rank     sleeps, as rank 1 of a pair
// Returns once it has the lease.
std::unique_ptr<harness::Process> StartChildWorker(Backend backend, const std::string& socket,
                                                   const std::string& mode);

// Makes a worker one of the two ranks of an instance.
void JoinPair(ClientOptions& options, uint32_t rank);

// The child's main function, for the arguments after --child-worker.
int RunChildWorker(std::span<char*> arguments);

}  // namespace kvdepot::test
