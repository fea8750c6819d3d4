// Pools a block at a time: several small planes, or a few rows of a large one. The tape runs on
// each block's result while it is in cache. Vectors lie along rows, or across planes if those are
// narrow or interleaved in memory. An input that is not contiguous along the vectors is first
// copied.
#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory>
#include <span>

#include "kernels/base/status_macros.h"
#include "kernels/cpu/common/kernel.h"
#include "kernels/cpu/common/scratch.h"
#include "kernels/cpu/tape/tape_machine.h"
#include "kernels/simd/matmul/widen_matrix.h"
#include "kernels/simd/pool/pool.h"

namespace halfpipe::cpu {
namespace {

// The height or the width, cut into stretches of `block` outputs.
struct PooledAxis {
  struct Stretch {
    simd::PoolAxis sizes;
    int64_t first_input = 0;
    int64_t first_output = 0;
  };

  PooledAxis(const PoolStep& pool, int axis)
      : whole{pool.input.axes[1 + axis].size, pool.shape[2 + axis], pool.window.size[axis],
              pool.window.stride[axis], pool.window.padding[axis]},
        input_stride(pool.input.axes[1 + axis].stride) {}

  int64_t InputsFor(int64_t outputs) const {
    return std::min((outputs - 1) * whole.stride + whole.size, whole.inputs);
  }
  // Makes the stretches as long as they can be with this many inputs.
  void Fit(int64_t inputs) {
    is_whole = inputs >= whole.inputs;
    const int64_t outputs = std::max<int64_t>(inputs - whole.size, 0) / whole.stride + 1;
    block = is_whole ? whole.outputs : EvenPart(whole.outputs, outputs);
    stretches = DivideUp(whole.outputs, block);
  }

  Stretch operator[](int64_t index) const {
    if (is_whole) return {whole};
    const int64_t outputs = std::min(block, whole.outputs - index * block);
    const int64_t start = index * block * whole.stride - whole.padding;
    const int64_t first = std::max<int64_t>(start, 0);
    const int64_t end = std::min(start + (outputs - 1) * whole.stride + whole.size, whole.inputs);
    return {{end - first, outputs, whole.size, whole.stride, first - start}, first, index * block};
  }

  simd::PoolAxis whole;
  int64_t input_stride = 0;
  // A whole axis includes any last inputs that no window reaches, which keeps its planes
  // contiguous.
  bool is_whole = false;
  int64_t block = 1;
  int64_t stretches = 1;
};

// Widens a box with these axes to a dense array, in as few and as long runs as its strides allow.
void WidenBox(const simd::Matrix& corner, const std::array<BufferAxis, 3>& box, float* to) {
  std::array<BufferAxis, 3> axes;
  for (const BufferAxis& axis : box) {
    if (axis.size == 1) continue;
    if (axes[2].stride == axis.size * axis.stride) {
      axes[2] = {axes[2].size * axis.size, axis.stride};
    } else {
      axes = {axes[1], axes[2], axis};
    }
  }
  // Each copy takes the last axis and the closer of the others, which may allow a SIMD transpose.
  const std::array pitches = {axes[1].size * axes[2].size, axes[2].size};
  const int rows = axes[0].size > 1 && std::abs(axes[0].stride) < std::abs(axes[1].stride) ? 0 : 1;
  const int outer = 1 - rows;
  simd::Prefetcher none;
  for (int64_t i = 0; i < axes[outer].size; ++i) {
    const simd::Matrix from = corner.WithStrides(axes[outer].stride, 0).From(i, 0);
    simd::WidenMatrix(from.WithStrides(axes[rows].stride, axes[2].stride), axes[rows].size,
                      axes[2].size, to + i * pitches[outer], pitches[rows], none);
  }
}

class PoolKernel final : public Kernel {
 public:
  PoolKernel(const StepContext& context, const PoolStep& pool)
      : nest_(context.nest),
        op_(pool.op),
        program_(CompileTape(context.plan, nest_,
                             {.supplied = nest_.InstructionsOf(Instruction::Kind::kReceive),
                              .roots = OutputsOf(nest_),
                              .is_epilogue = true})),
        input_(program_.walks[pool.input.access]),
        height_(pool, 0),
        width_(pool, 1) {
    ChooseBlocks();
  }

  Needs needs() const override {
    return {.good_rows = across_planes_ ? block_planes_ : 1,
            .row_multiple = across_planes_ ? std::min(block_planes_, input_.rows.RunFrom(0)) : 1,
            .seconds = seconds_per_plane() * static_cast<double>(nest_.row_count())};
  }

