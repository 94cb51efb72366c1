// A stage's operands, as wgmma reads them from shared memory.
namespace gemmpick {

// A descriptor counts addresses in 16 bytes, and one wgmma takes a quarter of a box's K.
struct Operands {
  u64 rows, columns;
  DEVICE Operands(const Smem& smem, u32 stage, u32 first_row)
      : rows(operand_at<kRowStrip>(smem.row_box(stage, 0) + first_row * kRowBytes)),
        columns(operand_at<kColumnStrip>(smem.column_box(stage, 0))) {}

  template <int adds>
  DEVICE void multiply(float (&sums)[kWgmmaN / 2], int box, int quarter, int block, int piece = 0) const {
    constexpr int kRowStep = 32 * (kRowStrip ? kRowStrip : 1),
                  kColumnStep = 32 * (kColumnStrip ? kColumnStrip : 1);
    wgmma<adds>(sums, rows + (box * kRowBoxBytes + block * 64 * kRowBytes + quarter * kRowStep) / 16,
                columns + (box * kColumnBoxBytes + piece * kWgmmaN * kRowBytes + quarter * kColumnStep) / 16);
  }
};

}  // namespace gemmpick
