#include "kernels/cuda/steps/launch.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "kernels/base/status_macros.h"

namespace halfpipe::cuda {
namespace {

using Kind = Instruction::Kind;

// Bounded because each block of a later pass reads all of its row's partial results.
constexpr int64_t kMostSegments = 1024;
// Together with kMostSegments, this keeps a grid below its limit of 2^31 blocks.
constexpr int64_t kMostRowsPerLaunch = int64_t{1} << 20;

absl::Status LaunchWithWords(const LaunchContext& launch, const TapeKernel& tape, int64_t blocks,
                             const kernel::Header& header, const std::vector<Word>& words) {
  HP_ASSIGN_OR_RETURN(auto loaded, launch.gpu.KernelFor(tape.source));
  if (words.size() <= kernel::kMaxInlineWords) {
    kernel::Arguments<kernel::kMaxInlineWords> arguments;
    arguments.header = header;
    std::ranges::copy(words, arguments.words);
    return launch.stream.Launch(
        std::move(loaded), {blocks},
        BytesOf(arguments).first(sizeof header + words.size() * sizeof(Word)));
  }
  const auto bytes = static_cast<int64_t>(words.size() * sizeof(Word));
  HP_ASSIGN_OR_RETURN(const DeviceMemory spilled, launch.stream.Scratch(bytes));
  HP_RETURN_IF_ERROR(launch.stream.Upload(spilled.address(), words.data(), bytes));
  kernel::SpilledArguments arguments = {header, std::bit_cast<const Word*>(spilled.address())};
  return launch.stream.Launch(std::move(loaded), {blocks}, BytesOf(arguments));
}

// Chooses the segments and the team size of a row. They depend only on its length, and so the order
// of a sum does too.
kernel::Header SpreadRow(int64_t length, const Tuning& tuning) {
  kernel::Header header;
  header.row_length = length;
  header.segment_length = RoundUp(DivideUp(length, kMostSegments), tuning.segment_length);
  header.segments = DivideUp(length, header.segment_length);
  const uint64_t pairs_of_groups = DivideUp(length, int64_t{2} * kernel::kGroup);
  header.team_size = header.segments > 1 || pairs_of_groups > kernel::kBlockThreads
                         ? kernel::kBlockThreads
                         : static_cast<Word>(std::bit_ceil(pairs_of_groups));
  return header;
}

absl::Status LaunchRows(const LaunchContext& launch, const TapeKernel& tape, const Shape& shape,
                        const std::vector<Word>& words) {
  const int64_t length = ElementCount(Shape(shape.end() - tape.row_rank, shape.end()));
  kernel::Header header = SpreadRow(length, launch.gpu.tuning());
  header.items = ElementCount(shape) / length;
  header.fault = launch.fault;
  if (header.segments == 1) {
    const int64_t blocks = DivideUp(header.items * header.team_size, kernel::kBlockThreads);
    return LaunchWithWords(launch, tape, blocks, header, words);
  }
  const int64_t blocks = header.items * header.segments;
  HP_ASSIGN_OR_RETURN(const DeviceMemory partials,
                      launch.stream.Scratch(tape.reductions * blocks * int64_t{sizeof(Word)}));
  header.partials = partials.address();
  for (; header.pass < tape.passes; ++header.pass) {
    HP_RETURN_IF_ERROR(LaunchWithWords(launch, tape, blocks, header, words));
  }
  return absl::OkStatus();
}

}  // namespace

View View::From(const Shape& start) const {
  View moved = *this;
  for (size_t axis = 0; axis < start.size(); ++axis) {
    moved.origin += start[axis] * strides[axis] * element_bytes;
  }
  return moved;
}

std::vector<View> ViewsFrom(std::span<const View> views, const Shape& start) {
  std::vector<View> moved;
  moved.reserve(views.size());
  for (const View& view : views) moved.push_back(view.From(start));
  return moved;
}

View DenseView(Word origin, DType dtype, const Shape& shape) {
  return {origin, SizeOf(dtype), DenseLayout(shape).strides};
}

absl::Status ForEachChunk(const Shape& shape, const Shape& limit,
                          absl::FunctionRef<absl::Status(const Box&)> visit) {
  const int rank = static_cast<int>(shape.size());
  Box box = {Shape(rank, 0), shape};
  for (int carry = 0; carry >= 0;) {
    for (int axis = 0; axis < rank; ++axis) {
      box.shape[axis] = std::min(limit[axis], shape[axis] - box.start[axis]);
    }
    HP_RETURN_IF_ERROR(visit(box));
    for (carry = rank - 1; carry >= 0; --carry) {
      box.start[carry] += limit[carry];
      if (box.start[carry] < shape[carry]) break;
      box.start[carry] = 0;
    }
  }
  return absl::OkStatus();
}

Shape LimitLeadingAxes(Shape shape, int end, int64_t count) {
  for (int axis = end - 1; axis >= 0; --axis) {
    shape[axis] = std::clamp<int64_t>(count, 1, shape[axis]);
    count /= shape[axis];
  }
  return shape;
}

int64_t BlocksToCover(int64_t items) {
  return std::min(DivideUp(items, kernel::kBlockThreads), int64_t{1} << 20);
}

absl::StatusOr<std::vector<Word>> PackWords(const LaunchContext& launch, const TapeKernel& tape,
                                            const Shape& shape, std::span<const View> views,
                                            std::span<const Scalar> constants) {
  std::vector<Word> words(shape.begin(), shape.end());
  const auto add_view = [&](const View& view) {
    words.push_back(view.origin);
    words.insert(words.end(), view.strides.begin(), view.strides.end());
  };
  for (const Instruction& instruction : tape.tape) {
    const Kind kind = instruction.kind;
    if (kind == Kind::kConstant) {
      const Scalar constant = constants[instruction.argument];
      words.push_back(instruction.lane == Lane::kFloat ? std::bit_cast<uint32_t>(constant.real)
                                                       : constant.integer);
    } else if (kind == Kind::kLookup) {
      HP_ASSIGN_OR_RETURN(const Word table,
                          launch.gpu.Table(instruction.op, instruction.dtype, launch.stream));
      words.push_back(table);
    } else if (instruction.has_access()) {
      const View& view = views[instruction.argument];
      add_view(view);
      if (kind == Kind::kGather) {
        words.insert(words.end(), {view.gathered.stride, view.gathered.size});
      } else if (kind == Kind::kLoadParts) {
        for (const Concat::Part& part : tape.ConcatOf(instruction).parts) {
          words.insert(words.end(), {views[part.access].window_end, part.type});
          add_view(views[part.access]);
        }
      }
    }
  }
  return words;
}

absl::Status LaunchTape(const LaunchContext& launch, const TapeKernel& tape, const Shape& shape,
                        std::span<const View> views, std::span<const Scalar> constants) {
  if (tape.row_rank == 0) {
    HP_ASSIGN_OR_RETURN(const auto words, PackWords(launch, tape, shape, views, constants));
    const int64_t groups = ElementCount(shape) / shape.back() * DivideUp(shape.back(), tape.width);
    return LaunchWithWords(launch, tape, BlocksToCover(groups),
                           {.items = groups, .fault = launch.fault}, words);
  }
  const Shape limit = LimitLeadingAxes(shape, tape.rank - tape.row_rank, kMostRowsPerLaunch);
  return ForEachChunk(shape, limit, [&](const Box& box) -> absl::Status {
    HP_ASSIGN_OR_RETURN(const auto words,
                        PackWords(launch, tape, box.shape, ViewsFrom(views, box.start), constants));
    return LaunchRows(launch, tape, box.shape, words);
  });
}

}  // namespace halfpipe::cuda
