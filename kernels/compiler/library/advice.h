// What to write in place of PyTorch's spellings, and of NumPy's that cannot work here. Each
// function returns the end of an error message, from its semicolon on, or nothing. Advice suggests
// only what works and is exact.
#pragma once

#include <span>
#include <string>

#include "absl/strings/string_view.h"

namespace halfpipe::language {

// For `name(...)`, which is no function.
std::string AdviceForFunction(absl::string_view name);
// For `x.name(...)`, which is no method.
std::string AdviceForMethod(absl::string_view name);
// For `module.name(...)`. Nothing unless `module` is a well-known one.
std::string AdviceForModule(absl::string_view module, absl::string_view name);
// For `keyword=`, which is none of the `parameters` of `function`.
std::string AdviceForKeyword(absl::string_view function,
                             std::span<const absl::string_view> parameters,
                             absl::string_view keyword);
// For a name that is no tensor, such as `torch.float16` or `float64`.
std::string AdviceForName(absl::string_view name);

}  // namespace halfpipe::language
