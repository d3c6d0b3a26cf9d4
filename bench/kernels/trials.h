// Times one operation of the kernel library at one size, and checks what it wrote.

#pragma once

#include "bench/kernels/rig.h"

namespace kvdepot::bench {

struct KernelTiming {
  uint64_t traffic = 0;  // Bytes read and written.
  double microseconds = 0;
  double baseline_microseconds = 0;  // The plain form's or Triton's; 0 if it did not run.
};

// Bfloat16 tokens in random slots of a cache with 16 a block: 8 heads of 128 in a
// (blocks, 2, slots, heads, dim) tensor, or MLA's 512 + 64.
struct CacheCase {
  bool gather = false;
  bool mla = false;
  bool float8 = false;
};

// The whole destination must be as the plain form leaves it.
absl::StatusOr<KernelTiming> TimeCacheCopy(Rig& rig, CacheCase kind, int tokens);

// 64 heads of 128 in float16, with the log-sum-exp written. The first and the last tokens must
// agree with the CPU twin.
absl::StatusOr<KernelTiming> TimeMerge(Rig& rig, int tokens);

}  // namespace kvdepot::bench
