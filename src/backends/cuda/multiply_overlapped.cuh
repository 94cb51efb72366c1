// Multiplies stages with block scales, and scales one set of partial sums while wgmma fills another.
namespace gemmpick {

// A batch is the wgmmas that start together: of one block of rows, one piece of the columns, and one box.
constexpr int kPieces = kTileN / kWgmmaN, kBatches = kRowBlocks * kBoxes * kPieces;

struct Multiplier {
  // ptxas makes every wgmma wait for the last if sums are read while a loop's earlier turn has one under way.
  // So a turn is a run of stages, and only its last batch overlaps nothing.
  // A tile of one warpgroup mostly waits for memory, and gains nothing from long runs. A swapped one would
  // spill.
  static constexpr int kShortRun = kBatches < 4 ? 4 / kBatches : 1;
  static constexpr int kLongRun = kTileWarpgroups == 1 || kSwap ? kShortRun
                                  : kBatches < 3                ? 8
                                                                : 2 * kShortRun;
  float partials[2][kWgmmaN / 2] = {};
  BoxScales scales[2];
  u32 is_loaded = false;  // the next run's first stage

  template <class Callback>
  DEVICE void multiply(const Reader& reader, Cursor& at, u32 steps, Accumulators& sums, Callback) {
#pragma unroll 1
    for (; steps >= kLongRun; steps -= kLongRun) run<kLongRun>(reader, at, sums);
#pragma unroll 1
    for (; kLongRun > kShortRun && steps >= kShortRun; steps -= kShortRun) run<kShortRun>(reader, at, sums);
#pragma unroll 1
    for (; kShortRun > 1 && steps; --steps) run<1>(reader, at, sums);
  }
  DEVICE void finish(Accumulators&) {}

 private:
  template <int stages>
  DEVICE void run(const Reader& reader, Cursor& at, Accumulators& sums) {
    u32 previous = 0;
#pragma unroll
    for (int index = 0; index < stages * kBatches; ++index) {
      if (index % kBatches == 0) wait_for_stage(reader.smem, at, !index && is_loaded);
      start(reader, at.stage, index);
      if (index) {
        wgmma_wait<1>();
        add(sums, index - 1);
        if (index % kBatches == 0) reader.free(previous);
      }
      if (index % kBatches == kBatches - 1) previous = at.stage, at.advance();
    }
    is_loaded = barrier_has_passed(reader.smem.full(at.stage), at.parity);
    wgmma_wait<0>();
    add(sums, stages * kBatches - 1);
    reader.free(previous);
  }

  DEVICE void start(const Reader& reader, u32 stage, int index) {
    const int set = index % 2, piece = index % kPieces, block = index / kPieces % kRowBlocks;
    const int box = index % kBatches / kPieces / kRowBlocks;
    if (piece)
      scales[set] = scales[set ^ 1];
    else
      scales[set].load(reader, stage, box, block);
    pin_all(partials[set]);
    wgmma_begin();
    sum_box(reader.operands(stage), partials[set], box, block, piece);
    wgmma_commit();
  }

  DEVICE void add(Accumulators& sums, int index) {
    const int set = index % 2, skipped = index % kPieces * kWgmmaN / 2;
    pin_all(partials[set]);
#pragma unroll
    for (int i = 0; i < kWgmmaN / 2; i += 4)
      scales[set].add(sums[index / kPieces % kRowBlocks] + skipped + i, partials[set] + i, (skipped + i) / 4);
    pin_all(sums);
  }
};

}  // namespace gemmpick
