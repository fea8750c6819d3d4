"""The chart with each example. scripts/check-chart provides the programs that this needs."""

import base64
import contextlib
import os
import secrets
import shlex
import shutil
import subprocess
import types
from pathlib import Path

import numpy as np
import pytest
import yaml
from harness import TIMEOUT, Certificates, environment, eventually, free_address
from safetensors.numpy import save_file

HERE = Path(__file__).parent
CHART = HERE / "halfpipe"
each_example = pytest.mark.parametrize(
    "values", [CHART / "values.yaml", *sorted(HERE.glob("examples/*.yaml"))], ids=lambda p: p.stem
)

NAMESPACE = """
apiVersion: v1
kind: Namespace
metadata:
  name: strict
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
"""

# Stands in for the Prometheus Operator's own, and so knows nothing of the fields of its kinds.
OPERATOR_DEFINITION = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: PLURAL.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: KIND, plural: PLURAL}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
"""


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, **options)


def succeed(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def render(*options):
    return run("helm", "template", "halfpipe", CHART, "--namespace=strict", *options)


@contextlib.contextmanager
def running(log, *command):
    with log.open("a") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Runs kubectl or helm on a real API server, in a namespace at the `restricted` level."""
    folder = tmp_path_factory.mktemp("cluster")
    store, peer, api = f"http://{free_address()}", f"http://{free_address()}", free_address()
    keys, token = Certificates(folder), secrets.token_hex()
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    (folder / "config").touch()

    def kubectl(*arguments, **options):
        target = [
            f"--server=https://{api}",
            f"--certificate-authority={keys.ca}",
            f"--token={token}",
        ]
        apart = [f"--kubeconfig={folder}/config", f"--cache-dir={folder}/cache"]
        return run("kubectl", *target, *apart, "--namespace=strict", *arguments, **options)

    def helm(*arguments):
        target = [f"--kube-apiserver=https://{api}", f"--kube-ca-file={keys.ca}"]
        target += [f"--kube-token={token}", f"--kubeconfig={folder}/config"]
        return run("helm", *target, "--namespace=strict", *arguments)

    etcd = f"""etcd --data-dir={folder}/etcd --listen-client-urls={store} --listen-peer-urls={peer}
        --advertise-client-urls={store} --unsafe-no-fsync"""
    api_server = f"""kube-apiserver --etcd-servers={store} --secure-port={api.split(":")[1]}
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
        --tls-cert-file={keys.server_cert} --tls-private-key-file={keys.server_key}
        --token-auth-file={folder}/tokens --service-cluster-ip-range=10.0.0.0/24
        --service-account-issuer=https://localhost --service-account-key-file={keys.client_cert}
        --service-account-signing-key-file={keys.client_key}"""
    log = folder / "log"
    with running(log, *etcd.split()), running(log, *api_server.split()) as process:
        eventually(lambda: process.poll() or kubectl("get", "--raw=/readyz").returncode == 0)
        assert process.returncode is None, log.read_text()
        succeed(kubectl("apply", "-f", "-", input=NAMESPACE))
        for kind in ("ServiceMonitor", "PrometheusRule"):
            text = OPERATOR_DEFINITION.replace("KIND", kind).replace("PLURAL", f"{kind.lower()}s")
            succeed(kubectl("apply", "-f", "-", input=text))
        eventually(lambda: kubectl("get", "servicemonitors,prometheusrules").returncode == 0)
        yield types.SimpleNamespace(kubectl=kubectl, helm=helm)


@pytest.fixture
def dry_run(cluster):
    strictly = ["--dry-run=server", "--validate=strict", "--warnings-as-errors"]
    return lambda manifests: cluster.kubectl("apply", *strictly, "-f", "-", input=manifests)


@each_example
def test_lint(values):
    succeed(run("helm", "lint", "--strict", CHART, f"--values={values}"))


@each_example
def test_an_api_server_accepts_it_as_restricted(dry_run, values):
    accepted = succeed(dry_run(succeed(render(f"--values={values}"))))
    assert ".apps/halfpipe created" in accepted


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("runAsNonRoot: true", "runAsNonRoot: false", "PodSecurity"),
        ("periodSeconds: 5", "periodSecond: 5", "unknown field"),
    ],
)
def test_the_api_server_refuses_a_damaged_copy(dry_run, right, wrong, cause):
    result = dry_run(succeed(render()).replace(right, wrong))
    assert (result.returncode, cause in result.stderr) == (1, True), result.stderr


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("tls.secrett=x", "secrett"),
        ("tls.clientSecret=x", "tls.secret"),
        ("weights.load.w=w.npy", "weights.volume"),
        ("allowAnonymous=true,tokens.secret=x", "allowAnonymous"),
        ("weights.dtype=f8", "dtype"),
        ("prometheusRule.enabled=true", "serviceMonitor"),
    ],
)
def test_bad_values_are_refused(setting, cause):
    result = render(f"--set={setting}")
    assert (result.returncode, cause in result.stderr) == (1, True), result.stderr


