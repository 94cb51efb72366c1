// Hopper's instructions, one function each. Nothing is included, so that NVRTC needs no headers.
#define DEVICE __device__ __forceinline__

namespace gemmpick {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

struct alignas(64) TensorMap {
  u64 opaque[16];
};

DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// Dependent launch.
DEVICE void wait_for_earlier_kernels() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void release_next_kernel() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

// Barriers between warps, and between the blocks of a cluster.
DEVICE void sync_threads(int id, int count) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(count) : "memory");
}
DEVICE void signal_threads(int id, int count) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(count) : "memory");
}
// The same, and returns whether any of those threads voted true.
DEVICE bool sync_threads_or(int id, int count, bool vote) {
  u32 any;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.b32 %0, 1, 0, p;}"
               : "=r"(any)
               : "r"(id), "r"(count), "r"(u32(vote))
               : "memory");
  return any;
}
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

DEVICE u32 in_block(u32 address, u32 rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// Barriers in shared memory, which count arrivals and bytes.
DEVICE void barrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
DEVICE void barrier_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}
DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
DEVICE void barrier_arrive_in(u32 barrier, u32 rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier, rank)) : "memory");
}
// An `if` around an arrival may become a branch, which a warp takes long to come back from.
template <bool in_cluster>
DEVICE void barrier_arrive_if(u32 arrives, u32 barrier) {
  if constexpr (in_cluster)
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %0, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%1];}" ::"r"(
            arrives),
        "r"(barrier)
        : "memory");
  else
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %0, 0; @p mbarrier.arrive.shared::cta.b64 _, [%1];}" ::"r"(arrives),
        "r"(barrier)
        : "memory");
}
DEVICE void barrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}" ::"r"(
          barrier),
      "r"(parity)
      : "memory");
}

DEVICE u32 barrier_has_passed(u32 barrier, u32 parity) {
  u32 passed;
  asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
               : "=r"(passed)
               : "r"(barrier), "r"(parity)
               : "memory");
  return passed;
}

// The tensor memory accelerator. `x` is the contiguous coordinate.
DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}
DEVICE void publish_to_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
struct Coordinates {
  int of[5];
};
#define TMA_LOAD(rank, coordinates)                                                  \
  if constexpr (dimensions == rank) {                                                \
    if constexpr (multicast)                                                         \
      TMA_ASM(rank, ".multicast::cluster [%0], [%1, {" coordinates "}], [%2], %3;"); \
    else                                                                             \
      TMA_ASM(rank, " [%0], [%1, {" coordinates "}], [%2];");                        \
  }
#define TMA_ASM(rank, rest)                                                                      \
  asm volatile("cp.async.bulk.tensor." #rank                                                     \
               "d.shared::cluster.global.mbarrier::complete_tx::bytes" rest::"r"(to),            \
               "l"(&map), "r"(barrier), "h"(ranks), "r"(at.of[0]), "r"(at.of[1]), "r"(at.of[2]), \
               "r"(at.of[3]), "r"(at.of[4])                                                      \
               : "memory")
// With `multicast`, it lands in each block of the cluster that has its bit in `ranks`.
template <int dimensions, bool multicast = false>
DEVICE void tma_load(u32 to, const TensorMap& map, Coordinates at, u32 barrier, u16 ranks = 0) {
  TMA_LOAD(2, "%4, %5")
  TMA_LOAD(3, "%4, %5, %6")
  TMA_LOAD(4, "%4, %5, %6, %7")
  TMA_LOAD(5, "%4, %5, %6, %7, %8")
}
#undef TMA_ASM
#undef TMA_LOAD
// A batched map has the batch as its third coordinate.
template <bool batched>
DEVICE void tma_prefetch(const TensorMap& map, int x, int y, int z) {
  if constexpr (batched)
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(x), "r"(y),
                 "r"(z));
  else
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(x), "r"(y));
}
template <bool batched>
DEVICE void tma_store(const TensorMap& map, int x, int y, int z, u32 from) {
  if constexpr (batched)
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map), "r"(x),
        "r"(y), "r"(z), "r"(from)
        : "memory");
  else
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map),
                 "r"(x), "r"(y), "r"(from)
                 : "memory");
}
DEVICE void tma_stores_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Returns once all but the last `pending` stores have read their shared memory.
template <int pending>
DEVICE void tma_stores_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(pending) : "memory");
}

