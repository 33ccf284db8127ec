"""`models`, and what its entries inherit."""

import pytest

from tailrace.config.model_list import read_models


def test_entries_inherit_all_but_another_models_identity():
    beside = {"model": "a", "revision": "r", "served_model_name": "chat", "quantization": "int8"}
    entries = ["b", {"model": "c", "quantization": None, "data_parallel_size": 3}]
    models = read_models(beside | {"num_replicas": 2, "models": entries})
    assert [model.names for model in models] == [["chat"], ["b"], ["c"]]
    assert [(m.args.revision, m.args.quantization, m.args.num_replicas) for m in models] == [
        ("r", "int8", 2),
        (None, "int8", 2),
        (None, None, 3),
    ]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({}, "'model' is required"),
        ({"models": "a"}, "must be a list"),
        ({"models": ["a", 3]}, r"models\[1\]: must be a model's name"),
        ({"models": [{"seed": 1}]}, r"models\[0\]: the key 'model' is required"),
        ({"models": [{"model": "a", "sed": 1}]}, "did you mean 'seed'"),
        ({"models": [{"model": "a", "data_dir": "x"}]}, "data_dir holds for the whole server"),
        ({"model": "a", "models": ["a"]}, "two models have the name 'a'"),
    ],
)
def test_lists_that_cannot_work(keys, words):
    with pytest.raises(ValueError, match=words):
        read_models(keys)
