// Pools a block at a time: several small planes, or a few rows of a large one. A block's input is
// widened to dense f32 rows in cache, whatever its type and strides, and the tape runs on its
// result.
#include <algorithm>
#include <memory>
#include <span>

#include "kernels/base/status_macros.h"
#include "kernels/cpu/common/kernel.h"
#include "kernels/cpu/common/scratch.h"
#include "kernels/cpu/tape/tape_machine.h"
#include "kernels/simd/matmul/widen_matrix.h"
#include "kernels/simd/pool.h"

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
    return {.good_rows = is_channels_last() ? block_planes_ : 1,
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
      HP_RETURN_IF_ERROR(RunBlock(share, share.begin + row / height_.stretches * block_planes_,
                                  height_[row % height_.stretches],
                                  width_[index % width_.stretches]));
    }
    return absl::OkStatus();
  }

 private:
  bool is_channels_last() const { return input_.rows.stride() == 1 && width_.input_stride > 1; }

  void ChooseBlocks() {
    constexpr int64_t kBlockFloats = 6 << 10;
    // Where neighbouring planes share cache lines, a block must use whole lines of them.
    constexpr int64_t kInterleavedPlanes = 32;
    // Neighbouring blocks both widen the rows that their windows share.
    const int64_t least_rows = height_.InputsFor(height_.whole.size > height_.whole.stride ? 4 : 1);
    const int64_t floats = is_channels_last() ? kBlockFloats / 4 : kBlockFloats;
    width_.Fit(std::max(floats / least_rows, 2 * width_.whole.size));
    const int64_t pitch = RoundUp(width_[0].sizes.inputs, simd::kPoolSlack);
    height_.Fit(floats / pitch);
    if (is_channels_last()) {
      block_planes_ = kInterleavedPlanes;
    } else if (height_.stretches == 1 && width_.stretches == 1) {
      block_planes_ = std::max<int64_t>(floats / (pitch * height_[0].sizes.inputs), 1);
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

  // Copies the block's input to `to`, with as few and as long runs as its strides allow. Returns
  // the memory that follows it, if it is contiguous, since the next block then reads that.
  std::span<const std::byte> Widen(const Share& share, int64_t first_plane, int64_t offset,
                                   const simd::PoolBlock& block, float* to) const {
    const Region region = share.memory->RegionOf(input_.index);
    const int64_t rows = block.height.inputs;
    const int64_t columns = block.width.inputs;
    const int64_t area = rows * columns;
    const int64_t down = height_.input_stride;
    const int64_t along = columns == 1 ? down : width_.input_stride;
    const bool is_one_run = rows == 1 || down == columns * along;
    std::span<const std::byte> upcoming;
    simd::Prefetcher none;
    for (int64_t done = 0, planes = 0; done < block.planes; done += planes, to += planes * area) {
      planes = std::min(block.planes - done, input_.rows.RunFrom(first_plane + done));
      const simd::Matrix from = input_.MatrixAt(
          region, input_.OffsetAt(first_plane + done, 0) + offset, input_.rows.stride(), along);
      if (is_one_run && (planes == 1 || from.row_stride == area * along)) {
        simd::WidenMatrix(from, 1, planes * area, to, 0, none);
        if (along == 1 && region.interleaved == nullptr) {
          upcoming = {from.From(0, planes * area).data, size_t(planes * area * SizeOf(from.dtype))};
        }
      } else if (is_one_run) {
        simd::WidenMatrix(from, planes, area, to, area, none);
      } else if (is_channels_last() || planes > rows) {
        for (int64_t y = 0; y < rows; ++y) {
          const simd::Matrix line = from.WithStrides(down, 0).From(y, 0);
          simd::WidenMatrix(line.WithStrides(from.row_stride, along), planes, columns,
                            to + y * columns, area, none);
        }
      } else {
        for (int64_t plane = 0; plane < planes; ++plane) {
          simd::WidenMatrix(from.From(plane, 0).WithStrides(down, width_.input_stride), rows,
                            columns, to + plane * area, columns, none);
        }
      }
    }
    return upcoming;
  }

  absl::Status RunBlock(const Share& share, int64_t first_plane, const PooledAxis::Stretch& rows,
                        const PooledAxis::Stretch& columns) const {
    const simd::PoolBlock block{std::min(block_planes_, share.end - first_plane), rows.sizes,
                                columns.sizes};
    const auto room = [](int64_t floats) {
      return RoundUp(floats, simd::kPoolSlack) + simd::kPoolSlack;
    };
    const int64_t scratch_floats = room(block.scratch_floats());
    // The result may replace the input, which is no longer needed by then.
    thread_local Scratch memory;
    HP_ASSIGN_OR_RETURN(float* const scratch,
                        memory.Get<float>(scratch_floats + room(std::max(block.input_floats(),
                                                                         block.output_floats()))));
    float* const planes = scratch + scratch_floats;
    const int64_t offset =
        rows.first_input * height_.input_stride + columns.first_input * width_.input_stride;
    simd::Pool(op_, block, planes, scratch, planes,
               Widen(share, first_plane, offset, block, planes));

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
  int64_t block_planes_ = 1;
};

}  // namespace

std::unique_ptr<Kernel> MakeKernel(const StepContext& context, const PoolStep& pool) {
  return std::make_unique<PoolKernel>(context, pool);
}

}  // namespace halfpipe::cpu
