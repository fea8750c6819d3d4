#include "kernels/cuda/steps/matmul/gemm.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"

namespace halfpipe::cuda {
namespace {

cudaDataType TypeOf(DType dtype) {
  switch (dtype) {
    case DType::kF16:
      return CUDA_R_16F;
    case DType::kBf16:
      return CUDA_R_16BF;
    case DType::kF32:
      return CUDA_R_32F;
    case DType::kI32:
    case DType::kI64:
    case DType::kU8:
    case DType::kI8:
    case DType::kBool:
      break;
  }
  HP_UNREACHABLE();
}

// The alignment of every column of every matrix in the batch. Unless told, cuBLASLt assumes 256
// bytes.
uint32_t AlignmentOf(const Gemm::Matrix& matrix) {
  const auto strides = static_cast<uint64_t>(matrix.layout.leading | matrix.batch_stride);
  return uint32_t{1} << std::countr_zero(matrix.address | strides * SizeOf(matrix.dtype) | 256);
}

uint32_t OperationOf(const Gemm::Matrix& matrix) {
  return matrix.layout.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

// Until cuBLAS 13.3, which came with CUDA 13.2, this algorithm has two faults that give wrong
// results. NVIDIA's release notes list them as 5807900 and CUB-9572.
constexpr int32_t kFaultyAlgorithm = 66;
constexpr size_t kFirstMendedVersion = 130300;

bool MustAvoidFaultyAlgorithm(const Gpu& gpu, const Gemm& gemm) {
  if (gpu.context().driver().cublasLtGetVersion() >= kFirstMendedVersion) return false;
  const int major = gpu.properties().architecture / 10;
  // It can clash with a kernel of another stream that uses Tensor Memory.
  if (major == 10 || major == 11) return true;
  const auto is_too_wide = [](const Gemm::Matrix& matrix) {
    return matrix.layout.leading * SizeOf(matrix.dtype) > std::numeric_limits<int32_t>::max();
  };
  return major == 9 && (is_too_wide(gemm.a) || is_too_wide(gemm.b) || is_too_wide(gemm.d));
}

// All that a GemmPlan depends on, given its GPU.
std::string KeyOf(const Gemm& gemm) {
  std::string key;
  const auto add = [&](std::array<int64_t, 5> words) {
    key.append(reinterpret_cast<const char*>(words.data()), sizeof words);
  };
  add({gemm.m, gemm.n, gemm.k, gemm.batches});
  for (const Gemm::Matrix* matrix : {&gemm.a, &gemm.b, &gemm.d}) {
    add({TypeOf(matrix->dtype), matrix->layout.transposed, matrix->layout.leading,
         matrix->batch_stride, AlignmentOf(*matrix)});
  }
  return key;
}

}  // namespace

// The descriptors and the algorithm for every Gemm that has one key. Any stream may use it.
class GemmPlan {
 public:
  // Not to have found an algorithm is a result too, and worth keeping.
  static OnceCache<GemmPlan>::Result Make(const LaunchContext& launch, const Gemm& gemm) {
    auto plan = std::make_shared<GemmPlan>(launch.gpu.context().driver());
    plan->DescribeProduct(gemm);
    plan->ChooseAlgorithm(launch, gemm);
    absl::Status status = ToStatus(plan->driver_, plan->status_, "a matrix product");
    if (!status.ok() && !absl::IsUnimplemented(status)) return status;
    return plan;
  }

  explicit GemmPlan(const Driver& driver) : driver_(driver) {}
  GemmPlan(const GemmPlan&) = delete;
  GemmPlan& operator=(const GemmPlan&) = delete;

  ~GemmPlan() {
    for (cublasLtMatrixLayout_t layout : {a_, b_, d_}) {
      if (layout != nullptr) driver_.cublasLtMatrixLayoutDestroy(layout);
    }
    if (operation_ != nullptr) driver_.cublasLtMatmulDescDestroy(operation_);
  }

