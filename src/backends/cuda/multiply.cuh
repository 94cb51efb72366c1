// Multiplies a stage whose operands wgmma both reads from shared memory.
namespace gemmpick {

// The fp8 tensor cores add with fewer bits than fp32 has. Without fast_accum they sum only one box of K, and
// the threads add the boxes, each times its block scales.
struct Multiplier {
  float partials[kPartials + !kPartials][kTileN / 2] = {};

  // Calls `after_last_stage` once wgmma has finished with the stage before this one, unless it has partials.
  template <class Callback>
  DEVICE void stage(const Smem& smem, u32 stage, u32 first_row, Accumulators& sums,
                    Callback after_last_stage) {
    const Operands operands(smem, stage, first_row);
    if constexpr (kPartials > 0) {
#pragma unroll
      for (int block = 0; block < kRowBlocks; ++block)
#pragma unroll
        for (int first = 0; first < kBoxes; first += kPartials + !kPartials)
          add_boxes(operands, smem.scales(stage), first_row, sums[block], block, first);
    } else {
      wgmma_begin();
#pragma unroll
      for (int box = 0; box < kBoxes; ++box)
#pragma unroll
        for (int quarter = 0; quarter < 4; ++quarter)
#pragma unroll
          for (int block = 0; block < kRowBlocks; ++block)
            operands.multiply<1>(sums[block], box, quarter, block);
      wgmma_commit();
      wgmma_wait<1>();
      after_last_stage();
    }
  }
  DEVICE void finish(Accumulators& sums) {
    wgmma_wait<0>();
    pin_all(sums);
  }

 private:
  DEVICE void add_boxes(const Operands& operands, u32 stage_scales, u32 first_row, float (&sums)[kTileN / 2],
                        int block, int first) {
    BoxScales scales[kPartials + !kPartials];
#pragma unroll
    for (int box = 0; kScaling == BLOCK && box < kPartials; ++box)
      scales[box].load(stage_scales + (first + box) * kBoxScaleBytes, first_row + 64 * block);
    pin_all(partials);
    wgmma_begin();
#pragma unroll
    for (int box = 0; box < kPartials; ++box) operands.sum_box(partials[box], first + box, block);
    wgmma_commit();
    wgmma_wait<0>();
    pin_all(partials);
#pragma unroll
    for (int box = 0; box < kPartials; ++box)
#pragma unroll
      for (int i = 0; i < kTileN / 2; ++i) {
        if constexpr (kScaling != BLOCK)
          sums[i] += partials[box][i];
        else if (i % 4 == 0)
          scales[box].add(sums + i, partials[box] + i, i / 4);
      }
  }
};

}  // namespace gemmpick
