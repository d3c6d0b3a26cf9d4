#pragma once

// Marks what a CUDA kernel shares with its CPU twin.
#ifdef __CUDACC__
#define KVD_HOST_DEVICE __host__ __device__
#else
#define KVD_HOST_DEVICE
#endif
