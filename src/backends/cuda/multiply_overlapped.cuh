// Multiplies stages with block scales, and scales one set of partial sums while wgmma fills another.
namespace gemmpick {

// A batch is the wgmmas that start together: of one block of rows, one piece of the columns, and one box.
constexpr int kPieces = kTileN / kWgmmaN, kBatches = kRowBlocks * kBoxes * kPieces;

struct Multiplier {
  // ptxas makes every wgmma wait for the last if sums are read while a loop's earlier turn has one under way.
  // So a turn is a run of stages, and only its last batch overlaps nothing.
  static constexpr int kRunStages = kBatches < 4 ? 4 / kBatches : 1;
  float partials[2][kWgmmaN / 2] = {};
  BoxScales scales[2];

  template <int stages, class Wait, class Free>
  DEVICE void run(const Smem& smem, Cursor& at, u32 first_row, Accumulators& sums, Wait wait, Free free) {
    u32 previous = 0;
#pragma unroll
    for (int index = 0; index < stages * kBatches; ++index) {
      if (index % kBatches == 0) wait();
      start(smem, at.stage, first_row, index);
      if (index) {
        wgmma_wait<1>();
        add(sums, index - 1);
        if (index % kBatches == 0) free(previous);
      }
      if (index % kBatches == kBatches - 1) previous = at.stage, at.advance();
    }
    wgmma_wait<0>();
    add(sums, stages * kBatches - 1);
    free(previous);
  }
  DEVICE void finish(Accumulators&) {}

 private:
  DEVICE void start(const Smem& smem, u32 stage, u32 first_row, int index) {
    const int set = index % 2, piece = index % kPieces, block = index / kPieces % kRowBlocks;
    const int box = index % kBatches / kPieces / kRowBlocks;
    if (piece)
      scales[set] = scales[set ^ 1];
    else
      scales[set].load(smem.scales(stage) + box * kBoxScaleBytes, first_row + 64 * block);
    pin_all(partials[set]);
    wgmma_begin();
    Operands(smem, stage, first_row).sum_box(partials[set], box, block, piece);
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