  // Roughly, with what cuBLASLt holds for the descriptors.
  static int64_t bytes() { return 1024; }

  cublasStatus_t Launch(const LaunchContext& launch, const Gemm& gemm) const {
    if (status_ != CUBLAS_STATUS_SUCCESS) return status_;
    const float alpha = 1;
    const float beta = gemm.add_to_d ? 1 : 0;
    const DeviceMemory& workspace = launch.stream.workspace();
    void* d = std::bit_cast<void*>(gemm.d.address);
    return driver_.cublasLtMatmul(
        launch.gpu.cublas(), operation_, &alpha, std::bit_cast<void*>(gemm.a.address), a_,
        std::bit_cast<void*>(gemm.b.address), b_, &beta, d, d_, d, d_, &algorithm_,
        std::bit_cast<void*>(workspace.address()), workspace.bytes(), launch.stream.handle());
  }

 private:
  // After a failure, this does nothing more.
  template <typename Function, typename... Arguments>
  void Do(Function function, Arguments... arguments) {
    if (status_ == CUBLAS_STATUS_SUCCESS) status_ = function(arguments...);
  }

  // The value's type must be as wide as the attribute's.
  template <typename Function, typename Handle, typename Attribute, typename T>
  void Set(Function function, Handle handle, Attribute attribute, T value) {
    Do(function, handle, attribute, &value, sizeof value);
  }

  void DescribeProduct(const Gemm& gemm) {
    Do(driver_.cublasLtMatmulDescCreate, &operation_, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    Set(driver_.cublasLtMatmulDescSetAttribute, operation_, CUBLASLT_MATMUL_DESC_TRANSA,
        OperationOf(gemm.a));
    Set(driver_.cublasLtMatmulDescSetAttribute, operation_, CUBLASLT_MATMUL_DESC_TRANSB,
        OperationOf(gemm.b));
    Describe(a_, gemm.a, gemm.m, gemm.k, gemm.batches);
    Describe(b_, gemm.b, gemm.k, gemm.n, gemm.batches);
    Describe(d_, gemm.d, gemm.m, gemm.n, gemm.batches);
  }

  void Describe(cublasLtMatrixLayout_t& layout, const Gemm::Matrix& matrix, int64_t rows,
                int64_t columns, int64_t batches) {
    if (matrix.layout.transposed) std::swap(rows, columns);
    Do(driver_.cublasLtMatrixLayoutCreate, &layout, TypeOf(matrix.dtype), rows, columns,
       matrix.layout.leading);
    if (batches == 1) return;
    Set(driver_.cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
        static_cast<int32_t>(batches));
    Set(driver_.cublasLtMatrixLayoutSetAttribute, layout,
        CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
  }

  void ChooseAlgorithm(const LaunchContext& launch, const Gemm& gemm) {
    const bool is_wary = MustAvoidFaultyAlgorithm(launch.gpu, gemm);
    if (TryAlgorithms(launch, gemm, is_wary, /*most_alignment=*/256)) return;
    // The faulty algorithm may fill the whole list. It loads its tiles by TMA, which needs 16-byte
    // alignment, so a promise of less leaves room for the others.
    if (is_wary && TryAlgorithms(launch, gemm, is_wary, /*most_alignment=*/8)) return;
    if (status_ == CUBLAS_STATUS_SUCCESS) status_ = CUBLAS_STATUS_NOT_SUPPORTED;
  }

  // Takes the first of the heuristic's answers that is acceptable, and returns whether one was.
  bool TryAlgorithms(const LaunchContext& launch, const Gemm& gemm, bool is_wary,
                     uint32_t most_alignment) {
    cublasLtMatmulPreference_t preference = nullptr;
    Do(driver_.cublasLtMatmulPreferenceCreate, &preference);
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      Set(driver_.cublasLtMatmulPreferenceSetAttribute, preference, attribute, value);
    };
    const auto alignment = [&](const Gemm::Matrix& matrix) {
      return std::min(AlignmentOf(matrix), most_alignment);
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, launch.stream.workspace().bytes());
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(gemm.a));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(gemm.b));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment(gemm.d));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment(gemm.d));
    // The other schemes add the parts of a split K in the output's type.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
           uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    prefer(CUBLASLT_MATMUL_PREF_IMPL_MASK,
           ~uint64_t{CUBLASLT_NUMERICAL_IMPL_FLAGS_INPUT_TF32 |
                     CUBLASLT_NUMERICAL_IMPL_FLAGS_ACCUMULATOR_16F});