// A thread's own copy into shared memory. One that is not `real` reads nothing, and writes zeros.
template <int bytes>
DEVICE void copy_async(u32 to, const void* from, bool real = true) {
  if constexpr (bytes == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(real ? 16 : 0)
                 : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(bytes),
                 "r"(real ? bytes : 0)
                 : "memory");
}
DEVICE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}
DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// The tensor cores. With a `strip` of 0, an operand has rows of 128 bytes along K, swizzled in groups of
// eight. Otherwise K is the strided side: a strip is that many 16-bit values wide and 64 deep, and swizzled
// by its width.
template <int strip>
DEVICE u64 operand_at(u32 address) {
  constexpr u64 next_strip = strip ? 8 * strip : 1, next_eight = strip ? strip : 64;  // in 16 bytes
  constexpr u64 swizzle = strip == 16 ? 3 : strip == 32 ? 2 : 1;
  return (address & 0x3ffff) >> 4 | next_strip << 16 | next_eight << 32 | swizzle << 62;
}
DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int pending>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
}
// Keeps the compiler from moving a use of an accumulator across the asynchronous product.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

template <int count>
DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(count));
}
template <int count>
DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(count));
}

DEVICE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Moving results. A register holds two neighbours of an 8 x 8 matrix of 16-bit values.
DEVICE u32 transposed(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}
template <bool transpose>
DEVICE void store_matrices(u32 row, u32 first, u32 second) {
  if constexpr (transpose)
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(row), "r"(first),
                 "r"(second)
                 : "memory");
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};" ::"r"(row), "r"(first),
                 "r"(second)
                 : "memory");
}
DEVICE void store_transposed_matrix(u32 row, u32 pair) {
  asm volatile("stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%0], {%1};" ::"r"(row), "r"(pair) : "memory");
}
DEVICE uint4 load_four_matrices(u32 row) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(row)
               : "memory");
  return v;
}
template <bool transpose>
DEVICE uint2 load_matrices(u32 row) {
  uint2 v;
  if constexpr (transpose)
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(v.x), "=r"(v.y)
                 : "r"(row)
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(v.x), "=r"(v.y)
                 : "r"(row)
                 : "memory");
  return v;
}
// Stays where it is written, however much later its bits are used.
template <class T>
DEVICE u32 load_now(const T* from) {
  u32 bits;
  if constexpr (sizeof(T) == 2)
    asm volatile("ld.global.u16 %0, [%1];" : "=r"(bits) : "l"(from) : "memory");
  else
    asm volatile("ld.global.b32 %0, [%1];" : "=r"(bits) : "l"(from) : "memory");
  return bits;
}
DEVICE void prefetch_line(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }
DEVICE void store_shared(u32 to, float4 v) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(to), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w)
               : "memory");
}
DEVICE float4 load_shared(u32 from) {
  float4 v;
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "r"(from)
               : "memory");
  return v;
}
DEVICE float2 load_shared_pair(u32 from) {
  float2 v;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(v.x), "=f"(v.y) : "r"(from) : "memory");
  return v;
}
template <int bytes = 4>
DEVICE u32 load_shared_bits(u32 from) {
  u32 bits;
  if constexpr (bytes == 1) asm volatile("ld.shared.u8 %0, [%1];" : "=r"(bits) : "r"(from) : "memory");
  if constexpr (bytes == 2) asm volatile("ld.shared.u16 %0, [%1];" : "=r"(bits) : "r"(from) : "memory");
  if constexpr (bytes == 4) asm volatile("ld.shared.b32 %0, [%1];" : "=r"(bits) : "r"(from) : "memory");
  return bits;
}
DEVICE void store_shared_bits(u32 to, u32 bits) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(bits) : "memory");
}
// Reads from L2, where other SMs' writes are.
DEVICE float4 load_coherent(const float4* from) {
  float4 v;
  asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "l"(from)
               : "memory");
  return v;
}
// (bits & mask) | others, which the compiler would do in two steps if both were constants.
DEVICE u32 masked_into(u32 bits, u32 mask, u32 others) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(others));
  return bits;
}
// Writes into another block of the cluster, and counts the bytes on its barrier.
DEVICE void send(u32 to, float4 v, u32 barrier, u32 rank) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
          in_block(to, rank)),
      "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "r"(in_block(barrier, rank))
      : "memory");
}

}  // namespace gemmpick
