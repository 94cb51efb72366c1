// Multiplies a stage whose operands wgmma both reads from shared memory.
namespace gemmpick {

struct Multiplier {
  // Calls `after_last_stage` once wgmma has finished with the stage before this one.
  template <class Callback>
  DEVICE void stage(const Smem& smem, u32 stage, u32 first_row, Accumulators& sums,
                    Callback after_last_stage) {
    const Operands operands(smem, stage, first_row);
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
  DEVICE void finish(Accumulators& sums) {
    wgmma_wait<0>();
    pin_all(sums);
  }
};

}  // namespace gemmpick
