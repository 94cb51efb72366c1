// The mainloop: warpgroups multiply the stages with wgmma, and free each for the loader.
namespace gemmpick {

DEVICE void free_stage(const Smem& smem, const Block& block, u32 stage) {
  if constexpr (kMulticast) {
    const auto [m, n] = block.loader_for_lane();
    if (lane() < kClusterM + kClusterN - 1)
      barrier_arrive_in(smem.empty(stage), Block::rank(block.part, m, n));
  } else if (lane() == 0) {
    barrier_arrive(smem.empty(stage));
  }
}

// Between two products DRAM is idle, so it can fetch the start of the next one's weights.
DEVICE void prefetch_next_weights(const Parameters& p) {
  constexpr u32 kSharers = 128 * kTileWarpgroups;
#pragma unroll 1
  for (u32 line = blockIdx.x * kSharers + threadIdx.x % kSharers; line < p.next_lines;
       line += gridDim.x * kSharers)
    prefetch_line(p.next_b + u64{128} * line);
  __syncwarp();
}

// Multiplies so many stages, and frees them. Without partial sums, it returns the last one still in use.
template <class Multiplier, class Callback>
DEVICE u32 multiply_stages(const Smem& smem, const Block& block, Multiplier& multiplier, Cursor& at,
                           u32 steps, u32 first_row, Accumulators& sums, Callback after_first_stage) {
  const auto wait = [&] { wait_for_stage(smem, at); };
  const auto free = [&](u32 stage) { free_stage(smem, block, stage); };
  u32 previous = 0;
  if constexpr (kPartials > 0) {
    multiplier.multiply({smem, block, first_row}, at, steps, sums, after_first_stage);
  } else {
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step, at.advance()) {
      wait();
      multiplier.stage(smem, at.stage, first_row, sums, [&] {
        if (step) free(previous);
      });
      previous = at.stage;
      if (step == 0) after_first_stage();
    }
  }
  return previous;
}

// A consumer sums each of its tiles over the block's range of K, and hands the sums to the epilogue.
DEVICE void consume(const Parameters& p, const Smem& smem, const Block& block, u32 warp) {
  const u32 group = warp / 4, first_row = kTakeTurns ? 0 : group * kRowBlocks * 64;
  if (kStaged && (!kAnyAlignment || p.aligned_d) && threadIdx.x == 0) {
    if (kOutputN >= 64) prefetch_map(p.output[0]);
    if (kOutputN % 64) prefetch_map(p.output[1]);
  }
  // These threads read the bias, the scales and C for themselves.
  if constexpr (kBias || kResidual || (kScaling != UNSCALED && kScaling != BLOCK)) wait_for_earlier_kernels();
  Cursor at;
  Scheduler scheduler(p, smem);
  u32 ring = 0;
  // Only a block's last tile can be a part of one, so any that is skipped on the way to another is whole.
  if (kTakeTurns && group) scheduler.advance(), at.skip(block.steps);
  while (scheduler.has_tile(p)) {
    Tile tile = scheduler.tile(p, block);
    tile.row += first_row + warp % 4 * 16;
    const u32 steps = scheduler.share(p, block).steps;
    Fusion fusion;
    fusion.load(p, smem, tile);
    if constexpr (kResidual && !kStaged) prefetch_residual(p, tile);
    if constexpr (kStagesResidual && !kPersistent) start_residual(p, smem, tile, group);
    Accumulators sums = {};
    Multiplier multiplier;
    pin_all(sums);
    if (kTakeTurns && !scheduler.is_first()) sync_threads(TURN + group, kConsumerThreads);
    const u32 last = multiply_stages(smem, block, multiplier, at, steps, first_row, sums, [&] {
      // By now the last tile's stores have left their buffers.
      if constexpr (kStagesResidual && kPersistent) start_residual(p, smem, tile, group);
    });
    if (kTakeTurns && scheduler.has_next(p)) signal_threads(TURN + (group ^ 1), kConsumerThreads);
    multiplier.finish(sums);
    if ((kPersistent || kMulticast) && !kPartials && steps) free_stage(smem, block, last);
    if (kPrefetches && !(kPersistent && scheduler.has_next(p))) prefetch_next_weights(p);
    if constexpr (kStreamK)
      if (!sum_parts_of_clusters(p, scheduler, block, sums, group)) break;
    store_tile(p, smem, block, fusion, sums, tile, warp, ring);
    if constexpr (!kPersistent) break;
    scheduler.advance(kTakeTurns ? 2 : 1);
    if constexpr (kTakeTurns) at.skip(block.steps);
  }
  if (kStaged && threadIdx.x % 128 == 0) tma_stores_wait<0>();
}

}  // namespace gemmpick
