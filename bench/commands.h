#pragma once

#include "common/program.h"

namespace kvdepot::bench {

Command AddTransfer(CLI::App& parent);
Command AddLatency(CLI::App& parent);
Command AddOverlap(CLI::App& parent);
Command AddLookup(CLI::App& parent);
Command AddScale(CLI::App& parent);
Command AddStart(CLI::App& parent);
Command AddRestart(CLI::App& parent);
Command AddSoak(CLI::App& parent);
Command AddSoakWorker(CLI::App& parent);
Command AddKernels(CLI::App& parent);
Command AddSizing(CLI::App& parent);
Command AddRequest(CLI::App& parent);
Command AddDisk(CLI::App& parent);
Command AddCluster(CLI::App& parent);
Command AddFetch(CLI::App& parent);

}  // namespace kvdepot::bench
