#include "client/cli/profile.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "kernels/base/utf8.h"
#include "kernels/tensor/non_finite.h"

namespace halfpipe::cli {
namespace {

// With more kernels, those that are alike share a row, and the fastest rows become one.
constexpr size_t kMostRows = 20;

// The text that stands for a kernel: its line, or its description if the server has the program.
class SourceLines {
 public:
  explicit SourceLines(const Program& program) {
    if (program.named()) return;
    const absl::string_view text = absl::StripPrefix(program.source(), "\xEF\xBB\xBF");
    lines_ = absl::StrSplit(absl::StrReplaceAll(text, {{"\r\n", "\n"}}), absl::ByAnyChar("\r\n"));
  }

  std::string TextOf(const KernelProfile& kernel) const {
    constexpr size_t kMostBytes = 60;
    const bool is_known = kernel.line >= 1 && kernel.line <= std::ssize(lines_);
    const absl::string_view whole =
        absl::StripAsciiWhitespace(is_known ? lines_[kernel.line - 1] : kernel.description);
    std::string text(whole.size() <= kMostBytes ? whole : ClipUtf8(whole, kMostBytes - 3));
    if (text.size() < whole.size()) text += "...";
    std::ranges::replace_if(text, absl::ascii_iscntrl, ' ');
    return text;
  }

 private:
  std::vector<std::string> lines_;
};

struct Row {
  size_t first = 0;  // the index of its first kernel
  size_t count = 0;
  double seconds = 0;
  double flops = 0;
  double bytes = 0;
  NonFinite written;

  void Add(const Row& other) {
    count += other.count;
    seconds += other.seconds;
    flops += other.flops;
    bytes += other.bytes;
    written += other.written;
  }
};

// Kernels are alike if they have the same line, kind and shapes, as those of a model's layers do.
std::vector<Row> RowsOf(const std::vector<KernelProfile>& kernels) {
  std::vector<Row> rows;
  std::map<std::pair<int, std::string>, size_t> alike;
  for (size_t i = 0; i < kernels.size(); ++i) {
    const KernelProfile& kernel = kernels[i];
    const std::string shapes = kernel.description.substr(0, kernel.description.find_first_of(":;"));
    const size_t row = kernels.size() <= kMostRows
                           ? i
                           : alike.try_emplace({kernel.line, shapes}, rows.size()).first->second;
    if (row == rows.size()) rows.push_back({.first = i});
    rows[row].Add({.count = 1,
                   .seconds = absl::ToDoubleSeconds(kernel.time),
                   .flops = kernel.flops,
                   .bytes = static_cast<double>(kernel.bytes),
                   .written = {kernel.nan_count, kernel.infinity_count}});
  }
  std::ranges::sort(rows, {}, [](const Row& row) { return std::pair(-row.seconds, row.first); });
  return rows;
}

class Table {
 public:
  explicit Table(double total_seconds) : total_seconds_(total_seconds) {}

  void Add(const Row& row, std::string kernels, std::string line, std::string text) {
    constexpr int kBarWidth = 10;
    const double share = total_seconds_ > 0 ? row.seconds / total_seconds_ : 0;
    const auto rate = [&](double amount) {
      return row.seconds > 0 ? absl::StrFormat("%.1f", amount / row.seconds / 1e9) : "-";
    };
    const std::string bar(std::lround(std::clamp(share, 0.0, 1.0) * kBarWidth), '#');
    cells_.push_back({absl::StrFormat("%.3f", row.seconds * 1e3),
                      absl::StrFormat("%.0f%% %-*s", share * 100, kBarWidth, bar), rate(row.flops),
                      rate(row.bytes), absl::StrCat(row.written.nans),
                      absl::StrCat(row.written.infinities), std::move(kernels), std::move(line),
                      std::move(text)});
  }

  // All columns but the last are aligned to the right.
  std::string ToString() const {
    std::array<int, kColumns - 1> widths = {};
    for (const Cells& row : cells_) {
      for (size_t i = 0; i < widths.size(); ++i)
        widths[i] = std::max(widths[i], static_cast<int>(row[i].size()));
    }
    std::string text;
    for (const Cells& row : cells_) {
      for (size_t i = 0; i < widths.size(); ++i)
        absl::StrAppendFormat(&text, "%*s  ", widths[i], row[i]);
      absl::StrAppend(&text, row.back(), "\n");
    }
    return text;
  }

 private:
  static constexpr size_t kColumns = 9;
  using Cells = std::array<std::string, kColumns>;

  double total_seconds_;
  std::vector<Cells> cells_ = {
      {"ms", "share          ", "GFLOP/s", "GB/s", "NaN", "inf", "kernel", "line", "source"}};
};

std::string FormatTable(const std::vector<KernelProfile>& kernels, const SourceLines& source) {
  const std::vector<Row> rows = RowsOf(kernels);
  Row all;
  for (const Row& row : rows) all.Add(row);
  Table table(all.seconds);
  Row rest;
  for (size_t i = 0; i < rows.size(); ++i) {
    const Row& row = rows[i];
    if (i >= kMostRows && rows.size() > kMostRows + 1) {
      rest.Add(row);
      continue;
    }
    const KernelProfile& kernel = kernels[row.first];
    const std::string repeats = row.count > 1 ? absl::StrCat(" (x", row.count, ")") : "";
    table.Add(row, absl::StrCat(row.first + 1, repeats), absl::StrCat(kernel.line),
              source.TextOf(kernel));
  }
  if (rest.count > 0) table.Add(rest, "", "", absl::StrCat("(", rest.count, " other kernels)"));
  if (all.count > 1) table.Add(all, "", "", absl::StrCat("(all ", all.count, " kernels)"));
  return table.ToString();
}

// Only the inputs that were sent can be looked at. A resident tensor may hold such values too.
std::string FormatFirst(absl::string_view what, int64_t KernelProfile::* in_kernel,
                        int64_t NonFinite::* in_input, const std::vector<KernelProfile>& kernels,
                        const SourceLines& source, const Inputs& inputs) {
  const auto first = std::ranges::find_if(
      kernels, [&](const KernelProfile& kernel) { return kernel.*in_kernel > 0; });
  if (first == kernels.end()) return "";
  std::string text = absl::StrCat("first ", what, ": kernel ", first - kernels.begin() + 1,
                                  ", line ", first->line, ": ", source.TextOf(*first), "\n");
  for (const auto& [name, input] : inputs) {
    const auto* tensor = std::get_if<Tensor>(&input);
    if (tensor == nullptr) continue;
    const NonFinite held = CountNonFinite(tensor->dtype(), tensor->data(), tensor->elements());
    if (held.*in_input == 0) continue;
    absl::StrAppend(&text, "  the input ", name, " already held ", held.*in_input, "\n");
  }
  return text;
}

}  // namespace

std::string FormatProfile(const RunStats& stats, const Program& program, const Inputs& inputs) {
  const std::vector<KernelProfile>& kernels = stats.kernels;
  if (stats.kernel_count == 0) return "no kernel ran\n";
  if (kernels.empty()) return "this server is too old to send a profile\n";
  const SourceLines source(program);
  return absl::StrCat(
      FormatTable(kernels, source),
      FormatFirst("infinity", &KernelProfile::infinity_count, &NonFinite::infinities, kernels,
                  source, inputs),
      FormatFirst("NaN", &KernelProfile::nan_count, &NonFinite::nans, kernels, source, inputs));
}

}  // namespace halfpipe::cli
