"""`shardwise serve`, through the client of OpenAI."""

import http.client
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import psutil
import pytest
import torch

from chatting import CONTEXT, save_chat_model, serving

openai = pytest.importorskip("openai")
pytestmark = pytest.mark.xdist_group("server")
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"max_tokens": 3900, "extra_body": {"ignore_eos": True}}
WEATHER = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}, "is_warm": {"type": "boolean"}},
    "required": ["city", "is_warm"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Zürich", "Lagos"]}},
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return (path := tmp_path_factory.mktemp("chat")), *save_chat_model(path)


@pytest.fixture(scope="module")
def url(saved):
    with serving(
        saved[0], "--devices", "cpu/2", "--strategy", "tp", "--max-queue", "40", "--cache-tokens", "8192"
    ) as (_, address):
        yield address


def client_of(url, key="none"):
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=120)


@pytest.fixture
def client(url):
    with client_of(url) as opened:
        yield opened


def chat(client, messages=HELLO, **settings):
    return client.chat.completions.create(
        **{"model": "tiny", "messages": messages, "max_tokens": 20} | settings
    )


def sent(url, path, body=None, **headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    connection.request("GET" if body is None else "POST", path, body, headers)
    response = connection.getresponse()
    return response.status, response.read().decode()


def metric(url, name):
    lines = sent(url, "/metrics")[1].splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith(f"shardwise_{name} "))


def eventually(is_true):
    deadline = time.monotonic() + 30
    while not is_true():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_idle(url):
    return metric(url, "cache_pages_free") == metric(url, "cache_pages") and not metric(
        url, "requests_waiting"
    )


def eager_answer(saved, messages=HELLO, count=20):
    _, model, tokenizer = saved
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**prompt, max_new_tokens=count, return_dict_in_generate=True, output_logits=True)
    tokens = output.sequences[0, prompt["input_ids"].shape[1] :]
    return tokenizer.decode(tokens, skip_special_tokens=True), torch.cat(output.logits).log_softmax(1), prompt


def test_a_chat_whole_and_streamed(client, saved):
    text, logprobs, prompt = eager_answer(saved)
    whole = chat(client, logprobs=True, top_logprobs=3)
    (choice,) = whole.choices
    assert (choice.message.content, choice.message.role, choice.finish_reason) == (
        text,
        "assistant",
        "length",
    )
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (prompt["input_ids"].numel(), 20)
    found = [[own.logprob for own in (entry, *entry.top_logprobs)] for entry in choice.logprobs.content]
    torch.testing.assert_close(
        torch.tensor(found), logprobs.topk(3).values[:, [0, 0, 1, 2]], rtol=0, atol=1e-3
    )
    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True}, logprobs=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text
    assert (
        sum(len(chunk.choices[0].logprobs.content) for chunk in chunks) == last.usage.completion_tokens == 20
    )
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")
    assert last.usage.prompt_tokens_details.cached_tokens == 16


def test_only_requests_of_one_owner_share_a_prefix(client):
    owners = [{"user": "a"}, {"user": "b"}, {"user": "a", "cache_salt": "c"}, {"safety_identifier": "a"}]
    for expected in (0, 16):
        for owner in owners:
            answer = client.completions.create(model="tiny", prompt=[7] * 20, max_tokens=1, extra_body=owner)
            assert answer.usage.prompt_tokens_details.cached_tokens == expected


def test_completions_of_text_and_of_tokens(client, saved):
    settings, tokenizer = {"model": "tiny", "n": 2, "seed": 4, "temperature": 1.0, "logprobs": 1}, saved[2]
    of_text = client.completions.create(prompt=["One", "Two two"], **settings)
    of_tokens = client.completions.create(prompt=tokenizer.encode("Two two"), **settings)
    texts = [choice.text for choice in of_text.choices]
    assert len(set(texts)) == 4 and texts[2:] == [choice.text for choice in of_tokens.choices]
    assert [choice.index for choice in of_text.choices] == [0, 1, 2, 3] and of_text.usage.prompt_tokens == 10
    assert len(of_tokens.choices[0].logprobs.token_logprobs) <= 16
    streamed = ["", ""]
    for chunk in client.completions.create(prompt="Two two", stream=True, **settings):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts[2:] and [model.id for model in client.models.list()] == ["tiny"]


