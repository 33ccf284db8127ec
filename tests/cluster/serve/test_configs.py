"""The config files, and what they ask of a cluster."""

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from support.servers import ROOT
from tailrace.config.model_list import read_models
from tailrace.config.server_args import ServerArgs
from tailrace.serve import build_app, resources
from tailrace.serve.settings import HOOK, HOOK_VARIABLE, SERVE_SETTINGS

CONFIGS = sorted((ROOT / "configs").glob("*.yaml"))


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.name)
def test_every_config_loads_in_serves_fast_mode(path):
    config = yaml.safe_load(path.read_text())
    (application,) = ServeDeploySchema.model_validate(config).applications
    variables = SERVE_SETTINGS | {HOOK_VARIABLE: HOOK}
    assert config["controller_options"]["runtime_env"]["env_vars"] == variables
    assert application.runtime_env["env_vars"] == variables
    assert application.import_path == f"tailrace.serve:{build_app.__name__}"
    assert config["http_options"]["host"] == "127.0.0.1"
    assert read_models(application.args)


def test_a_stage_keeps_its_gpus_on_one_node():
    config = yaml.safe_load((ROOT / "configs/llama-3.1-70b.yaml").read_text())
    args = read_models(config["applications"][0]["args"])
    bundles = resources.placement(args[0].args, "cuda")["placement_group_bundles"]
    assert [bundle["GPU"] for bundle in bundles] == [4, 4]
    assert resources.shortage(args, [0, 4, 4]) is resources.shortage(args, [8]) is None
    assert "8 GPUs are needed" in resources.shortage(args, [0])
    assert "has 9, of which 4 can be used" in resources.shortage(args, [6, 3])


def test_auto_takes_gpus_only_where_there_are_some():
    args = read_models({"model": "model", "num_replicas": 2})
    assert resources.shortage(args, [0]) is None
    assert "2 GPUs are needed" in resources.shortage(args, [1])


def test_small_models_share_a_gpu_and_idle_ones_need_none():
    small = [{"model": name, "gpu_memory_utilization": 0.3} for name in "abc"]
    models = read_models({"models": [*small, {"model": "rare", "min_replicas": 0}]})
    assert resources.shortage(models, [1]) is None
    (bundle,) = resources.placement(models[0].args, "cuda", models[0].gpu_share)[
        "placement_group_bundles"
    ]
    assert bundle["GPU"] == 0.3
    models = read_models({"model": "big", "models": small})
    assert "need 1.9 GPUs together" in resources.shortage(models, [1])


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ({"min_replicas": 2}, "needs max_replicas"),
        ({"num_replicas": 3, "max_replicas": 2}, "at least"),
        ({"queue_timeout_s": 0}, "queue_timeout_s"),
        ({"routing": "random"}, "'prefix' or 'round_robin'"),
    ],
)
def test_settings_that_cannot_work(args, words):
    with pytest.raises(ValueError, match=words):
        ServerArgs("model", **args)
