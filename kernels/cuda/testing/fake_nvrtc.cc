// A fake NVRTC. It has the real one compile each kernel to PTX, which also stands in for machine
// code. The PTX is cached in the user's cache folder, which all builds share.
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <set>
#include <sstream>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "kernels/cuda/testing/fake_state.h"

namespace halfpipe::cuda::fake {
namespace {

namespace fs = std::filesystem;

struct Program {
  std::string source;
  std::map<std::string, std::string> headers;
  std::string log;
  std::string ptx;
  std::string cubin;
};

Program& Of(nvrtcProgram program) { return *reinterpret_cast<Program*>(program); }

const Driver& RealNvrtc() {
  static const Driver driver = [] {
    Driver loaded;
    if (const absl::Status status = LoadNvrtc(loaded); !status.ok()) {
      std::fprintf(stderr, "The fake CUDA needs the real NVRTC: %s\n", status.ToString().c_str());
      std::abort();
    }
    return loaded;
  }();
  return driver;
}

// Appends `text` and the headers that it includes, so that editing any other keeps the key.
void AppendWithHeaders(const Program& program, const std::string& text,
                       std::set<std::string>& included, std::string& key) {
  key += text;
  for (const auto& [name, header] : program.headers) {
    if (absl::StrContains(text, absl::StrCat("#include \"", name)) &&
        included.insert(name).second) {
      AppendWithHeaders(program, header, included, key);
    }
  }
}

fs::path CachePath(const Program& program, const std::vector<std::string>& options) {
  std::string key = absl::StrCat(CUDA_VERSION, absl::StrJoin(options, " "));
  std::set<std::string> included;
  AppendWithHeaders(program, program.source, included, key);
  const char* cache = std::getenv("XDG_CACHE_HOME");
  const char* home = std::getenv("HOME");
  const fs::path folder = cache != nullptr  ? fs::path(cache)
                          : home != nullptr ? fs::path(home) / ".cache"
                                            : fs::temp_directory_path();
  return folder / "halfpipe" / "ptx" /
         absl::StrCat(absl::Hex(std::hash<std::string>()(key)), "-", key.size(), ".ptx");
}

// The file is renamed into place, so that other processes never see it half written. A cache that
// cannot be written only costs time.
void WriteCache(const fs::path& path, const std::string& text) {
  static std::atomic<int> drafts = 0;
  const fs::path draft = absl::StrCat(path.string(), ".", getpid(), ".", drafts++);
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  if (std::ofstream(draft) << text << std::flush) fs::rename(draft, path, ignored);
}

nvrtcResult CompileToPtx(Program& program, const std::vector<std::string>& options) {
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const auto& [name, text] : program.headers) {
    names.push_back(name.c_str());
    texts.push_back(text.c_str());
  }
  std::vector<const char*> words;
  words.reserve(options.size());
  for (const std::string& option : options) words.push_back(option.c_str());

  const Driver& real = RealNvrtc();
  nvrtcProgram handle = nullptr;
  nvrtcResult result =
      real.nvrtcCreateProgram(&handle, program.source.c_str(), "kernel.cu",
                              static_cast<int>(names.size()), texts.data(), names.data());
  if (result != NVRTC_SUCCESS) return result;
  result = real.nvrtcCompileProgram(handle, static_cast<int>(words.size()), words.data());
  const auto fetch = [&](auto get_size, auto get) -> std::string {
    size_t size = 0;
    get_size(handle, &size);
    std::vector<char> text(size + 1);
    get(handle, text.data());
    return text.data();
  };
  program.log = fetch(real.nvrtcGetProgramLogSize, real.nvrtcGetProgramLog);
  if (result == NVRTC_SUCCESS) program.ptx = fetch(real.nvrtcGetPTXSize, real.nvrtcGetPTX);
  real.nvrtcDestroyProgram(&handle);
  return result;
}

nvrtcResult nvrtcVersion(int* major, int* minor) { return RealNvrtc().nvrtcVersion(major, minor); }

nvrtcResult nvrtcGetNumSupportedArchs(int* count) {
  return RealNvrtc().nvrtcGetNumSupportedArchs(count);
}

nvrtcResult nvrtcGetSupportedArchs(int* architectures) {
  return RealNvrtc().nvrtcGetSupportedArchs(architectures);
}

const char* nvrtcGetErrorString(nvrtcResult result) {
  return RealNvrtc().nvrtcGetErrorString(result);
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* /*name*/,
                               int count, const char* const* texts, const char* const* names) {
  const MutexLock lock(SharedMutex());
  const auto with_fault = [&planted = Shared().faults.planted](const char* text) -> std::string {
    if (planted.right.empty()) return text;
    return absl::StrReplaceAll(text, {{planted.right, planted.wrong}});
  };
  auto* created = new Program{.source = with_fault(source)};
  for (int i = 0; i < count; ++i) created->headers[names[i]] = with_fault(texts[i]);
  *program = reinterpret_cast<nvrtcProgram>(created);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram handle, int count, const char* const* words) {
  Program& program = Of(handle);
  std::vector<std::string> options(words, words + count);
  if (std::ranges::count(options, "--fmad=false") == 0) {
    Reject("a kernel to compile with contraction");
  }
  bool wants_cubin = false;
  for (std::string& option : options) {
    wants_cubin |= absl::StrReplaceAll({{"=sm_", "=compute_"}}, &option) > 0;
  }

  const fs::path path = CachePath(program, options);
  if (const std::ifstream cached(path); cached) {
    program.ptx = (std::stringstream() << cached.rdbuf()).str();
  } else {
    const nvrtcResult result = CompileToPtx(program, options);
    if (result != NVRTC_SUCCESS) return result;
    WriteCache(path, program.ptx);
  }
  if (wants_cubin) program.cubin = absl::StrCat(program.ptx, kCubinSuffix);
  return NVRTC_SUCCESS;
}

template <std::string Program::* kText>
nvrtcResult GetSize(nvrtcProgram program, size_t* size) {
  *size = (Of(program).*kText).size() + 1;
  return NVRTC_SUCCESS;
}

template <std::string Program::* kText>
nvrtcResult Get(nvrtcProgram program, char* target) {
  const std::string& text = Of(program).*kText;
  std::memcpy(target, text.c_str(), text.size() + 1);
  return NVRTC_SUCCESS;
}

constexpr auto nvrtcGetProgramLogSize = GetSize<&Program::log>;
constexpr auto nvrtcGetProgramLog = Get<&Program::log>;
constexpr auto nvrtcGetCUBINSize = GetSize<&Program::cubin>;
constexpr auto nvrtcGetCUBIN = Get<&Program::cubin>;
constexpr auto nvrtcGetPTXSize = GetSize<&Program::ptx>;
constexpr auto nvrtcGetPTX = Get<&Program::ptx>;

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  delete &Of(*program);
  *program = nullptr;
  return NVRTC_SUCCESS;
}

}  // namespace

void AddFakeNvrtc(Driver& driver) { HP_NVRTC_FUNCTIONS(HP_ADD) }

}  // namespace halfpipe::cuda::fake
