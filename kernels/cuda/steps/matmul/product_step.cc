#include "kernels/cuda/steps/matmul/product_step.h"

#include <algorithm>

#include "kernels/base/status_macros.h"
#include "kernels/cuda/steps/matmul/faster_route.h"

namespace halfpipe::cuda {
namespace {

// Whether the tape only stores or yields the sums, as floats.
bool IsPlain(const Tape& tape) {
  return tape.size() == 2 && tape.front().kind == Instruction::Kind::kReceive &&
         (tape.back().kind == Instruction::Kind::kYield || IsFloat(tape.back().dtype));
}

class StoringReceiver final : public SumsReceiver {
 public:
  StoringReceiver(const StepTape& tape, const LaunchContext& launch, std::span<const View> views)
      : tape_(tape), launch_(launch), views_(views) {}

  absl::Status Receive(const Box& chunk, const View& sums) override {
    return tape_.Launch(launch_, chunk, views_, sums);
  }

 private:
  const StepTape& tape_;
  const LaunchContext& launch_;
  const std::span<const View> views_;
};

class ProductKernel final : public StepKernel {
 public:
  ProductKernel(const StepContext& context, const ProductStep& product)
      : product_(context, product) {}

  std::vector<const std::string*> sources() const override { return product_.sources(); }
  Work work() const override { return product_.work(); }
  const StepProduct* product() const override { return &product_; }
  int64_t footprint_bytes() const override { return kBytes<ProductKernel> + product_.heap_bytes(); }

  absl::Status Enqueue(const LaunchContext& launch, const Shape& shape,
                       std::span<const View> views) const override {
    return product_.Enqueue(launch, shape, views);
  }

  std::unique_ptr<SumsReceiver> MakeReceiver(const LaunchContext& launch, const Shape& /*shape*/,
                                             std::span<const View> views) const override {
    return std::make_unique<StoringReceiver>(product_.tape(), launch, views);
  }

 private:
  const StepProduct product_;
};

}  // namespace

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

StepProduct::StepProduct(const StepContext& context, const ProductStep& product)
    : context_(context),
      product_(product),
      tape_(context),
      scheme_(ProductScheme::For(context, product)),
      fused_(MakeFusedKernel(1)) {}

std::optional<FusedKernel> StepProduct::MakeFusedKernel(int siblings) const {
  if (!scheme_) return std::nullopt;
  KernelBody body = scheme_->Body();
  body.siblings = siblings;
  return FusedKernel::Make(context_, body, scheme_->argument_bytes());
}

bool StepProduct::IsLike(const StepProduct& other) const {
  return fused_ && other.fused_ && nest().shape == other.nest().shape && depth() == other.depth() &&
         nest().accesses.size() == other.nest().accesses.size() &&
         fused_->source() == other.fused_->source();
}

std::vector<const std::string*> StepProduct::sources() const {
  std::vector<const std::string*> all;
  if (fused_) all.push_back(&fused_->source());
  if (!IsPlain(context_.nest.tape)) all.push_back(&tape_.source());
  return all;
}

Work StepProduct::work() const {
  // On tensor cores, this many multiply-adds take as long as one element of a memory-bound map.
  constexpr double kMultiplyAddsPerElement = 2048;
  const double multiply_adds =
      static_cast<double>(context_.nest.elements()) * static_cast<double>(product_.depth);
  DType dtype = context_.TypeOf(product_.left.front().access);
  for (const ProductStep::Factor* factor : {&product_.left, &product_.right}) {
    for (const ProductStep::Part& part : *factor) {
      dtype = CommonFactorType(dtype, context_.TypeOf(part.access));
    }
  }
  const bool on_tensor_cores = dtype != DType::kF32;
  Work work = tape_.work(product_.depth);
  work.map_elements += multiply_adds / kMultiplyAddsPerElement;
  (on_tensor_cores ? work.tensor_core_flops : work.other_flops) += 2 * multiply_adds;
  return work;
}

bool StepProduct::CanFuse(const LaunchContext& launch, const Shape& shape,
                          std::span<const View> views) const {
  return fused_ && CanLaunch(*scheme_, launch.gpu.tuning(), shape, {product_, views});
}

absl::StatusOr<Grid> StepProduct::AddArguments(const LaunchContext& launch, const Shape& shape,
                                               std::span<const View> views, const View& yielded,
                                               std::vector<std::byte>& parameter) const {
  HP_ASSIGN_OR_RETURN(const ProductLaunch own,
                      PrepareLaunch(*scheme_, launch.gpu, shape, {product_, views}));
  HP_RETURN_IF_ERROR(fused_->AddArguments(launch, own.arguments, {Shape(shape.size(), 0), shape},
                                          views, yielded, parameter));
  return own.grid;
}

absl::Status StepProduct::Enqueue(const LaunchContext& launch, const Shape& shape,
                                  std::span<const View> views, const View& yielded) const {
  const auto with_cublas = [&] { return EnqueueWithCublas(launch, shape, views, yielded); };
  if (!CanFuse(launch, shape, views)) return with_cublas();
  const auto with_kernel = [&]() -> absl::Status {
    std::vector<std::byte> parameter;
    HP_ASSIGN_OR_RETURN(const Grid grid, AddArguments(launch, shape, views, yielded, parameter));
    return fused_->Launch(launch, grid, parameter);
  };
  return EnqueueFasterRoute(launch, *fused_, shape, product_.depth, with_kernel, with_cublas);
}

std::optional<Matrices> StepProduct::PlainTarget(std::span<const View> views,
                                                 const View& yielded) const {
  if (!IsPlain(context_.nest.tape)) return std::nullopt;
  const Instruction& last = context_.nest.tape.back();
  if (last.kind == Instruction::Kind::kYield) return Matrices{yielded, DType::kF32};
  return Matrices{views[last.argument], context_.TypeOf(last.argument)};
}

absl::Status StepProduct::EnqueueWithCublas(const LaunchContext& launch, const Shape& shape,
                                            std::span<const View> views,
                                            const View& yielded) const {
  const std::vector<OperandPart> left = PartsOf(context_, product_.left, shape, views);
  const std::vector<OperandPart> right = PartsOf(context_, product_.right, shape, views);
  const std::optional<Matrices> target = PlainTarget(views, yielded);
  return TryThenConservatively([&](bool conservative) {
    const Multiplier multiplier(launch, shape, left, right, conservative);
    if (target && multiplier.CanWrite(*target)) {
      return ForEachChunk(shape, multiplier.ChunkLimit(kMaxElements), [&](const Box& chunk) {
        return multiplier.Multiply(chunk, {target->view.From(chunk.start), target->dtype});
      });
    }
    // The tape then finds each chunk in L2.
    const Shape limit = multiplier.ChunkLimit(launch.gpu.tuning().chunk_elements);
    return ForEachChunk(shape, limit, [&](const Box& chunk) -> absl::Status {
      HP_ASSIGN_OR_RETURN(const ScratchArray sums, SumsOf(launch, multiplier, chunk));
      return tape_.Launch(launch, chunk, views, sums.view,
                          yielded.strides.empty() ? yielded : yielded.From(chunk.start));
    });
  });
}

absl::Status TryThenConservatively(absl::FunctionRef<absl::Status(bool conservative)> enqueue) {
  absl::Status status = enqueue(false);
  if (absl::IsUnimplemented(status)) status = enqueue(true);
  // To a gRPC client, UNIMPLEMENTED would say that the method does not exist.
  return absl::IsUnimplemented(status) ? absl::InternalError(status.message()) : status;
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
