import copy
import json
import shlex
import shutil

import jsonschema
import pytest
import yaml

from support.chart import CHART, container, example_flags, helm, node_groups, render, serve_config
from support.servers import ROOT
from tailrace.config.model_list import read_models
from tailrace.config.server_args import ServerArgs

pytestmark = pytest.mark.needs("helm")

EXAMPLES = sorted(path.stem for path in (CHART / "examples").iterdir())
KUBERAY_SCHEMA = ROOT.parent / "shared/data/rayservice-v1.schema.json"
SPOT = {"key": "spot", "operator": "Exists"}
EVERY_OPTION = {
    "image": {"tag": "1", "pullSecrets": ["registry"]},
    "autoscaling": {"enabled": True, "minReplicas": 2, "maxReplicas": 3},
    "data": {"existingClaim": "mine"},
    "head": {"annotations": {"a": "1"}, "nodeSelector": {"b": "2"}, "tolerations": [SPOT]},
    "worker": {
        "runtimeClassName": "nvidia",
        "affinity": {"nodeAffinity": {}},
        "extraResources": {"rdma/hca": 1},
    },
    "env": [{"name": "NCCL_DEBUG", "value": "INFO"}],
    "service": {"type": "LoadBalancer", "port": 80, "annotations": {"c": "3"}},
}


@pytest.fixture(scope="module", params=[*EXAMPLES, "every option"])
def rayservice(request):
    if request.param in EXAMPLES:
        return render(request.param)["RayService"]
    return render("llama-70b", **EVERY_OPTION)["RayService"]


def server_args(rayservice):
    (application,) = serve_config(rayservice)["applications"]
    return ServerArgs(**application["args"])


def variables(group):
    entries = container(group)["env"]
    return {entry["name"]: entry.get("value") or entry["valueFrom"] for entry in entries}


def mounted(group):
    volumes = {volume["name"]: volume for volume in group["template"]["spec"]["volumes"]}
    return {at["mountPath"]: volumes[at["name"]] for at in container(group)["volumeMounts"]}


def closed(schema):
    """Kubernetes drops unknown fields silently. Here they are errors."""
    if not isinstance(schema, dict):
        return schema
    strictness = {"additionalProperties": False} if "properties" in schema else {}
    return strictness | {key: closed(value) for key, value in schema.items()}


@pytest.mark.parametrize("example", EXAMPLES)
def test_examples_pass_lint(example):
    result = helm("lint", "--strict", *example_flags(example))
    assert result.returncode == 0, result.stdout


@pytest.mark.skipif(not KUBERAY_SCHEMA.exists(), reason=f"KubeRay's schema: no {KUBERAY_SCHEMA}")
def test_kuberays_schema_accepts_it(rayservice):
    validator = jsonschema.Draft4Validator(closed(json.loads(KUBERAY_SCHEMA.read_text())))
    validator.validate(rayservice)
    misspelt = {**rayservice, "spec": {**rayservice["spec"], "serveConfig2": ""}}
    assert not validator.is_valid(misspelt)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
def test_rays_schema_accepts_the_serve_config_with_the_settings_of_configs(rayservice):
    from ray.serve.schema import ServeDeploySchema

    config = serve_config(rayservice)
    parsed = ServeDeploySchema.model_validate(config)
    assert config.keys() <= ServeDeploySchema.model_fields.keys()
    local = ServeDeploySchema.model_validate(
        yaml.safe_load((ROOT / "configs/llama.yaml").read_text())
    )
    assert parsed.controller_options == local.controller_options
    assert parsed.applications[0].runtime_env == local.applications[0].runtime_env
    assert parsed.applications[0].import_path == local.applications[0].import_path


