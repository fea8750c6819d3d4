#include "server/programs/program_loader.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/check.h"
#include "kernels/compiler/expand/compile.h"
#include "server/store/names.h"

namespace halfpipe {
namespace {

// All that the log may say of a compiler's error.
std::string StatusAndPosition(const absl::Status& error) {
  const std::string position = PositionOf(error);
  return absl::StrCat("status=", absl::StatusCodeToString(error.code()),
                      position.empty() ? "" : " position=", position);
}

}  // namespace

ProgramLoader::ProgramLoader(TensorStore& store, Programs& programs, Options options)
    : store_(store), programs_(programs), options_(std::move(options)) {}

absl::Status ProgramLoader::Start() {
  while (!TryToLoad()) continue;
  if (const std::vector<Problem> problems = Problems(); !problems.empty()) {
    const Problem& first = problems.front();
    return {first.error.code(), absl::StrCat(first.path, ": ", first.error.message())};
  }
  if (entries_.empty()) options_.on_notice({false, "--programs holds no NAME.hp yet"});
  Publish();
  return absl::OkStatus();
}

void ProgramLoader::Poll() {
  // A file that never stops changing must not hold up the others for ever.
  constexpr int kMostUnsettledPolls = 10;
  ProgramListing listing = ProgramListing::Of(options_.folders);
  const bool has_changed = listing != loaded_;
  const bool has_settled = listing == last_polled_;
  last_polled_ = std::move(listing);
  unsettled_polls_ = has_changed ? unsettled_polls_ + 1 : 0;
  if (has_changed && (has_settled || unsettled_polls_ > kMostUnsettledPolls)) Reload();
}

void ProgramLoader::Reload() {
  if (!TryToLoad()) return;  // Poll() will find that change.
  unsettled_polls_ = 0;
  Publish();
  for (const auto& [path, error, may_quote_program] : Problems()) {
    const std::string message(error.message());
    options_.on_notice({true,
                        absl::StrCat("cannot load ", path, ", so any last good version stays: ",
                                     may_quote_program ? StatusAndPosition(error) : message),
                        may_quote_program ? message : ""});
  }
}

bool ProgramLoader::TryToLoad() {
  ProgramListing listing = ProgramListing::Of(options_.folders);
  // Of two files with one name, the one that has it already keeps it, so those go first.
  const auto has_its_name = [&](const ProgramFile& file) {
    const auto entry = entries_.find(file.name());
    return entry != entries_.end() && entry->second.file.path == file.path;
  };
  std::vector<ProgramFile> files;
  std::ranges::copy_if(listing.files, std::back_inserter(files), has_its_name);
  std::ranges::remove_copy_if(listing.files, std::back_inserter(files), has_its_name);
  std::vector<absl::StatusOr<std::string>> texts;
  texts.reserve(files.size());
  for (const ProgramFile& file : files) texts.push_back(file.Read());
  if (ProgramListing::Of(options_.folders) != listing) return false;
  loaded_ = std::move(listing);

  std::map<std::string, Entry> before = std::exchange(entries_, {});
  other_problems_.clear();
  for (const auto& [folder, error] : loaded_.unreadable_folders) {
    other_problems_.push_back({absl::StrCat("--programs=", folder), error});
  }
  for (const auto& [name, entry] : before) {
    if (!loaded_.unreadable_folders.contains(entry.file.folder)) continue;
    entries_.emplace(name, Entry{entry.file, entry.served, entry.is_ready});
  }
  for (size_t i = 0; i < files.size(); ++i) {
    const std::string name = files[i].name();
    const auto [entry, is_free] = entries_.emplace(name, before[name]);
    if (is_free) {
      entry->second.file = files[i];
      Update(entry->second, texts[i]);
    } else {
      other_problems_.push_back(
          {files[i].path, absl::InvalidArgumentError(
                              absl::StrCat("another program is named ", Quoted(name), " too"))});
    }
  }
  for (const auto& [name, entry] : before) {
    if (entry.served == nullptr || entries_.contains(name)) continue;
    options_.on_notice({false, absl::StrCat("removed the program ", Quoted(name))});
  }
  return true;
}

void ProgramLoader::Update(Entry& entry, const absl::StatusOr<std::string>& text) {
  entry.problem.reset();
  entry.held_back.reset();
  const auto refuse = [&](const absl::Status& error) {
    entry.problem = {entry.file.path, error, /*may_quote_program=*/text.ok()};
  };
  if (!text.ok()) return refuse(text.status());
  if (entry.served != nullptr && entry.served->text() == *text) return;
  const absl::StatusOr<Version> version = NamedProgram::Parse(*text, options_.load_prefixes);
  if (!version.ok()) return refuse(version.status());
  const NamedProgram::SharedDescription description = Describe(*version);
  switch (description->state) {
    case NamedProgram::State::kReady:
    case NamedProgram::State::kLacksTensors:
      return Serve(entry, *version);
    case NamedProgram::State::kMismatched:
      // The fault may be the file's or a tensor's. It must not stop start-up, since only a running
      // server can replace the tensor.
      if (entry.served == nullptr) return Serve(entry, *version);
      entry.held_back = *version;
      return refuse(description->error);
    case NamedProgram::State::kBroken:
      return refuse(description->error);
  }
  HP_UNREACHABLE();
}

void ProgramLoader::Serve(Entry& entry, Version version) {
  entry = {.file = entry.file, .served = std::move(version)};
  options_.on_notice({false, absl::StrCat("loaded the program ", Quoted(entry.file.name()),
                                          " from ", entry.file.path.string())});
  UpdateReadiness(entry, /*is_new=*/true);
}

bool ProgramLoader::UpdateReadiness(Entry& entry, bool is_new) {
  const NamedProgram::SharedDescription description = Describe(entry.served);
  const bool is_ready = description->error.ok();
  const bool has_changed = std::exchange(entry.is_ready, is_ready) != is_ready;
  const std::string subject = absl::StrCat("the program ", Quoted(entry.file.name()));
  if (is_ready && has_changed && !is_new) options_.on_notice({false, subject + " is ready"});
  if (!is_ready && (has_changed || is_new)) {
    const bool lacks = description->state == NamedProgram::State::kLacksTensors;
    options_.on_notice({true,
                        absl::StrCat(subject, " is not ready, as it ",
                                     lacks ? "lacks a tensor" : "does not match the stored tensors",
                                     ": ", StatusAndPosition(description->error)),
                        std::string(description->error.message())});
  }
  return has_changed;
}

void ProgramLoader::Refresh() {
  const uint64_t revision = store_.snapshot().change_log()->revision();
  if (std::exchange(refreshed_revision_, revision) == revision) return;
  bool has_changed = false;
  for (auto& [name, entry] : entries_) {
    if (entry.held_back != nullptr && Describe(entry.held_back)->error.ok()) {
      Serve(entry, entry.held_back);
      has_changed = true;
    } else if (entry.served != nullptr) {
      has_changed |= UpdateReadiness(entry, /*is_new=*/false);
    }
  }
  if (has_changed) Publish();
}

NamedProgram::SharedDescription ProgramLoader::Describe(const Version& version) const {
  // Without a guard it cannot fail.
  return *version->Describe(store_);
}

std::vector<ProgramLoader::Problem> ProgramLoader::Problems() const {
  std::vector<Problem> problems = other_problems_;
  for (const auto& [name, entry] : entries_) {
    if (entry.problem) problems.push_back(*entry.problem);
  }
  return problems;
}

void ProgramLoader::Publish() {
  Programs::ByName served;
  Overview overview{.broken_files = static_cast<int>(Problems().size())};
  for (const auto& [name, entry] : entries_) {
    if (entry.served == nullptr) continue;
    served.emplace(name, entry.served);
    overview.is_ready.emplace(name, entry.is_ready);
  }
  options_.on_change(overview);
  programs_.Publish(std::move(served));
}

}  // namespace halfpipe
