apiVersion: v2
name: halfpipe
description: A gRPC service for half-precision tensor programs
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
