// cuBLASLt computes the sums a chunk at a time, and the epilogue then finds each chunk in L2. With
// no epilogue, cuBLASLt writes the result itself.
#include "kernels/cuda/steps/matmul/product_step.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "kernels/base/status_macros.h"

namespace halfpipe::cuda {
namespace {

// The access through which the tape stores the sums as floats, if it does nothing else.
std::optional<int> PlainStore(const Tape& tape) {
  const Instruction& store = tape.back();
  const bool is_plain =
      tape.size() == 2 && tape.front().kind == Instruction::Kind::kReceive && IsFloat(store.dtype);
  return is_plain ? std::optional(store.argument) : std::nullopt;
}

// The parts of an operand that a box of this `shape` reads.
std::vector<OperandPart> PartsOf(const StepContext& context, const ProductStep::Factor& factor,
                                 const Shape& shape, std::span<const View> views) {
  std::vector<OperandPart> parts;
  for (const ProductStep::Part& part : factor) {
    Box box{Shape(shape.size(), 0), shape};
    if (const std::optional<Window>& window = context.nest.accesses[part.access].window) {
      const size_t axis = context.nest.SeamAxis(*window);
      const int64_t first = views[window->position].origin;
      box.start[axis] = std::max<int64_t>(window->begin - first, 0);
      box.shape[axis] = std::min(window->end - first, shape[axis]) - box.start[axis];
      if (box.shape[axis] <= 0) continue;
    }
    parts.push_back({{views[part.access], context.TypeOf(part.access), part.depth_stride},
                     box,
                     part.depth_begin,
                     part.depth_end});
  }
  return parts;
}

class ProductKernel final : public StepKernel {
 public:
  ProductKernel(const StepContext& context, const ProductStep& product)
      : context_(context),
        product_(product),
        tape_(context),
        plain_store_(PlainStore(context.nest.tape)) {}

  std::vector<const std::string*> sources() const override {
    if (plain_store_) return {};
    return {&tape_.source()};
  }
  Work work() const override { return WorkOfProduct(context_, product_, tape_); }
  int64_t footprint_bytes() const override { return kBytes<ProductKernel> + tape_.heap_bytes(); }

  absl::Status Enqueue(const LaunchContext& launch, const Shape& shape,
                       std::span<const View> views) const override {
    const auto enqueue = [&](const Multiplier& multiplier) {
      if (plain_store_) {
        const Matrices target{views[*plain_store_], context_.TypeOf(*plain_store_)};
        if (multiplier.CanWrite(target)) return MultiplyInto(multiplier, shape, target);
      }
      const Shape limit = multiplier.ChunkLimit(launch.gpu.tuning().chunk_elements);
      return ForEachChunk(shape, limit, [&](const Box& chunk) -> absl::Status {
        HP_ASSIGN_OR_RETURN(const ScratchArray sums, SumsOf(launch, multiplier, chunk));
        return tape_.Launch(launch, chunk, views, sums.view);
      });
    };
    return WithMultiplier(launch, context_, product_, shape, views, enqueue);
  }

 private:
  static absl::Status MultiplyInto(const Multiplier& multiplier, const Shape& shape,
                                   const Matrices& target) {
    return ForEachChunk(shape, multiplier.ChunkLimit(kMaxElements), [&](const Box& chunk) {
      return multiplier.Multiply(chunk, {target.view.From(chunk.start), target.dtype});
    });
  }

  const StepContext context_;
  const ProductStep& product_;
  const StepTape tape_;
  const std::optional<int> plain_store_;
};

}  // namespace

Work WorkOfProduct(const StepContext& context, const ProductStep& product, const StepTape& tape) {
  // On tensor cores, this many multiply-adds take as long as one element of a memory-bound map.
  constexpr double kMultiplyAddsPerElement = 2048;
  const double multiply_adds =
      static_cast<double>(context.nest.elements()) * static_cast<double>(product.depth);
  const DType dtype = context.TypeOf(product.left.front().access);
  const auto is_alike = [&](const ProductStep::Part& part) {
    return context.TypeOf(part.access) == dtype;
  };
  const bool on_tensor_cores = IsHalf(dtype) && std::ranges::all_of(product.left, is_alike) &&
                               std::ranges::all_of(product.right, is_alike);
  Work work = tape.work(product.depth);
  work.map_elements += multiply_adds / kMultiplyAddsPerElement;
  (on_tensor_cores ? work.tensor_core_flops : work.other_flops) += 2 * multiply_adds;
  return work;
}

absl::Status TryThenConservatively(absl::FunctionRef<absl::Status(bool conservative)> enqueue) {
  absl::Status status = enqueue(false);
  if (absl::IsUnimplemented(status)) status = enqueue(true);
  // To a gRPC client, UNIMPLEMENTED would say that the method does not exist.
  return absl::IsUnimplemented(status) ? absl::InternalError(status.message()) : status;
}

absl::Status WithMultiplier(const LaunchContext& launch, const StepContext& context,
                            const ProductStep& product, const Shape& shape,
                            std::span<const View> views,
                            absl::FunctionRef<absl::Status(const Multiplier&)> enqueue) {
  const std::vector<OperandPart> left = PartsOf(context, product.left, shape, views);
  const std::vector<OperandPart> right = PartsOf(context, product.right, shape, views);
  return TryThenConservatively([&](bool conservative) {
    return enqueue(Multiplier(launch, shape, left, right, conservative));
  });
}

absl::StatusOr<ScratchArray> SumsOf(const LaunchContext& launch, const Multiplier& multiplier,
                                    const Box& chunk) {
  HP_ASSIGN_OR_RETURN(ScratchArray sums, ScratchArray::Make(launch, DType::kF32, chunk.shape));
  HP_RETURN_IF_ERROR(multiplier.Multiply(chunk, {sums.view, DType::kF32}));
  return sums;
}

std::unique_ptr<StepKernel> MakeKernel(const StepContext& context, const ProductStep& product) {
  return std::make_unique<ProductKernel>(context, product);
}

}  // namespace halfpipe::cuda
