// Hopper's transaction barriers, the copies that complete on them, and clusters.
#pragma once

#include <cuda.h>

#include "ckreg/cuda/shared_tile.cuh"

namespace ckreg::cuda {

// A place in a ring of buffers, and the phase of its barriers, which flips at each wrap.
template <int kSize>
struct PipelineState {
  int index = 0;
  uint32_t phase = 0;

  CKREG_DEVICE void next() {
    if (++index == kSize) index = 0, phase ^= 1;
  }
  CKREG_DEVICE void skip(int count) {
    phase ^= (index + count) / kSize & 1;
    index = (index + count) % kSize;
  }
};

struct Barrier {
  uint64_t state;

  CKREG_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals));
  }
  CKREG_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  CKREG_DEVICE void arrive(uint32_t count) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(count)
                 : "memory");
  }
  CKREG_DEVICE void expect(uint32_t bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }
  // Once this thread's cp.async copies so far have landed.
  CKREG_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }
  CKREG_DEVICE void arrive_in_block(uint32_t rank) {
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
        "  mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(shared_address(this)),
        "r"(rank)
        : "memory");
  }
  // Writes a word in a block of the cluster. That block's barrier counts its bytes.
  CKREG_DEVICE void send(uint32_t rank, int64_t& place, int64_t value) {
    asm volatile(
        "{ .reg .b32 to, landed; mapa.shared::cluster.u32 to, %0, %3;"
        "  mapa.shared::cluster.u32 landed, %1, %3;"
        "  st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [to], %2, [landed]; }" ::"r"(
            shared_address(&place)),
        "r"(shared_address(this)), "l"(value), "r"(rank)
        : "memory");
  }
  CKREG_DEVICE void arrive_expecting(uint32_t bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }
  // As `wait`, but it gives up after about as many nanoseconds.
  CKREG_DEVICE bool wait_briefly(uint32_t phase, uint32_t nanoseconds) {
    uint32_t passed;
    asm volatile(
        "{ .reg .pred done; mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2, %3;"
        "  selp.u32 %0, 1, 0, done; }"
        : "=r"(passed)
        : "r"(shared_address(this)), "r"(phase), "r"(nanoseconds)
        : "memory");
    return __all_sync(kWholeWarp, passed);
  }
  // A new barrier counts as having finished phase 1, so a producer's first wait passes.
  CKREG_DEVICE void wait(uint32_t phase) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "  @!done bra again; }" ::"r"(shared_address(this)),
        "r"(phase)
        : "memory");
  }
};

// True in one lane. Unlike a test of the lane's number, it lets the compiler use uniform registers.
CKREG_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// For a group's three maps in a table, where the copy engine may remember earlier ones. That stalls
// its copies, so a block does it once for a run of the group's tiles. A whole warp calls this.
CKREG_DEVICE void acquire_maps(const CUtensorMap* maps, uint32_t group, uint32_t& acquired) {
  uint32_t known;
  asm volatile("ld.acquire.cta.shared.u32 %0, [%1];"
               : "=r"(known)
               : "r"(shared_address(&acquired))
               : "memory");
  if (__all_sync(kWholeWarp, known == group)) return;
  if (elect_one()) {
#pragma unroll
    for (int i = 0; i < 3; ++i)
      asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(maps + i)
                   : "memory");
    asm volatile("st.release.cta.shared.u32 [%0], %1;" ::"r"(shared_address(&acquired)), "r"(group)
                 : "memory");
  }
}

CKREG_DEVICE void prefetch_map(const CUtensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

// Where a box starts along each dimension of a tensor map.
struct Corner {
  int at[5];
};

// With more than one block, the box and the signal reach the same places in each of the cluster.
template <int kBlocks>
CKREG_DEVICE void load_box(void* destination, const CUtensorMap* map, const Corner& corner,
                           Barrier& landed) {
#define CKREG_LOAD_BOX(multicast, mask)                                                          \
  asm volatile(                                                                                  \
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes" multicast    \
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2]" mask ";" ::"r"(shared_address(destination)),     \
      "l"(map), "r"(shared_address(&landed)), "r"(corner.at[0]), "r"(corner.at[1]),              \
      "r"(corner.at[2]), "r"(corner.at[3]), "r"(corner.at[4]), "h"(uint16_t((1 << kBlocks) - 1)) \
      : "memory")
  if constexpr (kBlocks > 1) {
    CKREG_LOAD_BOX(".multicast::cluster", ", %8");
  } else {
    CKREG_LOAD_BOX("", "");
  }
#undef CKREG_LOAD_BOX
}

template <int kBytes>
static __device__ uint4 zero_box[kBytes / sizeof(uint4)];

template <int kBytes>
CKREG_DEVICE void load_zeros(void* destination, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(destination)),
      "l"(__cvta_generic_to_global(zero_box<kBytes>)), "n"(kBytes), "r"(shared_address(&landed))
      : "memory");
}

// What L2 is to do with a box. One that nothing reads again should displace nothing else.
CKREG_DEVICE uint64_t cache_policy(bool read_once) {
  uint64_t first, usual;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(usual));
  return read_once ? first : usual;
}

CKREG_DEVICE void load_box(void* destination, const CUtensorMap* map, const Corner& corner,
                           Barrier& landed, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;" ::"r"(shared_address(destination)),
      "l"(map), "r"(shared_address(&landed)), "r"(corner.at[0]), "r"(corner.at[1]),
      "r"(corner.at[2]), "r"(corner.at[3]), "r"(corner.at[4]), "l"(policy)
      : "memory");
}

CKREG_DEVICE void store_box(const void* source, const CUtensorMap* map, const Corner& corner) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5, %6}], [%0];" ::
          "r"(shared_address(source)),
      "l"(map), "r"(corner.at[0]), "r"(corner.at[1]), "r"(corner.at[2]), "r"(corner.at[3]),
      "r"(corner.at[4])
      : "memory");
}

CKREG_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns once all but this thread's last `kPending` commits have left shared memory.
template <int kPending>
CKREG_DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// These order nothing between the blocks but their barriers' lives, since a fence would take
// microseconds. Every thread calls the two in turn.
template <int kBlocks>
CKREG_DEVICE void arrive_at_cluster() {
  if constexpr (kBlocks > 1) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
template <int kBlocks>
CKREG_DEVICE void wait_for_cluster() {
  if constexpr (kBlocks > 1) asm volatile("barrier.cluster.wait;" ::: "memory");
}

CKREG_DEVICE void sync_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, 128;" ::"r"(warpgroup + 1) : "memory");
}

}  // namespace ckreg::cuda