def test_a_stop_string_and_characters_of_several_tokens(client):
    schema = {"const": "ab€😀 then more"}
    settings = {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}
    parts = [
        chunk.choices[0]
        for chunk in chat(client, stream=True, stop=["zz", " then"], max_tokens=40, **settings)
    ]
    assert "".join(part.delta.content for part in parts) == '"ab€😀' and parts[-1].finish_reason == "stop"
    (choice,) = chat(client, stop=["😀", ""], logprobs=True, **settings).choices
    assert bytes(byte for entry in choice.logprobs.content for byte in entry.bytes) == '"ab€'.encode()
    assert choice.message.content == '"ab€'


def test_equal_prompts_without_a_seed_draw_apart(client):
    choices = client.completions.create(model="tiny", prompt=["Once"] * 3, temperature=1.0).choices
    assert len({choice.text for choice in choices}) == 3


def test_each_forced_tool_keeps_its_own_definitions(client):
    def tool(name):
        own = {"properties": {"u": {"$ref": "#/definitions/u"}}, "definitions": {"u": {"const": name}}}
        parameters = WEATHER | own | {"required": ["u"]}
        return {"type": "function", "function": {"name": name, "parameters": parameters}}

    settings = {
        "tools": [tool("a"), tool("b")],
        "tool_choice": "required",
        "n": 12,
        "seed": 0,
        "max_tokens": 60,
    }
    calls = [choice.message.tool_calls[0].function for choice in chat(client, **settings).choices]
    assert {(call.name, json.loads(call.arguments)["u"]) for call in calls} == {("a", "a"), ("b", "b")}


def test_json_and_tool_calls(client):
    form = {"type": "json_schema", "json_schema": {"name": "weather", "schema": WEATHER}}
    for choice in chat(client, response_format=form, n=3, max_tokens=90).choices:
        assert (
            json.loads(choice.message.content).keys() == {"city", "is_warm"}
            and choice.finish_reason == "stop"
        )
    (choice,) = chat(client, tools=TOOLS, tool_choice="required", max_tokens=120).choices
    (call,) = choice.message.tool_calls
    assert (call.function.name, choice.finish_reason, choice.message.content) == (
        "weather",
        "tool_calls",
        None,
    )
    assert json.loads(call.function.arguments)["city"] in ("Zürich", "Lagos")
    turns = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "mild"}]
    assert chat(client, turns, tools=TOOLS).choices[0].message.tool_calls is None


@pytest.mark.parametrize(
    ("settings", "status", "message"),
    [
        ({"model": "other"}, 404, "only the model 'tiny'"),
        ({"messages": []}, 400, "messages"),
        ({"max_tokens": CONTEXT}, 400, "context holds 4096"),
        ({"messages": [{"role": "user", "content": "a" * 10**7}]}, 400, "context holds 4096"),
        ({"temperature": -1}, 400, "temperature"),
        ({"logit_bias": {"9999": 1}}, 400, "token 9999"),
        ({"frequency_penalty": 7}, 400, "frequency_penalty"),
        ({"n": 41}, 400, "takes 40 at once"),
        ({"extra_body": {"guided_regex": "a"}}, 400, "guided_regex: this server does not support it"),
        ({"tool_choice": "required"}, 400, "`tools` lacks"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"$ref": "a.json"}}}},
            400,
            "schema",
        ),
        (
            {
                "messages": [
                    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}
                ]
            },
            400,
            "only text",
        ),
    ],
    ids=lambda item: next(iter(item)) if isinstance(item, dict) else "",
)
def test_a_bad_request(client, settings, status, message):
    with pytest.raises(openai.APIStatusError, match=message) as raised:
        chat(client, **settings)
    assert (raised.value.status_code, raised.value.body["type"]) == (status, "invalid_request_error")


def test_what_is_no_request_of_the_api(url):
    path = "/v1/completions"
    for status, (found, text) in [
        (400, sent(url, path, b"{")),
        (400, sent(url, path, b"[" * 10**5)),
        (400, sent(url, path, rb'{"model": "tiny", "prompt": "\ud800"}')),
        (400, sent(url, path, b'{"model": "tiny", "prompt": [-1]}')),
        (400, sent(url, path, b'{"model": "tiny", "prompt": ""}')),
        (413, sent(url, path, b"", **{"Content-Length": str(2**30)})),
        (415, sent(url, path, b"{}", Origin="http://localhost:1")),
        (403, sent(url, "/v1/models", Host="elsewhere.invalid")),
        (404, sent(url, "/docs")),
        (405, sent(url, path)),
    ]:
        assert found == status and json.loads(text)["error"]["message"]


