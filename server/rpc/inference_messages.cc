#include "server/rpc/inference_messages.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "proto/convert.h"
#include "server/store/names.h"

namespace halfpipe {
namespace {

using InputMessage = inference::ModelInferRequest::InferInputTensor;

constexpr const char* kVersion = "1";
constexpr const char* kPlatform = "halfpipe";

// A DType as the protocol writes it: by name in tensors, and by number in a model's configuration.
struct Spelling {
  const char* name;
  inference::DataType number;
};

Spelling SpellingOf(DType dtype) {
  switch (dtype) {
    case DType::kF16:
      return {"FP16", inference::TYPE_FP16};
    case DType::kBf16:
      return {"BF16", inference::TYPE_BF16};
    case DType::kF32:
      return {"FP32", inference::TYPE_FP32};
    case DType::kI32:
      return {"INT32", inference::TYPE_INT32};
    case DType::kI64:
      return {"INT64", inference::TYPE_INT64};
    case DType::kBool:
      return {"BOOL", inference::TYPE_BOOL};
    case DType::kU8:
      return {"UINT8", inference::TYPE_UINT8};
    case DType::kI8:
      return {"INT8", inference::TYPE_INT8};
  }
  HP_UNREACHABLE();
}

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

template <typename Message>
void DescribeTensor(const std::string& name, DType dtype, const Shape& shape, Message& message) {
  message.set_name(name);
  message.set_datatype(SpellingOf(dtype).name);
  message.mutable_shape()->Assign(shape.begin(), shape.end());
}

template <typename Message>
void ConfigureTensor(const NamedProgram::Port& port, Message& message) {
  message.set_name(port.name);
  message.set_data_type(SpellingOf(port.dtype).number);
  message.mutable_dims()->Assign(port.shape.begin(), port.shape.end());
}

template <typename Port>
absl::StatusOr<const Port*> FindPort(const std::vector<Port>& ports, absl::string_view kind,
                                     const std::string& name) {
  const auto found = std::ranges::find(ports, name, &Port::name);
  if (found != ports.end()) return &*found;
  const auto append = [](std::string* text, const Port& port) { *text += port.name; };
  return Invalid("the model has no ", kind, " ", Quoted(name), "; it has ",
                 ports.empty() ? "none" : absl::StrJoin(ports, ", ", append));
}

template <typename Element>
std::string BytesOf(const google::protobuf::RepeatedField<Element>& field) {
  if (field.empty()) return {};
  return {reinterpret_cast<const char*>(field.data()), field.size() * sizeof(Element)};
}

// The protocol lists 8-bit integers in its 32-bit fields.
template <typename Byte, typename Element>
absl::StatusOr<std::string> Narrowed(const InputMessage& input,
                                     const google::protobuf::RepeatedField<Element>& field) {
  std::string bytes;
  bytes.reserve(field.size());
  for (const Element value : field) {
    if (!std::in_range<Byte>(value)) {
      return Invalid("the input ", Quoted(input.name()), " is ", input.datatype(),
                     ", which cannot hold ", value);
    }
    bytes.push_back(static_cast<char>(value));
  }
  return bytes;
}

absl::StatusOr<std::string> ContentsOf(const InputMessage& input, DType dtype) {
  const inference::InferTensorContents& contents = input.contents();
  switch (dtype) {
    case DType::kBool:
      return BytesOf(contents.bool_contents());
    case DType::kU8:
      return Narrowed<uint8_t>(input, contents.uint_contents());
    case DType::kI8:
      return Narrowed<int8_t>(input, contents.int_contents());
    case DType::kI32:
      return BytesOf(contents.int_contents());
    case DType::kI64:
      return BytesOf(contents.int64_contents());
    case DType::kF32:
      return BytesOf(contents.fp32_contents());
    case DType::kF16:
    case DType::kBf16:
      return Invalid("the input ", Quoted(input.name()), " is ", input.datatype(),
                     ", which must come in `raw_input_contents`");
  }
  HP_UNREACHABLE();
}

// `raw` is null if the request has no raw contents.
absl::StatusOr<Tensor> TakeInput(const InputMessage& input, std::string* raw, DType dtype) {
  const std::string& name = input.name();
  if (input.parameters().contains("shared_memory_region")) {
    return Invalid("the input ", Quoted(name),
                   " is in shared memory, which this server cannot read");
  }
  if (input.datatype() != SpellingOf(dtype).name) {
    return Invalid("the input ", Quoted(name), " has the datatype ", Quoted(input.datatype()),
                   ", but the model takes ", SpellingOf(dtype).name);
  }
  if (raw != nullptr && input.contents().ByteSizeLong() > 0) {
    return Invalid("the input ", Quoted(name), " has both `contents` and `raw_input_contents`");
  }
  v1::Tensor tensor;
  tensor.set_dtype(std::string(DTypeName(dtype)));
  *tensor.mutable_shape() = input.shape();
  if (raw != nullptr) {
    tensor.set_data(std::move(*raw));
  } else {
    HP_ASSIGN_OR_RETURN(*tensor.mutable_data(), ContentsOf(input, dtype));
  }
  return TakeTensor(name, tensor);
}

absl::StatusOr<Request> TakeInputs(const NamedProgram& model,
                                   inference::ModelInferRequest& message) {
  const int raw_count = message.raw_input_contents_size();
  if (raw_count > 0 && raw_count != message.inputs_size()) {
    return Invalid("the request has ", message.inputs_size(), " inputs, but ", raw_count,
                   " `raw_input_contents`");
  }
  std::set<absl::string_view> names;
  for (const InputMessage& input : message.inputs()) names.insert(input.name());
  HP_RETURN_IF_ERROR(model.CheckInputs(names));
  Request request{.program = model.text()};
  for (int i = 0; i < message.inputs_size(); ++i) {
    const InputMessage& input = message.inputs(i);
    HP_ASSIGN_OR_RETURN(const auto* port, FindPort(model.inputs(), "input", input.name()));
    std::string* const raw = raw_count > 0 ? message.mutable_raw_input_contents(i) : nullptr;
    HP_ASSIGN_OR_RETURN(Tensor tensor, TakeInput(input, raw, port->dtype));
    if (!request.inputs.emplace(input.name(), std::move(tensor)).second) {
      return Invalid("the input ", Quoted(input.name()), " is given twice");
    }
  }
  return request;
}

// Empty for all of them. Which outputs there are is known only once the call is planned.
absl::StatusOr<std::vector<std::string>> WantedOutputs(
    const NamedProgram& model, const inference::ModelInferRequest& message) {
  // The text spells each output's name, which bounds what a call needs to keep until then.
  int64_t room = std::ssize(model.text()) + int64_t{kMaxNameBytes};
  std::vector<std::string> names;
  std::set<absl::string_view> seen;
  for (const auto& output : message.outputs()) {
    // These extensions change what the output means, so they cannot be silently ignored.
    for (const char* extension : {"classification", "shared_memory_region"}) {
      if (output.parameters().contains(extension)) {
        return Invalid("the output ", Quoted(output.name()), " asks for `", extension,
                       "`, which this server does not offer");
      }
    }
    if (!seen.insert(output.name()).second) continue;
    room -= std::ssize(output.name());
    if (room < 0) return Invalid("the request asks for outputs that the model does not have");
    names.push_back(output.name());
  }
  return names;
}

class InferReply final : public ReplyFormat {
 public:
  InferReply(const Host& host, const inference::ModelInferRequest& message,
             std::vector<std::string> wanted)
      : host_(host), wanted_(std::move(wanted)) {
    fields_.set_model_name(message.model_name());
    fields_.set_model_version(kVersion);
    fields_.set_id(message.id());
  }

