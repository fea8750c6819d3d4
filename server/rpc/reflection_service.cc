// Server reflection. gRPC's built-in service will not do, because it takes a thread for each stream
// and cannot require a token.
#include <google/protobuf/descriptor.h>
#include <google/protobuf/descriptor.pb.h>

#include <memory>
#include <set>
#include <string>
#include <utility>

#include "grpc/reflection/v1/reflection.pb.h"
#include "kernels/base/status_macros.h"
#include "server/rpc/services.h"

namespace halfpipe {
namespace {

using google::protobuf::FileDescriptor;
using grpc::reflection::v1::ServerReflectionRequest;
using grpc::reflection::v1::ServerReflectionResponse;

void AddWithImports(const FileDescriptor& file, std::set<const FileDescriptor*>& added,
                    ServerReflectionResponse& reply) {
  if (!added.insert(&file).second) return;
  google::protobuf::FileDescriptorProto message;
  file.CopyTo(&message);
  file.CopyJsonNameTo(&message);
  reply.mutable_file_descriptor_response()->add_file_descriptor_proto(message.SerializeAsString());
  for (int i = 0; i < file.dependency_count(); ++i)
    AddWithImports(*file.dependency(i), added, reply);
}

ServerReflectionResponse Describe(const ServerReflectionRequest& question,
                                  const std::set<std::string>& services) {
  const auto& pool = *google::protobuf::DescriptorPool::generated_pool();
  ServerReflectionResponse reply;
  reply.set_valid_host(question.host());
  *reply.mutable_original_request() = question;
  const FileDescriptor* file =
      question.has_file_by_filename()
          ? pool.FindFileByName(question.file_by_filename())
          : pool.FindFileContainingSymbol(question.file_containing_symbol());
  if (question.has_list_services()) {
    for (const std::string& name : services) {
      reply.mutable_list_services_response()->add_service()->set_name(name);
    }
  } else if (file != nullptr) {
    std::set<const FileDescriptor*> added;
    AddWithImports(*file, added, reply);
  } else if (pool.FindMessageTypeByName(question.all_extension_numbers_of_type()) != nullptr) {
    // No message here has extensions.
    reply.mutable_all_extension_numbers_response()->set_base_type_name(
        question.all_extension_numbers_of_type());
  } else {
    reply.mutable_error_response()->set_error_code(static_cast<int>(absl::StatusCode::kNotFound));
    reply.mutable_error_response()->set_error_message("the server has no such file or symbol");
  }
  return reply;
}

class Reflection final : public Handler {
 public:
  Reflection(Host& host, std::shared_ptr<Exchange> exchange, const std::set<std::string>& services)
      : Handler(host, std::move(exchange)), services_(services) {}

  absl::Status OnMessage(Incoming message) override {
    ServerReflectionRequest question;
    HP_RETURN_IF_ERROR(message.ParseInto(question));
    exchange().Write(Outgoing(Describe(question, services_)));
    return absl::OkStatus();
  }

  absl::Status OnClosed() override {
    exchange().Finish(absl::OkStatus());
    return absl::OkStatus();
  }

  void OnWritten() override { exchange().Read(); }

  void OnHealthChanged() override {
    if (host().phase == Phase::kDraining) exchange().Finish(host().CheckPhase());
  }

 private:
  const std::set<std::string> services_;
};

}  // namespace

std::vector<Method> ReflectionMethods(const std::vector<Method>& others) {
  std::set<std::string> services = {"grpc.reflection.v1.ServerReflection"};
  for (const Method& method : others) services.insert(method.name.substr(0, method.name.find('/')));
  const auto start = [services](Host& host, std::shared_ptr<Exchange> exchange) {
    return std::make_shared<Reflection>(host, std::move(exchange), services);
  };
  // The two versions are the same on the wire.
  std::vector<Method> methods;
  for (const std::string version : {"v1", "v1alpha"}) {
    methods.push_back(
        {.name = "grpc.reflection." + version + ".ServerReflection/ServerReflectionInfo",
         .access = Method::Access::kStatus,
         .start = start,
         .reads_stream = true});
  }
  return methods;
}

}  // namespace halfpipe
