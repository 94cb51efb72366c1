// A CUTLASS 3 GEMM for SM90 behind the launch contract. It follows launch.h in one source file.

// The launch attribute for dependent launch is a race unless the kernel also waits, so the wait does not
// depend on a compiler flag. -DCUTLASS_ENABLE_GDC_FOR_SM90 adds a trigger at a persistent block's last tile.
#define CUTLASS_GDC_ENABLED

// The mainloop's SM90 headers stand in for its umbrella header, which is slow to parse. Order matters.
#include <cutlass/cutlass.h>
#include <cute/tensor.hpp>
#include <cutlass/gemm/collective/collective_builder_decl.hpp>
#include <cutlass/gemm/collective/collective_mma_decl.hpp>
#include <cutlass/gemm/collective/sm90_mma_tma_gmma_ss_warpspecialized.hpp>
#include <cutlass/gemm/collective/sm90_mma_tma_gmma_ss_warpspecialized_fp8.hpp>
#include <cutlass/gemm/collective/builders/sm90_gmma_builder.inl>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include <new>

namespace gemmpick {

using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

// Positions in GemmpickCall::arguments, and the values of the first.
enum LaunchArgument { RASTER, SWIZZLE, SPLIT_K, EARLY_LAUNCH };
enum Raster { HEURISTIC, ALONG_M, ALONG_N };

template <class Layout>
using Transposed = cute::conditional_t<cute::is_same_v<Layout, RowMajor>, ColumnMajor, RowMajor>;

// The accumulators times the product of two scales in device memory.
template <class Output>
using Scaled = cutlass::epilogue::fusion::Sm90EVT<
    cutlass::epilogue::fusion::Sm90Compute<cutlass::multiplies, Output, float,
                                           cutlass::FloatRoundStyle::round_to_nearest>,
    cutlass::epilogue::fusion::Sm90ScalarBroadcast<float, cute::Stride<cute::_0, cute::_0, int64_t>, 2>,
    cutlass::epilogue::fusion::Sm90AccFetch>;

// The CUTLASS kernel for a Spec. With swap_ab it computes D^T = B^T @ A^T on the same memory.
template <class Spec>
struct Assembly {
  using Input = typename Spec::Input;
  using Output = typename Spec::Output;
  using LayoutA =
      cute::conditional_t<Spec::swap_ab, Transposed<typename Spec::LayoutB>, typename Spec::LayoutA>;
  using LayoutB =
      cute::conditional_t<Spec::swap_ab, Transposed<typename Spec::LayoutA>, typename Spec::LayoutB>;
  using LayoutD = cute::conditional_t<Spec::swap_ab, ColumnMajor, RowMajor>;

  // TMA moves rows that start on 16 bytes.
  static constexpr int input_alignment = 16 / sizeof(Input);
  static constexpr int output_alignment = 16 / sizeof(Output);

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, typename Spec::Tile, typename Spec::Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, typename Spec::Residual, LayoutD,
      output_alignment, Output, LayoutD, output_alignment, typename Spec::EpilogueSchedule,
      typename Spec::Fusion>::CollectiveOp;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Input, LayoutA, input_alignment, Input, LayoutB,
      input_alignment, float, typename Spec::Tile, typename Spec::Cluster,
      cutlass::gemm::collective::StageCount<Spec::stages>, typename Spec::Schedule>::CollectiveOp;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue,
                                                      typename Spec::TileScheduler>;
};

template <class Spec>
using KernelOf = typename Assembly<Spec>::Kernel;

template <class Spec>
__device__ __forceinline__ void run_block(const typename KernelOf<Spec>::Params& params, int early_launch) {
  extern __shared__ char smem[];
  KernelOf<Spec>{}(params, smem);
  // Idle producer warps get here straight after the prologue, so the next kernel can set itself up
  // during this mainloop. Waiting first keeps to two kernels in flight.
  if (early_launch) {
    cutlass::arch::wait_on_dependent_grids();
    cutlass::arch::launch_dependent_grids();
  }
}

// A (rows, columns, batch) stride of which one of the first two is the constant 1.
template <class Stride>
void set_stride(Stride& stride, int64_t leading, int64_t rows, int64_t columns, int64_t batch) {
  constexpr bool rows_are_contiguous = cute::is_static_v<decltype(cute::get<1>(Stride{}))>;
  cute::get<rows_are_contiguous ? 0 : 1>(stride) = leading;
  cute::get<2>(stride) = batch == 1 ? 0 : leading * (rows_are_contiguous ? rows : columns);
}

struct Geometry {
  const void* entry;
  dim3 grid, block, cluster;
  int smem_bytes;