  absl::StatusOr<int64_t> Prepare(const std::vector<Call::Output>& outputs,
                                  Call::Effect /*effect*/) override {
    int64_t bytes = kOutputFramingBytes;
    int64_t shared_bytes = 0;
    if (wanted_.empty()) {
      for (const Call::Output& output : outputs) wanted_.push_back(output.name);
    }
    for (const std::string& name : wanted_) {
      HP_ASSIGN_OR_RETURN(const Call::Output* output, FindPort(outputs, "output", name));
      places_.push_back(output - outputs.data());
      DescribeTensor(name, output->type.dtype, output->type.shape, *fields_.add_outputs());
      bytes += kOutputFramingBytes + output->type.bytes();
      shared_bytes += Outgoing::SharedBytes(output->type);
    }
    bytes += static_cast<int64_t>(fields_.ByteSizeLong());
    HP_RETURN_IF_ERROR(
        CheckReplySize(host_, bytes, "; RunStream with `program_name` sends outputs of any size"));
    return bytes - shared_bytes;
  }

  absl::StatusOr<Outgoing> Encode(std::vector<Tensor> tensors,
                                  const Call::Stats& /*stats*/) override {
    Outgoing reply(fields_);
    for (const size_t place : places_) {
      reply.AddField(inference::ModelInferResponse::kRawOutputContentsFieldNumber,
                     std::move(tensors[place]));
    }
    return reply;
  }

 private:
  const Host& host_;
  std::vector<std::string> wanted_;
  std::vector<size_t> places_;
  inference::ModelInferResponse fields_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<const NamedProgram>> FindModel(const Host& host,
                                                              const std::string& name,
                                                              const std::string& version) {
  HP_ASSIGN_OR_RETURN(auto program, host.programs.Find(name));
  if (version.empty() || version == kVersion) return program;
  return absl::NotFoundError(absl::StrCat("the model ", Quoted(name), " has only the version ",
                                          kVersion, ", not ", Quoted(version)));
}

void DescribeModel(const std::string& name, const NamedProgram::Description& program,
                   inference::ModelMetadataResponse& metadata) {
  metadata.set_name(name);
  // The `const char*` overload draws a false warning from GCC 12, so pass a std::string.
  metadata.add_versions(std::string(kVersion));
  metadata.set_platform(kPlatform);
  for (const auto& [port, dtype, shape] : program.inputs) {
    DescribeTensor(port, dtype, shape, *metadata.add_inputs());
  }
  for (const auto& [port, dtype, shape] : program.outputs) {
    DescribeTensor(port, dtype, shape, *metadata.add_outputs());
  }
}

void DescribeModel(const std::string& name, const NamedProgram::Description& program,
                   inference::ModelConfigResponse& reply) {
  inference::ModelConfig& config = *reply.mutable_config();
  config.set_name(name);
  config.set_platform(kPlatform);
  for (const NamedProgram::Port& port : program.inputs) ConfigureTensor(port, *config.add_input());
  for (const NamedProgram::Port& port : program.outputs)
    ConfigureTensor(port, *config.add_output());
}

absl::StatusOr<Inference> TakeInference(const Host& host, inference::ModelInferRequest& message) {
  HP_ASSIGN_OR_RETURN(auto model, FindModel(host, message.model_name(), message.model_version()));
  HP_ASSIGN_OR_RETURN(std::vector<std::string> wanted, WantedOutputs(*model, message));
  HP_ASSIGN_OR_RETURN(Request request, TakeInputs(*model, message));
  request.named = std::move(model);
  return Inference{std::move(request),
                   std::make_unique<InferReply>(host, message, std::move(wanted))};
}

}  // namespace halfpipe
