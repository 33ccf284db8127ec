"""Embeddings and scores, against sentence-transformers."""

import contextlib
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import openai
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize
from transformers import AutoModelForSequenceClassification

from support.api import Api
from support.batches import client_for, jsonl, rows_of
from support.checkpoints import edit_json
from support.commands import adding
from support.engines import make_config
from support.hosting import hosted
from support.poolers import save_pooler
from support.scripted import load_parts
from tailrace import LLM, EngineArgs, InvalidRequestError, StartupError
from tailrace.api.app import create_app
from tailrace.frontend import embedded
from tailrace_workers.distributed.parallel_state import ParallelState
from tailrace_workers.engine.encoder import EncoderEngine
from tailrace_workers.protocol.messages import AddRequest, Sampling
from tailrace_workers.protocol.start_progress import StartProgress

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
TEXTS = ["Berlin has 3.5 million people.", "Un café à Paris, 日本 🦀", "a", "The cat sat. " * 300]
CUT, QUIET = {"truncate_prompt_tokens": -1}, {"use_tqdm": False}


@contextlib.contextmanager
def serving(model):
    front_end = embedded.start(EngineArgs(model, device="cpu"))
    try:
        with hosted(create_app(front_end)) as url, Api(url) as api, client_for(url) as api.client:
            yield api
    finally:
        front_end.shutdown()


@pytest.fixture(scope="module")
def embedder():
    with serving(EMBEDDER) as api:
        yield api


def embed(llm, texts, **settings):
    return np.array([each.outputs.embedding for each in llm.embed(texts, **QUIET, **settings)])