  int cluster_size() const { return cluster.x * cluster.y; }

  cudaLaunchConfig_t config(cudaLaunchAttribute (&attributes)[2], cudaStream_t stream, bool dependent) const {
    unsigned count = 0;
    if (cluster_size() > 1) {
      attributes[count].id = cudaLaunchAttributeClusterDimension;
      attributes[count++].val.clusterDim = {cluster.x, cluster.y, 1};
    }
    if (dependent) {
      attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    return {grid, block, size_t(smem_bytes), stream, attributes, count};
  }
};

struct DeviceFacts {
  bool known;
  int device, sm_count, max_active_clusters;
};

// Raises the kernel's limits on the current device, and asks how many of its clusters run at once:
// a cluster lies within one GPC, so large clusters leave SMs idle.
inline cudaError_t prepare_device(const Geometry& geometry, DeviceFacts& facts) {
  int device;
  if (auto error = cudaGetDevice(&device)) return error;
  if (facts.known && facts.device == device) return cudaSuccess;
  facts = {false, device, 0, 0};
  if (auto error = cudaDeviceGetAttribute(&facts.sm_count, cudaDevAttrMultiProcessorCount, device))
    return error;
  if (auto error = cudaFuncSetAttribute(geometry.entry, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                        geometry.smem_bytes))
    return error;
  if (geometry.cluster_size() > 8) {
    if (auto error = cudaFuncSetAttribute(geometry.entry, cudaFuncAttributeNonPortableClusterSizeAllowed, 1))
      return error;
  }
  if (geometry.cluster_size() > 1) {
    cudaLaunchAttribute attributes[2];
    const cudaLaunchConfig_t config = geometry.config(attributes, nullptr, false);
    if (auto error = cudaOccupancyMaxActiveClusters(&facts.max_active_clusters, geometry.entry, &config))
      return error;
  }
  facts.known = true;
  return cudaSuccess;
}

// The three functions of the launch contract. Entry::address() is the __global__ function.
template <class Spec, class Entry>
struct Host {
  using Kernel = KernelOf<Spec>;
  using Arguments = typename Kernel::Arguments;
  static constexpr bool stream_k =
      cute::is_same_v<typename Spec::TileScheduler, cutlass::gemm::StreamKScheduler>;

  struct Binding {
    typename Kernel::Params params;
    Arguments arguments;
    Geometry geometry;
    void* workspace;
    int early_launch;
  };
  static_assert(sizeof(Binding) <= sizeof(GemmpickBinding) && alignof(Binding) <= alignof(GemmpickBinding));

  static Geometry one_cluster() {
    const dim3 cluster(cute::size<0>(typename Spec::Cluster{}), cute::size<1>(typename Spec::Cluster{}));
    return {Entry::address(), cluster, Kernel::get_block_shape(), cluster, Kernel::SharedStorageSize};
  }

  static cudaError_t describe(const GemmpickCall& call, Arguments& arguments) {
    static thread_local DeviceFacts facts{};
    const Geometry geometry = one_cluster();
    if (auto error = prepare_device(geometry, facts)) return error;
    arguments.hw_info.device_id = facts.device;
    arguments.hw_info.sm_count = call.sm_count > 0 ? call.sm_count : facts.sm_count;
    arguments.hw_info.max_active_clusters =
        cute::min(facts.max_active_clusters, arguments.hw_info.sm_count / geometry.cluster_size());

    constexpr bool swap = Spec::swap_ab;
    const int m = swap ? call.n : call.m, n = swap ? call.m : call.n;
    arguments.mode = cutlass::gemm::GemmUniversalMode::kGemm;
    arguments.problem_shape = {m, n, int(call.k), int(call.batch)};
    arguments.mainloop.ptr_A = static_cast<const typename Kernel::ElementA*>(swap ? call.b : call.a);
    arguments.mainloop.ptr_B = static_cast<const typename Kernel::ElementB*>(swap ? call.a : call.b);
    set_stride(arguments.mainloop.dA, swap ? call.ldb : call.lda, m, call.k, call.batch);
    set_stride(arguments.mainloop.dB, swap ? call.lda : call.ldb, n, call.k, call.batch);
    if constexpr (cute::is_same_v<typename Spec::Fusion, Scaled<typename Spec::Output>>) {
      auto& scales = arguments.epilogue.thread.op_0;
      scales.scalar_ptrs[0] = static_cast<const float*>(call.scale_a);
      scales.scalar_ptrs[1] = static_cast<const float*>(call.scale_b);
      // Without a batch stride CUTLASS reads them before it waits for the kernels that may write them.
      cute::get<2>(scales.dScalar[0]) = 1;
    } else {
      arguments.epilogue.thread.alpha = call.alpha;
      arguments.epilogue.thread.beta = call.beta;
    }
    arguments.epilogue.ptr_D = static_cast<typename Spec::Output*>(call.d);
    set_stride(arguments.epilogue.dD, call.ldd, m, n, call.batch);

    using Order = decltype(arguments.scheduler.raster_order);
    const int raster = call.arguments[RASTER];
    arguments.scheduler.raster_order = raster == ALONG_M   ? Order::AlongM
                                       : raster == ALONG_N ? Order::AlongN
                                                           : Order::Heuristic;
    arguments.scheduler.max_swizzle_size = call.arguments[SWIZZLE];
    if constexpr (stream_k) {
      using Mode = decltype(arguments.scheduler.decomposition_mode);
      arguments.scheduler.splits = call.arguments[SPLIT_K];
      arguments.scheduler.decomposition_mode = call.arguments[SPLIT_K] > 1 ? Mode::SplitK : Mode::StreamK;
    }
    return cudaSuccess;
  }

