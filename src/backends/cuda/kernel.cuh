// D = A @ B on Hopper. One thread runs the loader, and warpgroups of consumers run the mainloop and the
// epilogue. Each follows the scheduler.
namespace gemmpick {

constexpr bool kMovesRegisters = kLoaderRegisters > 0;
constexpr int kConsumerRegisters = (3 * 168 - kLoaderRegisters) / 2;

// Straight-line code in one thread: a loop, or a lane for each barrier, costs a fence for each.
DEVICE void set_up(const Parameters& p, const Smem& smem, const Block& block) {
  if constexpr (!kGather || kSwap) prefetch_map(p.row_operand);
  if constexpr (!kGather || !kSwap) prefetch_map(p.column_operand);
#pragma unroll
  for (int stage = 0; stage < kStages; ++stage) {
    barrier_init(smem.full(stage), 1 + kCopiers);
    // A stage is free once each warp has read it, in every block that this one loads for.
    barrier_init(smem.empty(stage), 4 * kTileWarpgroups * (kClusterM + kClusterN - 1));
  }
  if constexpr (kSplitK > 1) {
    barrier_init(smem.parts_arrived(), 1);
    barrier_expect(smem.parts_arrived(), bytes_from_other_parts(block));
  }
#pragma unroll
  for (int buffer = 0; buffer < kStagesResidual * kConsumers * kStoreBuffers; ++buffer)
    barrier_init(smem.c_arrived(buffer), 1);
  publish_barriers();
}

DEVICE void run_block(const Parameters& p) {
  extern __shared__ __align__(1024) char memory[];
  const Smem smem{u32(__cvta_generic_to_shared(memory))};
  const Block block(p);
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // tells the compiler that it is uniform
  if (warp >= 4 * kConsumers) {
    const bool leads = kThreads == kConsumerThreads + 32 || warp == 4 * kConsumers;
    if (leads && elect_one()) set_up(p, smem, block);
    __syncwarp();
    if (!Scheduler::start(p, smem, false)) return;
    // Without multicast the first loads need no other thread.
    if constexpr (kMulticast)
      cluster_arrive(), cluster_wait();
    else if (kCopiers > 0 && !leads)
      sync_threads(STARTED, kThreads);
    else
      signal_threads(STARTED, kThreads);
    if constexpr (kMovesRegisters) give_up_registers<kLoaderRegisters + 24 * !kMovesRegisters>();
    if constexpr (kCopiers > 32) {
      produce<true, true>(p, smem, block, leads && elect_one());
    } else if (leads) {
      if (elect_one()) produce<true, false>(p, smem, block, true);
    } else if (const u32 team = warp - 4 * kConsumers - 1; kCopiers > 0 && team < kTeams) {
      produce<false, true>(p, smem, block, false, team);
    }
    __syncwarp();
    if constexpr (kPartsReuseStages || kPartsWaitForStart) cluster_arrive(), cluster_wait();
  } else {
    if (!Scheduler::start(p, smem, warp == 0)) return;
    if constexpr (kMulticast)
      cluster_arrive(), cluster_wait();
    else
      sync_threads(STARTED, kThreads);
    if constexpr (kPartsWaitForStart) cluster_arrive();
    if constexpr (kMovesRegisters) take_registers<kConsumerRegisters>();
    consume(p, smem, block, warp);
  }
}

}  // namespace gemmpick

extern "C" __global__ void __launch_bounds__(gemmpick::kThreads, 1)
    GEMMPICK_ENTRY(const __grid_constant__ gemmpick::Parameters parameters) {
  gemmpick::run_block(parameters);
}
