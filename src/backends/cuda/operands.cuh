// A stage's operands and block scales, as a consumer reads them from shared memory.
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

  // It starts from zero.
  DEVICE void sum_box(float (&sums)[kWgmmaN / 2], int box, int block, int piece = 0) const {
    multiply<0>(sums, box, 0, block, piece);
#pragma unroll
    for (int quarter = 1; quarter < 4; ++quarter) multiply<1>(sums, box, quarter, block, piece);
  }
};

// The block scales of one box and one block of rows. What a thread can hold is read first: a wait for it
// between two wgmmas would leave the tensor cores idle.
struct BoxScales {
  float along_rows[2], along_columns[kSwap ? 1 : kScalesOfB];
  u32 of_a;

  DEVICE void load(u32 box_scales, u32 first_row) {
    const auto value = [](u32 at) { return __uint_as_float(load_shared_bits(at)); };
    const u32 row = first_row + threadIdx.x / 32 % 4 * 16, of_b = box_scales + 4 * kTileOfA;
    of_a = box_scales;
    if constexpr (kSwap) {
      along_rows[0] = value(of_b + 4 * scale_of_b(row));
      along_rows[1] = kGated ? value(of_b + 4 * scale_of_b(row + 8)) : along_rows[0];
    } else {
      along_rows[0] = value(of_a + 4 * (row + lane() / 4));
      along_rows[1] = value(of_a + 4 * (row + lane() / 4 + 8));
#pragma unroll
      for (int i = 0; i < kScalesOfB; ++i) along_columns[i] = value(of_b + 4 * i);
    }
  }

  DEVICE void add(float* sums, const float* partial, int across) const {
    const float shared = kSwap ? 0 : along_columns[scale_of_b(8 * across)];
    const float2 right =
        kSwap ? load_shared_pair(of_a + 32 * across + lane() % 4 * 8) : float2{shared, shared};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      sums[i] = fmaf(partial[i], __fmul_rn(along_rows[i / 2], i % 2 ? right.y : right.x), sums[i]);
  }
};

}  // namespace gemmpick