  static size_t workspace_bytes(const GemmpickCall* call) {
    Arguments arguments{};
    return describe(*call, arguments) ? 0 : Kernel::get_workspace_size(arguments);  // bind reports the error
  }

  static int bind(const GemmpickCall* call, GemmpickBinding* storage) {
    Arguments arguments{};
    if (auto error = describe(*call, arguments)) return error;
    // CUTLASS checks extents, and only asserts on addresses and strides.
    const uintptr_t offsets = uintptr_t(call->a) | uintptr_t(call->b) | uintptr_t(call->d) |
                              (call->lda | call->ldb) * sizeof(typename Spec::Input) |
                              call->ldd * sizeof(typename Spec::Output);
    if (offsets % 16 || !Kernel::can_implement(arguments)) return GEMMPICK_UNSUPPORTED;
    if (Kernel::get_workspace_size(arguments) > call->workspace_bytes) return GEMMPICK_WORKSPACE_TOO_SMALL;
    auto* binding =
        new (storage) Binding{Kernel::to_underlying_arguments(arguments, call->workspace), arguments,
                              one_cluster(), call->workspace, call->arguments[EARLY_LAUNCH]};
    binding->geometry.grid = Kernel::get_grid_shape(binding->params);
    return GEMMPICK_OK;
  }

  static int launch(const GemmpickBinding* storage, cudaStream_t stream) {
    const auto& binding = *reinterpret_cast<const Binding*>(storage);
    // Stream-K counts finished parts in its workspace, which must be zero before every launch.
    if (stream_k && Kernel::initialize_workspace(binding.arguments, binding.workspace, stream) !=
                        cutlass::Status::kSuccess)
      return GEMMPICK_LAUNCH_FAILED;
    cudaLaunchAttribute attributes[2];
    const cudaLaunchConfig_t config = binding.geometry.config(attributes, stream, true);
    const void* parameters[] = {&binding.params, &binding.early_launch};
    return cudaLaunchKernelExC(&config, binding.geometry.entry, const_cast<void**>(parameters));
  }
};

}  // namespace gemmpick

// Defines the device function NAME_entry, and exports the GemmpickKernel NAME.
#define GEMMPICK_EXPORT(NAME, SPEC)                                                                     \
  extern "C" __global__ void __launch_bounds__(gemmpick::KernelOf<SPEC>::MaxThreadsPerBlock, 1)         \
      NAME##_entry(const __grid_constant__ gemmpick::KernelOf<SPEC>::Params params, int early_launch) { \
    gemmpick::run_block<SPEC>(params, early_launch);                                                    \
  }                                                                                                     \
  struct NAME##_address {                                                                               \
    static const void* address() { return reinterpret_cast<const void*>(NAME##_entry); }                \
  };                                                                                                    \
  using NAME##_host = gemmpick::Host<SPEC, NAME##_address>;                                             \
  extern "C" __attribute__((visibility("default")))                                                     \
  const GemmpickKernel NAME = {NAME##_host::workspace_bytes, NAME##_host::bind, NAME##_host::launch,    \
                               gemmpick::KernelOf<SPEC>::SharedStorageSize};
