// The loader: one thread fills the ring of stages by TMA, for each tile that the scheduler hands it.
namespace gemmpick {

// The blocks that share an operand's tile each load a slice of it for all: some of the lines that TMA reads.
template <bool of_rows>
DEVICE void load_operand(const Parameters& p, const Smem& smem, const Block& block, Tile tile, u32 stage,
                         u32 step) {
  constexpr bool kIsB = of_rows == kSwap, kCodes = kIsB && kUnpacks, kPaired = kIsB && kGated;
  constexpr int kDimensions = 2 + 2 * kPaired + (kBatched || (kIsB && kGrouped));
  constexpr int kSharers = of_rows ? kClusterN : kClusterM, kSide = of_rows ? kTileM : kTileN;
  constexpr int kStrip = of_rows ? kRowStrip : kColumnStrip,
                kStrips = kStrip ? kSide / (kStrip + !kStrip) : 1;
  constexpr int kLines = kStrip ? kBoxK : kSide;
  constexpr int kLineBytes = kCodes ? kCodeLineBytes : kStrip ? kInputBytes * kStrip : kRowBytes;
  const TensorMap& map = of_rows ? p.row_operand : p.column_operand;
  const int skipped = (of_rows ? block.n : block.m) * (kLines / kSharers),
            origin = of_rows ? tile.row : tile.column;
  u16 ranks = 0;
#pragma unroll
  for (int other = 0; other < kSharers; ++other)
    ranks |= 1 << Block::rank(block.part, of_rows ? block.m : other, of_rows ? other : block.n);
#pragma unroll
  for (int box = 0; box < (kCodes ? 1 : kBoxes); ++box) {
    const u32 first =
        (of_rows ? smem.row_box(stage, box) : smem.column_box(stage, box)) + skipped * kLineBytes;
    const int depth = (block.first_step + step) * (kCodes ? kCodeLineBytes : kTileK) + box * kBoxK;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const int x = kStrip ? origin + strip * kStrip : depth, y = (kStrip ? depth : origin) + skipped;
      // A gated B's map runs along K, eight lines, gate or up, and then the eights.
      const Coordinates at =
          kPaired ? Coordinates{x, 0, 0, y / 16, tile.matrix} : Coordinates{x, y, tile.matrix};
      tma_load<kDimensions, (kSharers > 1)>(first + strip * kLines * kLineBytes, map, at, smem.full(stage),
                                            ranks);
    }
  }
}

// Fills the stages with what TMA `loads`, or with what threads copy, or both. One thread `leads` TMA.
template <bool loads, bool copying>
DEVICE void produce(const Parameters& p, const Smem& smem, const Block& whole, bool leads, u32 team = 0) {
  Scheduler scheduler(p, smem);
  Tile tile = scheduler.tile(p, whole);
  Block block = scheduler.share(p, whole);
  Copies copies;
  constexpr bool kCopiesEarly = copying && kUnpacks && !kGather;  // all are B's, so they may come with it
  const auto copy = [&](u32 stage, u32 step) {
    copies.copy(p, smem, stage, (block.first_step + step) * kTileK);
  };
  const auto load_b = [&](u32 stage, u32 step) {
    if (loads && leads) {
      barrier_expect(smem.full(stage), p.stage_load_bytes);
      load_operand<kSwap>(p, smem, block, tile, stage, step);
    }
    if constexpr (kCopiesEarly) copy(stage, step);
  };
  if constexpr (kCopiesEarly) copies.start(p, tile);
  u32 loaded_early = (loads || kCopiesEarly) && p.early_b ? min(block.steps, kStages) : 0;
#pragma unroll 1
  for (u32 step = 0; step < loaded_early; ++step) load_b(step, step);
  // Every write to D follows a load that follows this. Releasing only now keeps to two kernels in flight.
  wait_for_earlier_kernels();
  if (loads && p.early_launch) release_next_kernel();
  Cursor at;
  while (true) {
    if constexpr (copying) copies.start(p, tile);
#pragma unroll 1
    for (u32 step = 0; step < block.steps; ++step, at.advance()) {
      if (!loads && at.stage % kTeams != team) continue;
      if (step >= loaded_early) {
        if (kPersistent || step >= kStages) barrier_wait(smem.empty(at.stage), at.parity ^ 1);
        load_b(at.stage, step);
      }
      if (loads && !kGather && leads) load_operand<!kSwap>(p, smem, block, tile, at.stage, step);
      if constexpr (copying && !kCopiesEarly) copy(at.stage, step);
    }
    scheduler.advance();
    if (!kPersistent || !scheduler.has_tile(p)) break;
    tile = scheduler.tile(p, whole);
    block = scheduler.share(p, whole);
    loaded_early = 0;
  }
  if constexpr (loads) release_next_kernel();
  if constexpr (copying) wait_for_copies();
  // Other blocks still signal this one's barriers, so it must not end before they have.
  if constexpr (loads && kMulticast) {
#pragma unroll 1
    for (int left = kStages; left; --left, at.advance()) barrier_wait(smem.empty(at.stage), at.parity ^ 1);
  }
}

}  // namespace gemmpick
