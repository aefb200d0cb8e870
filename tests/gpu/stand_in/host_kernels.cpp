// Runs the kernels' own source on the host: every thread of a launch, in a shuffled order.
#include <algorithm>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

static thread_local struct { unsigned x; } threadIdx, blockIdx, blockDim;
#define __device__
#define __global__
#define __forceinline__ inline
static void __threadfence() {}
static unsigned atomicExch(unsigned* word, unsigned value) { return std::exchange(*word, value); }

#include "kernels.cu"

template <typename Thread> static void launch(u64 blocks, u64 threads, Thread run) {
    std::vector<u64> order(blocks * threads);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), std::mt19937(order.size()));
    blockDim.x = threads;
    for (u64 thread : order) {
        blockIdx.x = thread / threads, threadIdx.x = thread % threads;
        run();
    }
}

extern "C" void launch_hash_messages(u64 blocks, u64 threads, const u64* a) {
    launch(blocks, threads,
           [&] { hash_messages((Message*)a[0], a[1], a[2], (u32*)a[3], (u32*)a[4], (u32*)a[5]); });
}

extern "C" void launch_join_planes(u64 blocks, u64 threads, const u64* a) {
    launch(blocks, threads, [&] { join_planes((Join*)a[0], (u64*)a[1]); });
}