  int64_t footprint_bytes() const override { return kBytes<PoolKernel> + program_.heap_bytes(); }

  int64_t TileCount(const Share& share, int /*pass*/) const override {
    return DivideUp(BlockCount(share), BlocksPerTile(share));
  }

  absl::Status RunTile(const Share& share, int /*pass*/, int64_t tile) const override {
    const int64_t count = BlocksPerTile(share);
    const int64_t end = std::min((tile + 1) * count, BlockCount(share));
    for (int64_t index = tile * count; index < end; ++index) {
      const int64_t row = index / width_.stretches;
      const int64_t first = share.begin + row / height_.stretches * block_planes_;
      const int64_t last = std::min(first + block_planes_, share.end);
      // Each part of the block has evenly spaced planes.
      for (int64_t plane = first, planes = 0; plane < last; plane += planes) {
        planes = std::min(last - plane, input_.rows.RunFrom(plane));
        HP_RETURN_IF_ERROR(RunBlock(share, plane, planes, height_[row % height_.stretches],
                                    width_[index % width_.stretches]));
      }
    }
    return absl::OkStatus();
  }

 private:
  void ChooseBlocks() {
    constexpr int64_t kBlockFloats = 12 << 10;
    constexpr int64_t kVector = simd::kPoolSlack;
    constexpr int64_t kSmallPlane = 128;
    const int64_t adjacent = std::min(input_.rows.RunFrom(0), nest_.row_count());
    const int64_t area = height_.whole.inputs * width_.whole.inputs;
    const bool is_channels_last = input_.rows.stride() == 1 && adjacent >= kVector / 2;
    const bool is_narrow =
        width_.whole.inputs <= kVector / 2 && area <= kSmallPlane && adjacent >= kVector;
    across_planes_ = is_channels_last || is_narrow;
    // A block of interleaved planes takes several whole cache lines of them, and so outgrows L1.
    const int64_t floats = across_planes_ ? kBlockFloats / 8 : kBlockFloats;
    // Neighbouring blocks both read the rows that their windows share.
    const int64_t least_rows = height_.InputsFor(height_.whole.size > height_.whole.stride ? 4 : 1);
    width_.Fit(std::max(floats / least_rows, 2 * width_.whole.size));
    const int64_t pitch = RoundUp(width_[0].sizes.inputs, across_planes_ ? 1 : kVector);
    height_.Fit(floats / pitch);
    const int64_t fitting = kBlockFloats / 2 / (pitch * height_[0].sizes.inputs);
    if (across_planes_) {
      block_planes_ = std::max(fitting / kVector, int64_t{4}) * kVector;
    } else if (height_.stretches == 1 && width_.stretches == 1) {
      block_planes_ = std::max<int64_t>(2 * fitting, 1);
    }
  }

  double seconds_per_plane() const {
    constexpr double kSecondsPerInput = 2e-10;
    constexpr double kSecondsPerTap = 6e-11;
    const simd::PoolAxis& height = height_.whole;
    const simd::PoolAxis& width = width_.whole;
    const auto columns = static_cast<double>(height.outputs) *
                         static_cast<double>(RoundUp(width.inputs, simd::kPoolSlack));
    return kSecondsPerInput * static_cast<double>(height.inputs * width.inputs) +
           kSecondsPerTap * columns * static_cast<double>(height.size + width.size) +
           SecondsPerElement(program_) * static_cast<double>(nest_.row_length());
  }

  int64_t BlockCount(const Share& share) const {
    return DivideUp(share.rows(), block_planes_) * height_.stretches * width_.stretches;
  }

  int64_t BlocksPerTile(const Share& share) const {
    constexpr double kUsualTile = 100e-6;
    const int64_t blocks = BlockCount(share);
    const double seconds = seconds_per_plane() * static_cast<double>(share.rows());
    const int64_t tiles = static_cast<int64_t>(std::min(seconds / kUsualTile, 1e15)) + 1;
    return DivideUp(blocks, RoundUp(tiles, share.workers));
  }