def test_the_openai_client_gets_that_librarys_embeddings(embedder):
    def create(given, **settings):
        reply = embedder.client.embeddings.create(model=EMBEDDER, input=given, **settings)
        return np.array([each.embedding for each in reply.data])

    ours = create(TEXTS, extra_body=CUT)  # The client asks for base64.
    assert np.abs(ours - SentenceTransformer(EMBEDDER, device="cpu").encode(TEXTS)).max() < 1e-5
    assert (create(TEXTS[0], encoding_format="float") == ours[:1]).all()
    ids = embedder.post("/tokenize", prompt=TEXTS[0])["tokens"]
    assert (create(ids) == ours[:1]).all() and (create([ids, ids])[1] == ours[0]).all()
    short = create(TEXTS[0], dimensions=8)[0]
    assert np.allclose(short, ours[0, :8] / np.linalg.norm(ours[0, :8]))
    cosines = embedder.post("/score", text_1=TEXTS[0], text_2=TEXTS[:2])["data"]
    assert [each["score"] for each in cosines] == pytest.approx(ours[:2] @ ours[0], abs=1e-6)
    assert embedder.metric("vllm:prompt_tokens_total") > 256


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"input": TEXTS}, r"maximum context length is 256 tokens, but input\[3\]"),
        ({"input": []}, "empty"),
        ({"input": ["a", 1]}, "input must be"),
        ({"input": [[10**6]]}, "token id"),
        ({"input": ["a"] * 2049}, "2048"),
        ({"input": "a", "dimensions": 385}, "at most 384"),
    ],
)
def test_a_bad_input_is_refused(embedder, body, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        embedder.client.embeddings.create(model=EMBEDDER, **body)


def test_a_model_does_only_its_own_task(embedder, tiny):
    assert "cannot generate" in embedder.http.post("/v1/completions", json={"prompt": "a"}).text
    with LLM(tiny, device="cpu") as llm, pytest.raises(InvalidRequestError, match="runner"):
        llm.embed("a")


def test_e5():
    with LLM("intfloat/e5-small-v2", device="cpu") as llm:
        expected = SentenceTransformer("intfloat/e5-small-v2", device="cpu").encode(TEXTS)
        assert np.abs(embed(llm, TEXTS, **CUT) - expected).max() < 1e-5


def test_reranking():
    expected = CrossEncoder(RERANKER, device="cpu").predict([(QUERY, text) for text in TEXTS])
    with serving(RERANKER) as api:
        scores = api.post("/v1/score", queries=QUERY, documents=TEXTS, **CUT)["data"]
        assert [each["score"] for each in scores] == pytest.approx(expected, abs=1e-3)
        documents = [{"text": TEXTS[1]}, TEXTS[0]]
        for url in ("/v1/rerank", "/v2/rerank", "/rerank"):
            (best,) = api.post(url, query=QUERY, documents=documents, top_n=1)["results"]
            assert (best["index"], best["document"]["text"]) == (1, TEXTS[0])
            assert best["relevance_score"] == scores[0]["score"]
        assert api.http.post("/v1/embeddings", json={"input": "a"}).status_code == 400


@pytest.mark.parametrize(
    ("model_type", "pooling", "arguments"),
    [
        ("xlm-roberta", "cls_token", {}),
        ("bert", "max_tokens", {"kernel_backend": "reference"}),
        ("qwen3", "lasttoken", {"max_num_batched_tokens": 16, "pipeline_parallel_size": 2}),
        ("qwen3", "lasttoken", {"tensor_parallel_size": 2}),
    ],
)
def test_families_with_a_dense_layer(tmp_path, model_type, pooling, arguments):
    plain = save_pooler(tmp_path / "plain", model_type, pooling=pooling)
    oracle = SentenceTransformer(str(plain), device="cpu")
    oracle.extend([Dense(52, 20), Normalize()])
    oracle.save(str(tmp_path / "saved"))
    texts = ["a cat", "the cat sat on a mat " * 4, "b"]
    with LLM(tmp_path / "saved", device="cpu", **arguments) as llm:
        ours = embed(llm, texts)
        assert np.abs(ours - oracle.encode(texts, batch_size=1)).max() < 1e-4
        if model_type == "qwen3":
            (again,) = llm.embed(texts[1], **QUIET)
            assert again.num_cached_tokens and again.outputs.embedding == ours[1].tolist()


@pytest.mark.parametrize("model_type", ["xlm-roberta", "qwen3"])
def test_scoring_heads(tmp_path, model_type):
    model = save_pooler(
        tmp_path, model_type, "AutoModelForSequenceClassification", type_vocab_size=1
    )
    oracle = AutoModelForSequenceClassification.from_pretrained(model)
    with LLM(model, device="cpu") as llm:
        for output in llm.score("a cat", ["the mat", "b"], **QUIET):
            expected = oracle(torch.tensor([output.prompt_token_ids])).logits.sigmoid().item()
            assert output.outputs.score == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_an_input_gets_the_same_bits_in_any_batch(tmp_path, backend):
    model = save_pooler(tmp_path, "bert", pooling="mean_tokens", num_hidden_layers=1)
    settings = {"kernel_backend": backend, "max_num_batched_tokens": 64, "batch_invariant": True}
    config, rng = make_config(model, **settings), random.Random(0)
    engine = EncoderEngine(config, ParallelState(config), StartProgress())
    requests = [
        AddRequest(n, rng.choices(range(300), k=rng.randint(1, 70)), [], Sampling(0), n % 3)
        for n in range(24 if backend == "cpu" else 4)
    ]

    def run(*some, aborts=()):
        engine.accept(adding(*some, aborts=aborts))
        vectors = {}
        while engine.has_work:
            vectors |= {each.sequence_id: each.pooled for each in engine.step().outputs}
        return vectors

    together = run(*requests, aborts=[0])
    assert list(together) == sorted(range(1, len(requests)), key=lambda n: n % 3)
    assert all(run(each) == {each.sequence_id: together[each.sequence_id]} for each in requests[1:])


def test_what_cannot_work_is_refused(tmp_path):
    model = save_pooler(tmp_path / "bert", "bert", pooling="weightedmean_tokens")
    with pytest.raises(StartupError, match="weightedmean"):
        load_parts(model)
    (model / "modules.json").write_text("[1]")
    with pytest.raises(StartupError, match="sentence-transformers files"):
        load_parts(model)
    (model / "modules.json").unlink()
    with pytest.raises(StartupError, match="without tensor_parallel_size"):
        load_parts(model, tensor_parallel_size=2)
    edit_json(model / "config.json", position_embedding_type="relative_key")
    with pytest.raises(StartupError, match="relative_key"):
        load_parts(model)
    with pytest.raises(StartupError, match="LAST pooling"):
        load_parts(save_pooler(tmp_path / "qwen", "qwen3", pooling="mean_tokens"))


def test_a_batch_file(tmp_path):
    model = save_pooler(tmp_path / "model", "bert", pooling="mean_tokens")
    bodies = {
        "/v1/embeddings": {"input": ["a", "b"]},
        "/v1/rerank": {"query": "a", "documents": ["b", "a"]},
        "/v1/score": {"text_1": "a", "text_2": "a"},
    }
    lines = [
        {"custom_id": url, "method": "POST", "url": url, "body": b} for url, b in bodies.items()
    ]
    (tmp_path / "in").write_bytes(jsonl(lines))
    words = ["run-batch", "-i", tmp_path / "in", "-o", tmp_path / "out", "--model", model]
    done = subprocess.run([Path(sys.executable).with_name("tailrace"), *words], capture_output=True)
    assert done.returncode == 0, done.stderr
    embedded_, ranked, scored = (
        row["response"]["body"] for row in rows_of((tmp_path / "out").read_bytes())
    )
    assert len(embedded_["data"]) == 2 and ranked["results"][0]["index"] == 1
    assert scored["data"][0]["score"] == pytest.approx(1)