def objects_of(*options):
    return {item["kind"]: item for item in yaml.safe_load_all(succeed(render(*options)))}


def pod_of(objects):
    return (objects.get("StatefulSet") or objects["Deployment"])["spec"]["template"]["spec"]


def test_each_replica_has_a_claim_unless_persistence_is_off(cluster):
    values = "autoscaling.enabled=true,persistence.size=1Ti,persistence.storageClass=fast"
    objects = objects_of(f"--set={values}")
    (claim,) = objects["StatefulSet"]["spec"]["volumeClaimTemplates"]
    assert claim["spec"]["resources"]["requests"]["storage"] == "1Ti"
    assert claim["spec"]["storageClassName"] == "fast"
    assert objects["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]["kind"] == "StatefulSet"

    succeed(cluster.helm("install", "old", CHART, "--set=persistence.enabled=false"))
    query = ["get", "deployments,statefulsets", "--selector=app.kubernetes.io/instance=old"]
    assert "--data_dir" not in succeed(cluster.kubectl(*query, "--output=yaml"))
    succeed(cluster.helm("upgrade", "old", CHART, "--set=persistence.enabled=true"))
    assert succeed(cluster.kubectl(*query, "--output=name")) == "statefulset.apps/old-halfpipe\n"


def test_the_token_is_random_and_outlives_an_upgrade(cluster):
    def token(release):
        query = ["get", "secret", f"{release}-halfpipe-token", "--output=jsonpath={.data.tokens}"]
        return base64.b64decode(succeed(cluster.kubectl(*query)))

    for release in ("one", "two"):
        notes = succeed(cluster.helm("install", release, CHART))
        assert f"get secret {release}-halfpipe-token" in notes
    first = token("one")
    assert len(first) >= 32 and first != token("two")
    succeed(cluster.helm("upgrade", "one", CHART, "--set=replicas=2"))
    assert token("one") == first


def test_a_change_of_programs_changes_only_their_config_map():
    before = objects_of("--set=allowAnonymous=true")
    after = objects_of("--set=allowAnonymous=true,programs.one=f32(1)")
    assert [kind for kind in after if after[kind] != before[kind]] == ["ConfigMap"]


def test_the_alerts_are_for_one_release_and_the_dashboard_is_whole(dry_run):
    options = [f"--set={name}.enabled=true" for name in ("serviceMonitor", "prometheusRule")]
    manifests = succeed(render(*options, "--set=grafanaDashboard.enabled=true"))
    succeed(dry_run(manifests))
    items = yaml.safe_load_all(manifests)
    objects = {(item["kind"], item["metadata"]["name"]): item for item in items}
    (group,) = objects["PrometheusRule", "halfpipe"]["spec"]["groups"]
    assert ("Service", "halfpipe-headless") in objects
    for rule in group["rules"]:
        scoped = rule["expr"].count('{namespace="strict", job="halfpipe-headless"')
        assert scoped == rule["expr"].count("{") > 0
    dashboard = objects["ConfigMap", "halfpipe-grafana"]
    assert dashboard["data"]["halfpipe.json"] == (CHART / "monitoring/dashboard.json").read_text()
    assert dashboard["metadata"]["labels"]["grafana_dashboard"] == "1"


def test_anonymous_access_has_to_be_asked_for():
    objects = objects_of("--set=allowAnonymous=true")
    (container,) = pod_of(objects)["containers"]
    assert "Secret" not in objects and "--allow_anonymous" in container["args"]


def test_gpus_and_the_grace_period():
    pod = pod_of(objects_of("--set=gpus=2,drainSeconds=100"))
    (container,) = pod["containers"]
    assert container["resources"]["limits"] == {"cpu": "2", "memory": "4Gi", "nvidia.com/gpu": 2}
    assert container["image"].endswith("-cuda")
    assert "--drain_time=100s" in container["args"]
    assert pod["terminationGracePeriodSeconds"] > 105


def test_without_persistence_only_the_kernel_cache_is_writable():
    for values, source in [
        ("gpus=1", {"emptyDir": {"sizeLimit": "512Mi"}}),
        ("gpus=1,kernelCache.volume.nfs.path=/k", {"nfs": {"path": "/k"}}),
    ]:
        pod = pod_of(objects_of(f"--set={values},persistence.enabled=false"))
        (container,) = pod["containers"]
        (mount,) = (mount for mount in container["volumeMounts"] if not mount["readOnly"])
        assert f"--kernel_cache={mount['mountPath']}" in container["args"]
        assert {"name": mount["name"], **source} in pod["volumes"]


def fill_volumes(root, objects, pod):
    """Lays out under `root` what the container would find under /srv."""
    keys = Certificates(root, server_names="DNS:halfpipe.strict.svc")
    secret_files = {
        "halfpipe-tls": {"tls.crt": keys.server_cert, "tls.key": keys.server_key},
        "halfpipe-client-tls": {"tls.crt": keys.client_cert, "tls.key": keys.client_key},
    }
    sources = {volume["name"]: volume for volume in pod.get("volumes", [])}
    for claim in objects.get("StatefulSet", {}).get("spec", {}).get("volumeClaimTemplates", []):
        sources[claim["metadata"]["name"]] = {"emptyDir": {}}
    for mount in pod["containers"][0].get("volumeMounts", []):
        source, folder = sources[mount["name"]], root / Path(mount["mountPath"]).relative_to("/srv")
        # As the kubelet does it: the files are links into a hidden folder.
        data = folder / "..data"
        data.mkdir(parents=True)
        if "emptyDir" in source:
            continue
        if "configMap" in source:
            assert source["configMap"]["name"] == objects["ConfigMap"]["metadata"]["name"]
            for name, text in (objects["ConfigMap"]["data"] or {}).items():
                (data / name).write_text(text)
        elif "persistentVolumeClaim" in source:
            save_file({"weight": np.ones((2, 4), np.float32)}, data / "model.safetensors")
        elif "Secret" in objects and mount["name"] == "tokens":
            assert source["secret"]["secretName"] == objects["Secret"]["metadata"]["name"]
            (data / "tokens").write_bytes(base64.b64decode(objects["Secret"]["data"]["tokens"]))
        elif source["secret"]["secretName"] == "halfpipe-tokens":
            (data / "tokens").write_text("example\n")
        else:
            for name, file in {
                **secret_files[source["secret"]["secretName"]],
                "ca.crt": keys.ca,
            }.items():
                shutil.copy(file, data / name)
        for file in data.iterdir():
            (folder / file.name).symlink_to(file.relative_to(folder))


@each_example
def test_the_server_starts_with_the_rendered_arguments(tmp_path, values):
    objects = objects_of(f"--values={values}")
    pod = pod_of(objects)
    (container,) = pod["containers"]
    fill_volumes(tmp_path, objects, pod)
    probes = [
        container[f"{kind}Probe"]["exec"]["command"]
        for kind in ("startup", "readiness", "liveness")
    ]
    assert probes[2] == [*probes[1], "liveness"]
    startup, readiness, liveness = map(shlex.join, probes)
    has_programs = objects["ConfigMap"]["data"]
    job = ["--name=project", f"x={tmp_path}/x.npy"] if has_programs else ["f16([[4, 4]])"]
    np.save(tmp_path / "x.npy", np.ones((1, 4), np.float16))
    script = f"""
        ip link set lo up
        mount --bind {tmp_path} /srv
        start() {{
            {shlex.join(container["command"] + container["args"])} &
            until {startup} >/dev/null; do kill -0 $!; sleep 0.1; done
        }}
        start
        {shlex.join(["halfpipe", "run", *probes[0][2:], "i32([7, 11])", "--store=result=kept"])}
        kill -KILL $!
        wait $! || true
        start
        {shlex.join(["halfpipe", "run", *probes[0][2:], "kept"])} || true
        {readiness}
        {liveness}
        {shlex.join(["halfpipe", "run", *probes[0][2:], *job])}
        if HALFPIPE_TOKEN= {shlex.join(["halfpipe", "run", *probes[0][2:4], "0"])}; then exit 2; fi
        exec 3<>/dev/tcp/127.0.0.1/9090
        printf 'GET /metrics HTTP/1.0\\r\\n\\r\\n' >&3
        grep -c halfpipe_runs_total <&3 >/dev/null
        kill $!
        wait $!
        ! {readiness}
    """
    # In namespaces of its own, so that the paths and ports can be the container's.
    apart = [
        "unshare",
        "--map-root-user",
        "--mount",
        "--net",
        "--pid",
        "--kill-child",
        "--mount-proc",
    ]
    tokens = tmp_path / "tokens/tokens"
    token = tokens.read_text().strip() if tokens.exists() else ""
    env = environment("127.0.0.1:50051", HALFPIPE_TOKEN=token)
    result = run(*apart, "bash", "-e", "-c", script, env=env)
    if "--device=cuda" in container["args"] and not os.path.exists("/dev/nvidiactl"):
        assert (result.returncode, "--device=cuda" in result.stderr) == (1, True), result.stderr
    else:
        assert succeed(result).count("SERVING\n") == 2
        assert "f16[1, 2]\n[[4. 4.]]\n" in result.stdout
        assert ("11]" in result.stdout) == ("StatefulSet" in objects)