  // Whether the loops can read a block where it is. They read on past its end, so the share must
  // have more elements there. `offset` is that of the block's first element within its first plane.
  bool IsReadable(const Share& share, int64_t first_plane, int64_t offset,
                  const simd::PoolBlock& block, const simd::PoolInput& input) const {
    if ((across_planes_ ? input.plane_stride : input.column_stride) != 1 ||
        std::min({input.plane_stride, input.row_stride, input.column_stride}) < 0) {
      return false;
    }
    const int64_t planes = std::min(share.end - first_plane, input_.rows.RunFrom(first_plane));
    const int64_t beyond = (planes - block.planes) * input.plane_stride +
                           (height_.whole.inputs - block.height.inputs) * input.row_stride +
                           (width_.whole.inputs - block.width.inputs) * input.column_stride -
                           offset;
    const int64_t lanes = across_planes_ ? block.planes : block.width.inputs;
    return beyond >= RoundUp(lanes, simd::kPoolSlack) - lanes;
  }

  // Returns the copy.
  simd::PoolInput Copy(const simd::Matrix& corner, const simd::PoolBlock& block, float* to) const {
    const BufferAxis planes{block.planes, input_.rows.stride()};
    const BufferAxis rows{block.height.inputs, height_.input_stride};
    const BufferAxis columns{block.width.inputs, width_.input_stride};
    const auto* data = reinterpret_cast<const std::byte*>(to);
    if (across_planes_) {
      WidenBox(corner, {rows, columns, planes}, to);
      return {data, DType::kF32, 1, columns.size * planes.size, planes.size};
    }
    WidenBox(corner, {planes, rows, columns}, to);
    return {data, DType::kF32, rows.size * columns.size, columns.size, 1};
  }

  // If the block is contiguous, the memory that follows it, which the next block then reads.
  static std::span<const std::byte> Upcoming(const simd::PoolBlock& block,
                                             const simd::PoolInput& input) {
    const int64_t extent = (block.planes - 1) * input.plane_stride +
                           (block.height.inputs - 1) * input.row_stride +
                           (block.width.inputs - 1) * input.column_stride + 1;
    if (extent != block.input_floats()) return {};
    const int64_t bytes = extent * SizeOf(input.dtype);
    return {input.data + bytes, static_cast<size_t>(bytes)};
  }

  absl::Status RunBlock(const Share& share, int64_t first_plane, int64_t plane_count,
                        const PooledAxis::Stretch& rows, const PooledAxis::Stretch& columns) const {
    const simd::PoolBlock block{plane_count, rows.sizes, columns.sizes, across_planes_};
    const auto room = [](int64_t floats) {
      return RoundUp(floats, simd::kPoolSlack) + simd::kPoolSlack;
    };
    const int64_t scratch_floats = room(block.scratch_floats());
    thread_local Scratch memory;
    HP_ASSIGN_OR_RETURN(float* const scratch,
                        memory.Get<float>(scratch_floats + room(std::max(block.input_floats(),
                                                                         block.output_floats()))));
    // It may hold a copy of the input, and then gets the result.
    float* const planes = scratch + scratch_floats;

    const Region region = share.memory->RegionOf(input_.index);
    const int64_t offset =
        rows.first_input * height_.input_stride + columns.first_input * width_.input_stride;
    const simd::Matrix corner =
        input_.MatrixAt(region, input_.OffsetAt(first_plane, 0) + offset, 0, 0);
    simd::PoolInput input{corner.data, corner.dtype, input_.rows.stride(), height_.input_stride,
                          width_.input_stride};
    const std::span<const std::byte> upcoming = Upcoming(block, input);
    if (region.interleaved != nullptr || !IsReadable(share, first_plane, offset, block, input)) {
      input = Copy(corner, block, planes);
    }
    simd::Pool(op_, block, input, scratch, planes, upcoming);

    // The tape's columns are a plane's elements, so it takes partial rows one at a time.
    const int64_t area = block.height.outputs * block.width.outputs;
    const int64_t run = width_.stretches == 1 ? area : block.width.outputs;
    int64_t column = rows.first_output * width_.whole.outputs + columns.first_output;
    for (int64_t done = 0; done < area; done += run, column += width_.whole.outputs) {
      const Strip results = StripOfFloats(planes + done, area);
      HP_RETURN_IF_ERROR(
          RunTape(program_, share, {first_plane, block.planes, column, run}, {&results, 1}));
    }
    return absl::OkStatus();
  }

  const LoopNest& nest_;
  const Op op_;
  const TapeProgram program_;
  const Walk& input_;
  PooledAxis height_;
  PooledAxis width_;
  bool across_planes_ = false;
  int64_t block_planes_ = 1;
};

}  // namespace

std::unique_ptr<Kernel> MakeKernel(const StepContext& context, const PoolStep& pool) {
  return std::make_unique<PoolKernel>(context, pool);
}

}  // namespace halfpipe::cpu