def test_pods_hold_exactly_the_gpus_that_the_groups_need(rayservice):
    head, *groups = node_groups(rayservice)
    models = [
        model.args for model in read_models(serve_config(rayservice)["applications"][0]["args"])
    ]
    assert "nvidia.com/gpu" not in container(head)["resources"]["limits"]
    for args, workers in zip(models, groups, strict=True):
        gpus = args.tensor_parallel_size if args.device == "cuda" else 0
        assert int(container(workers)["resources"]["limits"].get("nvidia.com/gpu", 0)) == gpus
        assert int(workers["rayStartParams"]["num-gpus"]) == gpus
        stages = args.pipeline_parallel_size
        assert workers["replicas"] == workers["minReplicas"] == args.fewest_replicas * stages
        assert workers["maxReplicas"] == args.most_replicas * stages
    autoscales = rayservice["spec"]["rayClusterConfig"].get("enableInTreeAutoscaling", False)
    assert autoscales == any(args.max_replicas for args in models)


def test_pods_are_unprivileged_and_outlast_their_streams(rayservice):
    drain_s = server_args(rayservice).drain_timeout_s
    assert rayservice["spec"]["rayClusterDeletionDelaySeconds"] >= drain_s
    for group in node_groups(rayservice):
        pod = group["template"]["spec"]
        node_drain_s = int(variables(group)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        assert drain_s < node_drain_s < pod["terminationGracePeriodSeconds"]
        assert pod["securityContext"]["runAsNonRoot"]
        assert container(group)["securityContext"]["capabilities"] == {"drop": ["ALL"]}
        assert mounted(group)["/dev/shm"]["emptyDir"]["medium"] == "Memory"


def test_a_cpu_stage_takes_a_pod_of_its_own():
    rayservice = render("cpu", pipelineParallelSize=2, replicas=3, worker={"cpus": 5})["RayService"]
    (application,) = serve_config(rayservice)["applications"]
    assert application["deployments"][0]["placement_group_bundles"] == [{"CPU": 5}] * 2
    _, workers = node_groups(rayservice)
    assert (workers["replicas"], workers["rayStartParams"]["num-cpus"]) == (6, "5")


def test_each_model_gets_pods_of_its_own_shape():
    entries = yaml.safe_load((CHART / "examples/rag.yaml").read_text())["models"]
    entries[1]["args"] = {"max_model_len": 100}
    entries[0] |= {"device": "cuda", "args": {"gpu_memory_utilization": 0.6}}
    guest = {
        "model": "small",
        "sharesPodsWith": entries[0]["model"],
        "autoscaling": {"enabled": False},
    }
    refused = helm("template", "demo", *example_flags("rag"), values={"models": [*entries, guest]})
    assert "both need gpu_memory_utilization" in refused.stderr
    entries.append(guest | {"args": {"gpu_memory_utilization": 0.3}})
    scaled = {"enabled": True, "maxReplicas": 8}
    rayservice = render("rag", models=entries, autoscaling=scaled)["RayService"]
    models = [m.args for m in read_models(serve_config(rayservice)["applications"][0]["args"])]
    assert [(m.device, m.fewest_replicas, m.most_replicas, m.max_model_len) for m in models] == [
        ("cuda", 1, 8, None),
        ("cuda", 1, 8, None),
        ("cpu", 0, 2, 100),
        ("cuda", 1, 1, None),
    ]
    assert (models[0].num_routers, models[3].node_resource) == (
        2,
        f"{models[1].node_resource}-shared",
    )
    groups = rayservice["spec"]["rayClusterConfig"]["workerGroupSpecs"]
    for model, group in zip(models[:3], groups, strict=True):
        (offered,) = shlex.split(group["rayStartParams"]["resources"])
        assert json.loads(offered) == {model.node_resource: 1, f"{model.node_resource}-shared": 64}
        assert group["minReplicas"] == model.fewest_replicas
        assert ("nvidia.com/gpu" in container(group)["resources"]["limits"]) == (
            model.device == "cuda"
        )
    assert len({model.node_resource for model in models}) == 4


def test_args_arrive_unchanged_and_all_keys_can_be_set():
    args = {"kv_cache_memory_bytes": 40 * 2**30, "revision": "1234", "allowed_origins": ["*"]}
    rayservice = render("llama-8b", model="org/a: #b", args=args)["RayService"]
    written = serve_config(rayservice)["applications"][0]["args"]
    assert json.dumps({key: written[key] for key in args}) == json.dumps(args)
    assert written["model"] == "org/a: #b"
    schema = json.loads((CHART / "values.schema.json").read_text())
    keys = {*schema["properties"]["args"]["properties"], *written, "models"}
    assert keys == ServerArgs.model_fields.keys(), "update `args` in helm/values.schema.json"


def compared_by_kuberay(rayservice):
    """What its `GenerateHashWithoutReplicasAndWorkersToDelete` digests."""
    rayservice = copy.deepcopy(rayservice)
    for group in node_groups(rayservice):
        del group["template"]["spec"]["tolerations"]
        for count in ("replicas", "minReplicas", "maxReplicas"):
            group.pop(count, None)
    return rayservice["spec"]["rayClusterConfig"]


@pytest.mark.parametrize(
    ("change", "starts_cluster"),
    [
        ({"replicas": 2}, True),
        ({"args": {"max_model_len": 99}}, True),
        ({"head": {"tolerations": [SPOT]}}, True),
        ({"worker": {"tolerations": [SPOT]}}, True),
        ({"service": {"type": "LoadBalancer"}}, True),
        ({"service": {"port": 80}}, True),
        ({"monitoring": {"dashboard": {"enabled": True}}}, False),
    ],
)
def test_a_change_starts_a_new_cluster_if_it_needs_one(change, starts_cluster):
    old, new = (compared_by_kuberay(render("cpu", **one)["RayService"]) for one in ({}, change))
    assert (old != new) == starts_cluster


def test_an_upgrade_tells_how_to_apply_the_services_annotations(tmp_path):
    # `helm template` leaves the notes out, so here they become a manifest.
    templates = shutil.copytree(CHART, tmp_path / "chart") / "templates"
    notes = (templates / "NOTES.txt").read_text()
    (templates / "notes.yaml").write_text(
        '{{- define "notes" }}' + notes + '{{ end }}notes: {{ include "notes" . | toJson }}'
    )
    values = {"model": "m", "service": {"annotations": {"a/b": "it's $5", "c": "d"}}}
    flags = ["--is-upgrade", "--show-only", "templates/notes.yaml"]
    result = helm("template", "demo", templates.parent, *flags, values=values)
    lines = yaml.safe_load(result.stdout)["notes"].splitlines()
    (command,) = (shlex.split(line) for line in lines if "annotate" in line)
    assert command[-3:] == ["service/demo-tailrace", "a/b=it's $5", "c=d"]


def test_pods_share_no_compiled_kernels(rayservice):
    for group in node_groups(rayservice):
        for cache in ("TRITON_CACHE_DIR", "NUMBA_CACHE_DIR", "TAILRACE_CACHE_DIR"):
            assert f"{cache}={variables(group)[cache]}" in (ROOT / "Dockerfile").read_text()
            volume, _ = variables(group)[cache].rsplit("/", 1)
            assert mounted(group)[volume]["emptyDir"] == {}


def test_workers_get_their_extra_devices():
    head, workers = node_groups(render("llama-70b", **EVERY_OPTION)["RayService"])
    assert container(workers)["resources"]["limits"]["rdma/hca"] == "1"
    assert "rdma/hca" not in container(head)["resources"]["limits"]


def test_secrets_and_volumes_reach_the_pods_that_use_them():
    objects = render("llama-70b")
    head, workers = node_groups(objects["RayService"])
    assert variables(head)["TAILRACE_API_KEY"]["secretKeyRef"]["name"] == "tailrace"
    assert "TAILRACE_API_KEY" not in variables(workers)
    for group in (head, workers):
        assert variables(group)["HF_TOKEN"]["secretKeyRef"]["name"] == "hugging-face"
        assert mounted(group)["/models"]["persistentVolumeClaim"]["claimName"] == "models"
    authentication = objects["RayService"]["spec"]["rayClusterConfig"]["authOptions"]
    assert authentication == {"mode": "token", "secretName": "ray-token"}
    data = mounted(head)[server_args(objects["RayService"]).data_dir]["persistentVolumeClaim"]
    assert data["claimName"] == objects["PersistentVolumeClaim"]["metadata"]["name"]

    objects = render("cpu", data={"persistent": False})
    assert "PersistentVolumeClaim" not in objects
    assert "emptyDir" in mounted(node_groups(objects["RayService"])[0])["/data"]


def test_the_service_leads_to_the_head_alone_and_is_scraped_once():
    objects = render("llama-8b")
    service = objects["RayService"]["spec"]["serveService"]
    (port,) = service["spec"]["ports"]
    head, workers = node_groups(objects["RayService"])
    listening = serve_config(objects["RayService"])["http_options"]["port"]
    assert {"name": port["targetPort"], "containerPort": listening} in container(head)["ports"]
    assert "ports" not in container(workers)

    monitor = objects["ServiceMonitor"]["spec"]
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert [endpoint["port"] for endpoint in monitor["endpoints"]] == [port["name"]]

    ingress = objects["Ingress"]
    assert (
        ingress["metadata"]["annotations"]["nginx.ingress.kubernetes.io/proxy-buffering"] == "off"
    )
    for route in ingress["spec"]["rules"][0]["http"]["paths"]:
        assert route["backend"]["service"]["name"] == service["metadata"]["name"]
        assert not "/metrics".startswith(route["path"])


def test_outsiders_reach_only_the_api_and_the_operator_the_dashboard():
    clients = [{"namespaceSelector": {"matchLabels": {"team": "a"}}}]
    objects = render("cpu", networkPolicy={"clients": clients, "operator": {"namespace": "ray"}})
    policy = objects["NetworkPolicy"]["spec"]
    own, operator, outside = policy["ingress"]
    for group in node_groups(objects["RayService"]):
        assert group["template"]["metadata"]["labels"] == policy["podSelector"]["matchLabels"]
    assert own == {"from": [{"podSelector": policy["podSelector"]}]}
    (peer,) = operator["from"]
    assert peer["namespaceSelector"]["matchLabels"] == {"kubernetes.io/metadata.name": "ray"}
    assert outside == {"ports": [{"port": 8000}], "from": clients}


def test_the_dashboard_and_the_alerts_are_the_repositorys():
    objects = render("llama-8b")
    dashboard = json.loads((ROOT / "monitoring/dashboard.json").read_text())
    assert json.loads(objects["ConfigMap"]["data"]["tailrace.json"]) == dashboard
    (group,) = objects["PrometheusRule"]["spec"]["groups"]
    (source,) = yaml.safe_load((ROOT / "monitoring/alerts.yaml").read_text())["groups"]
    for rule, original in zip(group["rules"], source["rules"], strict=True):
        assert rule["annotations"] == original["annotations"]
        own_selectors = rule["expr"].count('{job="demo-tailrace", namespace="llm"')
        assert own_selectors == rule["expr"].count("{") > 0


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"model": ""}, "Set model"),
        ({"tensorParallelSize": 0}, "tensorParallelSize"),
        ({"replica": 2}, "replica"),
        ({"args": {"max_model_length": 5}}, "max_model_length"),
        ({"args": {"tensor_parallel_size": 2}}, "tensor_parallel_size"),
        ({"autoscaling": {"enabled": True, "minReplicas": 5}}, "maxReplicas must be at least"),
        ({"ingress": {"enabled": True}}, "ingress.host"),
        ({"worker": {"memory": "32"}}, "memory"),
    ],
)
def test_wrong_values_are_named(values, named):
    result = helm("template", "demo", *example_flags("cpu"), values=values)
    assert result.returncode != 0
    assert named in result.stderr
