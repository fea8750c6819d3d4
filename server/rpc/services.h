// The methods of each service.
#pragma once

#include <vector>

#include "server/rpc/exchange.h"

namespace halfpipe {

// halfpipe.v1.ComputeService.
std::vector<Method> ComputeMethods();
// inference.GRPCInferenceService: the named programs as models of the Open Inference Protocol.
std::vector<Method> InferenceMethods();
// grpc.health.v1.Health.
std::vector<Method> HealthMethods();
// gRPC's server reflection, which describes the services of `others`.
std::vector<Method> ReflectionMethods(const std::vector<Method>& others);

}  // namespace halfpipe
