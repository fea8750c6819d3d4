from pathlib import Path

import pytest
from check_layers import violations

HEADERS = [
    "kernels/tensor/include/halfpipe/half.h",
    "kernels/simd/include/halfpipe/convert.h",
    "kernels/plan/plan.h",
    "kernels/cuda/cuda_devices.h",
    "proto/convert.h",
    "server/store/store.h",
    "server/schedule/policy.h",
    "server/rpc/service.h",
]


@pytest.mark.parametrize(
    ("file", "include", "complaint"),
    [
        ("kernels/cpu/a.cc", '"kernels/plan/plan.h"', None),
        ("kernels/cpu/a.cc", "<hwy/highway.h>", None),
        ("client/a.cc", '"halfpipe/half.h"', None),
        ("server/main.cc", '"server/rpc/service.h"', None),
        ("server/main.cc", '"kernels/cuda/cuda_devices.h"', None),
        ("kernels/ops/a.cc", '"kernels/plan/plan.h"', "before it"),
        ("kernels/ops/a.cc", '"../plan/plan.h"', "before it"),
        ("kernels/ops/a.cc", '"halfpipe/convert.h"', "before it"),
        ("server/store/a.cc", '"server/schedule/policy.h"', "before it"),
        ("server/schedule/a.cc", '"server/rpc/service.h"', "before it"),
        ("server/store/a.cc", '"proto/convert.h"', "without gRPC"),
        ("client/a.cc", '"kernels/plan/plan.h"', "part of the SDK"),
        ("kernels/plan/a.cc", '"hwy/highway.h"', "Highway"),
        ("kernels/cpu/a.cc", "<cuda.h>", "CUDA"),
        ("kernels/cuda/a.cc", '"halfpipe/v1/compute.pb.h"', "protobuf"),
        ("kernels/new/a.cc", "<vector>", "not among the layers"),
    ],
)
def test_includes(tmp_path, monkeypatch, file, include, complaint):
    monkeypatch.chdir(tmp_path)
    for path in map(Path, [*HEADERS, file]):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#include {include}\n")
    found = list(violations(Path(file)))
    assert [complaint in line for line in found] == ([True] if complaint else [])
