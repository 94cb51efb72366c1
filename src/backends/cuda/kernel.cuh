// D = A @ B on Hopper: one thread feeds a ring of stages by TMA, and warpgroups multiply them with wgmma.
namespace gemmpick {

// Parts of K may be sent once every block has started or, if they overwrite the stages, once every block
// has multiplied. Multicast has already waited for the start.
constexpr bool kPartsReuseStages = kSplitK > 1 && kScratchOffset == 0;
constexpr bool kPartsWaitForStart = kSplitK > 1 && !kPartsReuseStages && !kMulticast;
constexpr bool kMovesRegisters = kThreads == kConsumerThreads + 128;

// Straight-line code in one thread: a loop, or a lane for each barrier, costs a fence for each.
DEVICE void set_up(const Parameters& p, const Smem& smem, const Block& block) {
  prefetch_map(p.row_operand);
  prefetch_map(p.column_operand);
#pragma unroll
  for (int stage = 0; stage < kStages; ++stage) {
    barrier_init(smem.full(stage), 1);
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

// The blocks that share an operand's tile each load a slice of it for all: some of the lines that TMA reads.
template <bool of_rows>
DEVICE void load_operand(const Parameters& p, const Smem& smem, const Block& block, Tile tile, u32 stage,
                         u32 step) {
  constexpr int kSharers = of_rows ? kClusterN : kClusterM, kSide = of_rows ? kTileM : kTileN;
  constexpr int kStrip = of_rows ? kRowStrip : kColumnStrip,
                kStrips = kStrip ? kSide / (kStrip + !kStrip) : 1;
  constexpr int kLines = kStrip ? kBoxK : kSide, kLineBytes = kStrip ? 2 * kStrip : kRowBytes;
  const TensorMap& map = of_rows ? p.row_operand : p.column_operand;
  const int skipped = (of_rows ? block.n : block.m) * (kLines / kSharers),
            origin = of_rows ? tile.row : tile.column;
  u16 ranks = 0;
#pragma unroll
  for (int other = 0; other < kSharers; ++other)
    ranks |= 1 << Block::rank(block.part, of_rows ? block.m : other, of_rows ? other : block.n);
#pragma unroll
  for (int box = 0; box < kBoxes; ++box) {
    const u32 first =
        (of_rows ? smem.row_box(stage, box) : smem.column_box(stage, box)) + skipped * kLineBytes;
    const int depth = (block.first_step + step) * kTileK + box * kBoxK;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const u32 to = first + strip * kLines * kLineBytes;
      const int x = kStrip ? origin + strip * kStrip : depth, y = (kStrip ? depth : origin) + skipped;
      if constexpr (kSharers > 1)
        tma_multicast<kBatched>(to, map, x, y, tile.matrix, smem.full(stage), ranks);
      else
        tma_load<kBatched>(to, map, x, y, tile.matrix, smem.full(stage));
    }
  }
}

DEVICE void produce(const Parameters& p, const Smem& smem, const Block& block) {
  u32 index = first_cluster_tile();
  Tile tile = tile_at(p, block, index);
  const auto load_b = [&](u32 stage, u32 step) {
    barrier_expect(smem.full(stage), p.stage_load_bytes);
    load_operand<kSwap>(p, smem, block, tile, stage, step);
  };
  u32 loaded_early = p.early_b ? min(block.steps, kStages) : 0;
#pragma unroll 1
  for (u32 step = 0; step < loaded_early; ++step) load_b(step, step);
  // Every write to D follows a load that follows this. Releasing only now keeps to two kernels in flight.
  wait_for_earlier_kernels();
  if (p.early_launch) release_next_kernel();
  Cursor at;
  while (true) {
#pragma unroll 1
    for (u32 step = 0; step < block.steps; ++step, at.advance()) {
      if (step >= loaded_early) {
        if (kPersistent || step >= kStages) barrier_wait(smem.empty(at.stage), at.parity ^ 1);
        load_b(at.stage, step);
      }
      load_operand<!kSwap>(p, smem, block, tile, at.stage, step);
    }
    index += cluster_count();
    if (!kPersistent || index >= p.cluster_tiles) break;
    tile = tile_at(p, block, index);
    loaded_early = 0;
  }
  release_next_kernel();
  // Other blocks still signal this one's barriers, so it must not end before they have.
  if constexpr (kMulticast) {
#pragma unroll 1
    for (int left = kStages; left; --left, at.advance()) barrier_wait(smem.empty(at.stage), at.parity ^ 1);
  }
}

DEVICE void free_stage(const Smem& smem, const Block& block, u32 stage) {
  if constexpr (kMulticast) {
    // One lane for each block that loads for this one: those of its column, then the others of its row.
    const bool in_column = lane() < kClusterM;
    const u32 m = in_column ? lane() : block.m;
    const u32 n = in_column ? block.n : (block.n + 1 + lane() - kClusterM) % kClusterN;
    if (lane() < kClusterM + kClusterN - 1)
      barrier_arrive_in(smem.empty(stage), Block::rank(block.part, m, n));
  } else if (lane() == 0) {
    barrier_arrive(smem.empty(stage));
  }
}

template <int count>
DEVICE void pin_all(float (&sums)[count][kTileN / 2]) {
#pragma unroll
  for (int block = 0; block < count; ++block)
#pragma unroll
    for (int i = 0; i < kTileN / 2; ++i) pin(sums[block][i]);
}

// A stage's operands. A descriptor counts addresses in 16 bytes, and one wgmma takes a quarter of a box's K.
struct Operands {
  u64 rows, columns;
  DEVICE Operands(const Smem& smem, u32 stage, u32 first_row)
      : rows(operand_at<kRowStrip>(smem.row_box(stage, 0) + first_row * kRowBytes)),
        columns(operand_at<kColumnStrip>(smem.column_box(stage, 0))) {}

  template <int adds>
  DEVICE void multiply(float (&sums)[kTileN / 2], int box, int quarter, int block) const {
    constexpr int kRowStep = 32 * (kRowStrip ? kRowStrip : 1),
                  kColumnStep = 32 * (kColumnStrip ? kColumnStrip : 1);
    wgmma<adds>(sums, rows + (box * kRowBoxBytes + block * 64 * kRowBytes + quarter * kRowStep) / 16,
                columns + (box * kColumnBoxBytes + quarter * kColumnStep) / 16);
  }
};

DEVICE void multiply_stage(const Operands& operands, Accumulators& sums) {
  wgmma_begin();
#pragma unroll
  for (int box = 0; box < kBoxes; ++box)
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter)
#pragma unroll
      for (int block = 0; block < kRowBlocks; ++block) operands.multiply<1>(sums[block], box, quarter, block);
  wgmma_commit();
}

// The fp8 tensor cores add with fewer bits than fp32 has. Without fast_accum they sum only one box of K, and
// the threads add the boxes.
using Partials = float[kPartials + !kPartials][kTileN / 2];

DEVICE void multiply_stage_exactly(const Operands& operands, Accumulators& sums, Partials& partials) {
#pragma unroll
  for (int block = 0; block < kRowBlocks; ++block) {
#pragma unroll
    for (int first = 0; first < kBoxes; first += kPartials + !kPartials) {
      pin_all(partials);
      wgmma_begin();
#pragma unroll
      for (int box = 0; box < kPartials; ++box) {
        operands.multiply<0>(partials[box], first + box, 0, block);
#pragma unroll
        for (int quarter = 1; quarter < 4; ++quarter)
          operands.multiply<1>(partials[box], first + box, quarter, block);
      }
      wgmma_commit();
      wgmma_wait<0>();
      pin_all(partials);
#pragma unroll
      for (int box = 0; box < kPartials; ++box)
#pragma unroll
        for (int i = 0; i < kTileN / 2; ++i) sums[block][i] += partials[box][i];
    }
  }
}

DEVICE void consume(const Parameters& p, const Smem& smem, const Block& block, u32 warp) {
  constexpr bool kTakeTurns = kSchedule == PINGPONG;
  const u32 group = warp / 4, first_row = kTakeTurns ? 0 : group * kRowBlocks * 64;
  if (kStaged && threadIdx.x == 0) {
    if (kTileN >= 64) prefetch_map(p.output[0]);
    if (kTileN % 64) prefetch_map(p.output[1]);
  }
  // These threads read the bias, the scales and C for themselves.
  if constexpr (kEpilogue != NONE || kScaling != UNSCALED) wait_for_earlier_kernels();
  Cursor at;
  u32 index = first_cluster_tile(), ring = 0;
  if (kTakeTurns && group) index += cluster_count(), at.skip(block.steps);
  while (!kPersistent || index < p.cluster_tiles) {
    Tile tile = tile_at(p, block, index);
    tile.row += first_row + warp % 4 * 16;
    Fusion fusion;
    fusion.load(p, tile);
    if constexpr (kEpilogue == RESIDUAL && !kStaged) prefetch_residual(p, tile);
    if constexpr (kStagesResidual && !kPersistent) start_residual(p, smem, tile, group);
    Accumulators sums = {};
    Partials partials = {};
    pin_all(sums);
    if (kTakeTurns && index != first_cluster_tile()) sync_threads(TURN + group, kConsumerThreads);
    u32 previous = 0;
#pragma unroll 1
    for (u32 step = 0; step < block.steps; ++step, at.advance()) {
      barrier_wait(smem.full(at.stage), at.parity);
      if constexpr (kPartials) {
        multiply_stage_exactly(Operands(smem, at.stage, first_row), sums, partials);
        free_stage(smem, block, at.stage);
      } else {
        multiply_stage(Operands(smem, at.stage, first_row), sums);
        wgmma_wait<1>();
        if (step) free_stage(smem, block, previous);
        previous = at.stage;
      }
      // By now the last tile's stores have left their buffers.
      if (kStagesResidual && kPersistent && step == 0) start_residual(p, smem, tile, group);
    }
    if (kTakeTurns && index + cluster_count() < p.cluster_tiles)
      signal_threads(TURN + (group ^ 1), kConsumerThreads);
    wgmma_wait<0>();
    pin_all(sums);
    if ((kPersistent || kMulticast) && !kPartials && block.steps) free_stage(smem, block, previous);

    if constexpr (kSplitK > 1) {
      if constexpr (kPartsReuseStages) cluster_arrive();
      if constexpr (kPartsReuseStages || kPartsWaitForStart) cluster_wait();
      sum_parts_and_store(p, smem, block, fusion, sums, tile, warp);
    } else if constexpr (kStaged) {
      store_staged(p, smem, fusion, sums, tile, warp, ring);
    } else {
      store_directly(p, fusion, sums, tile);
    }
    if constexpr (!kPersistent) break;
    index += (kTakeTurns ? 2 : 1) * cluster_count();
    if constexpr (kTakeTurns) at.skip(block.steps);
  }
  if (kStaged && threadIdx.x % 128 == 0) tma_stores_wait<0>();
}

DEVICE void run_block(const Parameters& p) {
  extern __shared__ __align__(1024) char memory[];
  const Smem smem{u32(__cvta_generic_to_shared(memory))};
  const Block block(p);
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // tells the compiler that it is uniform
  if (warp >= 4 * kConsumers) {
    const bool loads = !kMovesRegisters || warp == 4 * kConsumers;
    if (loads && elect_one()) set_up(p, smem, block);
    __syncwarp();
    // Without multicast the first loads need no other thread.
    if constexpr (kMulticast)
      cluster_arrive(), cluster_wait();
    else
      signal_threads(STARTED, kThreads);
    if constexpr (kMovesRegisters) give_up_registers<24>();
    if (loads && elect_one()) produce(p, smem, block);
    __syncwarp();
    if constexpr (kPartsReuseStages || kPartsWaitForStart) cluster_arrive(), cluster_wait();
  } else {
    if constexpr (kMulticast)
      cluster_arrive(), cluster_wait();
    else
      sync_threads(STARTED, kThreads);
    if constexpr (kPartsWaitForStart) cluster_arrive();
    if constexpr (kMovesRegisters) take_registers<240>();
    consume(p, smem, block, warp);
  }
}

}  // namespace gemmpick

extern "C" __global__ void __launch_bounds__(gemmpick::kThreads, 1)
    GEMMPICK_ENTRY(const __grid_constant__ gemmpick::Parameters parameters) {
  gemmpick::run_block(parameters);
}