    std::array<cublasLtMatmulHeuristicResult_t, 16> answers = {};
    int found = 0;
    Do(driver_.cublasLtMatmulAlgoGetHeuristic, launch.gpu.cublas(), operation_, a_, b_, d_, d_,
       preference, is_wary ? static_cast<int>(answers.size()) : 1, answers.data(), &found);
    if (preference != nullptr) driver_.cublasLtMatmulPreferenceDestroy(preference);
    for (const cublasLtMatmulHeuristicResult_t& answer : std::span(answers).first(found)) {
      if (answer.state != CUBLAS_STATUS_SUCCESS || (is_wary && IsFaulty(answer.algo))) continue;
      algorithm_ = answer.algo;
      return true;
    }
    return false;
  }

  bool IsFaulty(const cublasLtMatmulAlgo_t& algorithm) {
    int32_t id = kFaultyAlgorithm;
    size_t written = 0;
    Do(driver_.cublasLtMatmulAlgoConfigGetAttribute, &algorithm, CUBLASLT_ALGO_CONFIG_ID, &id,
       sizeof id, &written);
    return id == kFaultyAlgorithm;
  }

  const Driver& driver_;
  cublasStatus_t status_ = CUBLAS_STATUS_SUCCESS;
  cublasLtMatmulDesc_t operation_ = nullptr;
  cublasLtMatrixLayout_t a_ = nullptr;
  cublasLtMatrixLayout_t b_ = nullptr;
  cublasLtMatrixLayout_t d_ = nullptr;
  cublasLtMatmulAlgo_t algorithm_ = {};
};

// The stride of an axis of size 1 means nothing.
std::optional<MatrixLayout> ColumnMajorLayout(int64_t rows, int64_t columns, int64_t row_stride,
                                              int64_t column_stride) {
  if (rows > 1 && row_stride != 1) return std::nullopt;
  const int64_t leading = columns > 1 ? column_stride : rows;
  if (leading < rows || leading > std::numeric_limits<int32_t>::max()) return std::nullopt;
  return MatrixLayout{.transposed = false, .leading = leading};
}

std::optional<MatrixLayout> AnyLayout(int64_t rows, int64_t columns, int64_t row_stride,
                                      int64_t column_stride) {
  const auto plain = ColumnMajorLayout(rows, columns, row_stride, column_stride);
  // NOLINTNEXTLINE(readability-suspicious-call-argument): this is the transpose.
  const auto flipped = ColumnMajorLayout(columns, rows, column_stride, row_stride);
  // A vector fits both ways, and loads faster along its length.
  if (!flipped || (plain && plain->leading >= flipped->leading)) return plain;
  return MatrixLayout{.transposed = true, .leading = flipped->leading};
}

// On sm_120 and sm_121, from cuBLAS 13.1 on, such a product can read out of bounds. NVIDIA's
// release notes list that as 6040940 and 5996751.
bool CanBroadcastBatches(const Gpu& gpu) { return gpu.properties().architecture / 10 != 12; }

absl::Status LaunchGemm(const LaunchContext& launch, const Gemm& gemm) {
  HP_ASSIGN_OR_RETURN(const auto plan, launch.gpu.gemm_plans().GetOrMake(KeyOf(gemm), [&] {
    return GemmPlan::Make(launch, gemm);
  }));
  return ToStatus(launch.gpu.context().driver(), plan->Launch(launch, gemm), "a matrix product");
}

}  // namespace halfpipe::cuda