def test_a_full_queue_and_clients_that_leave(client, url, saved):
    stream = chat(client, stream=True, n=39, **ENDLESS)
    next(stream)
    with pytest.raises(openai.RateLimitError):
        chat(client, n=2)
    assert chat(client).choices[0].message.content == eager_answer(saved)[0] and not is_idle(url)
    stream.close()
    with pytest.raises(openai.APITimeoutError):
        chat(client, timeout=0.5, **ENDLESS)
    eventually(lambda: is_idle(url))
    assert metric(url, 'tokens_total{kind="answer"}') < 39 * 2000


def test_many_clients_of_whom_some_leave(client, url, saved):
    def ask(number):
        messages = [{"role": "user", "content": "abc" * random.Random(number % 7).randrange(40)}]
        if number % 5 == 0:
            with chat(client, messages, stream=True, **ENDLESS) as stream:
                return next(stream) is not None
        return chat(client, messages).choices[0].message.content == eager_answer(saved, messages)[0]

    with ThreadPoolExecutor(12) as threads:
        assert all(threads.map(ask, range(40)))
    eventually(lambda: is_idle(url))


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.quick_cases(0)
def test_a_key_and_a_signal_during_an_answer(saved, ranks):
    start = TORCHRUN * (ranks > 1)
    with serving(saved[0], "--strategy", "dp", start=start, SHARDWISE_API_KEY="sesame") as (process, url):
        with pytest.raises(openai.AuthenticationError):
            chat(client_of(url, "other"))
        assert (sent(url, "/health")[0], sent(url, "/metrics")[0]) == (200, 401)
        chat(client := client_of(url, "sesame"), stream=True, **ENDLESS).close()
        assert chat(client).choices[0].message.content == eager_answer(saved)[0]
        next(stream := chat(client, stream=True, **ENDLESS | {"max_tokens": 200}))
        process.terminate()
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert process.wait(60) == 0 or ranks > 1


@pytest.mark.parametrize("is_busy", [True, False])
@pytest.mark.quick_cases(0)
def test_a_lost_worker(saved, is_busy):
    with serving(saved[0], "--devices", "cpu/2", "--strategy", "tp", "--cache-tokens", "4096") as (
        process,
        url,
    ):
        stream = is_busy and chat(client_of(url), stream=True, **ENDLESS)
        workers = [
            child for child in psutil.Process(process.pid).children() if "worker" in " ".join(child.cmdline())
        ]
        workers[-1].kill()
        if stream:
            with pytest.raises(openai.APIError, match="the model cannot run"):
                list(stream)
        eventually(lambda: sent(url, "/health")[0] == 503)
        with pytest.raises(openai.InternalServerError, match="the model cannot run"):
            chat(client_of(url))
        process.terminate()
        assert process.wait(30) == 1


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("engine", ["padded", "serial"])
@pytest.mark.quick_cases(0, 2)
def test_a_model_that_cannot_be_paged(tmp_path, engine, ranks):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4} if engine == "serial" else None
    saved = tmp_path, *save_chat_model(tmp_path, rope_parameters=rope)
    flags = "--devices", "cpu", "--numerics", "exact" if engine == "padded" else "fast"
    with serving(tmp_path, *flags, start=TORCHRUN * (ranks > 1)) as (_, url), client_of(url) as client:
        with chat(client, stream=True, n=2, **ENDLESS) as stream:
            next(stream)
            assert metric(url, "requests_running") == (2 if engine == "padded" else 1)
        (choice,), (text, logprobs, _) = (
            chat(client, max_tokens=3, logprobs=True, top_logprobs=2).choices,
            eager_answer(saved, count=3),
        )
        found = [[own.logprob for own in entry.top_logprobs] for entry in choice.logprobs.content]
        assert choice.message.content == text
        torch.testing.assert_close(torch.tensor(found), logprobs.topk(2).values, rtol=0, atol=1e-3)
        form = {"type": "json_schema", "json_schema": {"name": "weather", "schema": WEATHER}}
        for choice in chat(client, response_format=form, n=2, temperature=1, seed=0, max_tokens=90).choices:
            assert json.loads(choice.message.content).keys() == {"city", "is_warm"}


def test_another_address_needs_a_key(run, saved, monkeypatch):
    monkeypatch.delenv("SHARDWISE_API_KEY", raising=False)
    status, _, errors = run("serve", str(saved[0]), "--host", "0.0.0.0", "--port", "0", "--api-key", " ")
    assert status == 1 and "give --api-key" in errors
