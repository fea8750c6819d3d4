// A fake NVRTC. The host's compiler builds each kernel as a shared object, which is cached in the
// user's cache folder under a hash of all its inputs.
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <sstream>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "kernels/cuda/codegen/kernel_source.h"
#include "kernels/cuda/testing/fake_state.h"

namespace halfpipe::cuda::fake {
namespace {

namespace fs = std::filesystem;
using Headers = std::map<std::string, std::string>;

// HP_HOST_COMPILER comes from the build, with this build's sanitizers.
constexpr absl::string_view kCompile = HP_HOST_COMPILER
    " -std=c++17 -O0 -ffp-contract=off -fPIC -fvisibility=hidden -fno-exceptions -pipe"
    " -fno-asynchronous-unwind-tables"
#ifdef __clang__
    // Without this, Clang's precompiled headers refer to the temporary folder in which they were
    // made.
    " -Xclang -fmodules-embed-all-files"
#endif
    ;

struct Program {
  std::string source;
  Headers headers;
  std::string log;
  std::string image;
};

Program& Of(nvrtcProgram program) { return *reinterpret_cast<Program*>(program); }

std::string Read(const fs::path& path) {
  std::stringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

void Write(const fs::path& path, const std::string& text) {
  fs::create_directories(path.parent_path());
  std::ofstream(path) << text;
}

std::string NameFor(const std::string& content) {
  return absl::StrCat(absl::Hex(std::hash<std::string>()(content)), "-", content.size());
}

// A unique temporary name. The result is renamed into place, so that other processes never see it
// half written.
fs::path DraftOf(const fs::path& path) {
  static std::atomic<int> drafts = 0;
  return absl::StrCat(path.string(), ".", getpid(), ".", drafts++);
}

fs::path CacheFolder() {
  if (const char* cache = std::getenv("XDG_CACHE_HOME")) return cache;
  const char* home = std::getenv("HOME");
  return home != nullptr ? fs::path(home) / ".cache" : fs::temp_directory_path();
}

bool RunCompiler(const fs::path& folder, const std::string& arguments, std::string& log) {
  const fs::path log_file = DraftOf(folder / "log");
  const int status = std::system(absl::StrCat("cd '", folder.string(), "' && ", kCompile, " -I. ",
                                              arguments, " 2>'", log_file.string(), "'")
                                     .c_str());
  log += Read(log_file);
  fs::remove(log_file);
  return status == 0;
}

// A folder with these headers, precompiled as all.h.
fs::path FolderWith(Headers headers, std::string& log) {
  const fs::path testing = "kernels/cuda/testing";
  headers["kernels/cuda/kernel/platform.h"] = Read(HP_SOURCE_DIR / testing / "host_platform.h");
  headers[testing / "host_thread.h"] = Read(HP_SOURCE_DIR / testing / "host_thread.h");
  headers["all.h"] = R"(#include "kernels/cuda/kernel/rows.h"
#include "kernels/cuda/kernel/top_k.h"
)";
  std::string content = absl::StrCat(kCompile, __VERSION__);
  for (const auto& [name, text] : headers) absl::StrAppend(&content, name, text);
  fs::path folder = CacheFolder() / "halfpipe" / "host-kernels" / NameFor(content);
  if (fs::exists(folder)) return folder;

  const fs::path draft = DraftOf(folder);
  for (const auto& [name, text] : headers) Write(draft / name, text);
  std::error_code lost_the_race;
  if (RunCompiler(draft, "-x c++-header all.h -o all.h.gch", log)) {
    fs::rename(draft, folder, lost_the_race);
  }
  fs::remove_all(draft);
  return folder;
}

nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = CUDA_VERSION / 1000;
  *minor = 0;
  return NVRTC_SUCCESS;
}

// With no list, the compiler asks for machine code.
nvrtcResult nvrtcGetNumSupportedArchs(int* /*count*/) { return NVRTC_ERROR_INTERNAL_ERROR; }
constexpr auto nvrtcGetSupportedArchs = nvrtcGetNumSupportedArchs;

const char* nvrtcGetErrorString(nvrtcResult /*result*/) { return "NVRTC_ERROR"; }

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* /*name*/,
                               int count, const char* const* texts, const char* const* names) {
  auto* created = new Program{.source = source};
  for (int i = 0; i < count; ++i) created->headers[names[i]] = texts[i];
  *program = reinterpret_cast<nvrtcProgram>(created);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram handle, int count, const char* const* options) {
  Program& program = Of(handle);
  std::string architecture;
  bool contracts = true;
  for (absl::string_view option : std::span(options, count)) {
    if (absl::ConsumePrefix(&option, "--gpu-architecture=sm_")) architecture = std::string(option);
    if (option == "--fmad=false") contracts = false;
  }
  if (architecture.ends_with('a')) architecture.pop_back();
  if (contracts) Reject("a kernel to compile with contraction");

  const fs::path folder = FolderWith(program.headers, program.log);
  if (!fs::exists(folder)) return NVRTC_ERROR_COMPILATION;
  // all.h stands in for the first line, which includes one of its parts.
  const std::string source = absl::StrCat(
      program.source.substr(program.source.find('\n')),
      "extern \"C\" [[gnu::visibility(\"default\")]] const HostKernel entry = HostEntry<",
      kKernelName, ">::kValue;\n");
  const fs::path library = folder / (NameFor(source) + ".so");
  program.image = absl::StrCat(architecture, " ", library.string());
  if (fs::exists(library)) return NVRTC_SUCCESS;

  const std::string draft = DraftOf(library).filename();
  Write(folder / (draft + ".cc"), source);
  const bool compiled = RunCompiler(
      folder, absl::StrCat("-include all.h -shared -nostdlib ", draft, ".cc -o ", draft),
      program.log);
  fs::remove(folder / (draft + ".cc"));
  if (compiled) fs::rename(folder / draft, library);
  return compiled ? NVRTC_SUCCESS : NVRTC_ERROR_COMPILATION;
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
constexpr auto nvrtcGetCUBINSize = GetSize<&Program::image>;
constexpr auto nvrtcGetCUBIN = Get<&Program::image>;
constexpr auto nvrtcGetPTXSize = nvrtcGetCUBINSize;
constexpr auto nvrtcGetPTX = nvrtcGetCUBIN;

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  delete &Of(*program);
  *program = nullptr;
  return NVRTC_SUCCESS;
}

}  // namespace

void AddFakeNvrtc(Driver& driver) { HP_NVRTC_FUNCTIONS(HP_ADD) }

}  // namespace halfpipe::cuda::fake
