"""The files and datasets that `shardwise train` reads, and their limits."""

import gzip
import json
import resource
import sys
import tracemalloc

import psutil
import pyarrow
import pytest
import transformers as tf
from pyarrow import parquet

import shardwise as sw
from shardwise.tools.finetune import corpus, sources
from tuning import ON_CPU, answer, read, save_model, shown, user, write_lines

PAIRS = [
    {"prompt": "2024-01-01", "completion": 'Say "é",\ntwice; now'},
    {"prompt": "007", "completion": "NA"},
]
EXPECTED = [
    f"<bos><turn>user:{pair['prompt']}<end><turn>assistant:[{pair['completion']}<end>]" for pair in PAIRS
]
LINES = "".join(json.dumps(pair) + "\n" for pair in PAIRS)
TABLE = 'id,prompt,completion\n1,2024-01-01,"Say ""é"",\ntwice; now"\n2,007,NA\n'
FILES = {
    "a.jsonl": LINES,
    "marks.JSONL": "\ufeff\r\n" + LINES.replace("\n", "\r\n \r\n"),
    "lines.json": LINES,
    "array.json": json.dumps(PAIRS),
    "indented.jsonl": json.dumps(PAIRS, indent=2),
    "objects.json": "\n".join(json.dumps(pair, indent=2) for pair in PAIRS),
    "a.csv": TABLE,
    "titled.csv": 'Pairs, of May\nprompt,completion\n2024-01-01,"Say ""é"",\ntwice; now"\n007,NA\n',
    "excel.csv": "\ufeffOur pairs;;\r\n;;\r\nID; Prompt ;COMPLETION\r\n"
    '1;2024-01-01;"Say ""é"",\r\ntwice; now"\r\n;;\r\n2;007;NA',
    "spaced.csv": 'prompt, completion\n2024-01-01, "Say ""é"",\ntwice; now"\n007, NA\n',
    "a.tsv": 'prompt\tcompletion\n2024-01-01\t"Say ""é"",\ntwice; now"\n007\tNA\n',
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), merges=[("a", "b"), ("ab", "ab"), ("Ġ", "ab")])


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_records(model, tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name].encode())
    assert shown(model, tmp_path / name) == EXPECTED


def test_parquet_compressed_files_patterns_and_a_named_format(model, tmp_path):
    parquet.write_table(pyarrow.Table.from_pylist(PAIRS), tmp_path / "part-1.parquet")
    (tmp_path / "part-2.jsonl.gz").write_bytes(gzip.compress(LINES.encode()))
    assert shown(model, tmp_path / "part-*", tmp_path / "part-1.parquet") == EXPECTED * 3
    (tmp_path / "pairs").write_text(TABLE)
    assert shown(model, tmp_path / "pairs", format="csv") == EXPECTED


def test_tool_calls_in_parquet_keep_their_own_arguments(model, tmp_path):
    calls = [{"function": {"name": "f", "arguments": arguments}} for arguments in ({"a": 1}, {"b": "x"})]
    records = [{"messages": [user("Go"), answer("", tool_calls=[call])]} for call in calls]
    parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "calls.parquet")
    assert shown(model, tmp_path / "calls.parquet") == shown(
        model, write_lines(tmp_path / "a.jsonl", records)
    )


def test_a_dataset_is_read_by_folder_or_by_name(model, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (folder := tmp_path / "pairs").mkdir()
    parquet.write_table(pyarrow.Table.from_pylist(PAIRS), folder / "train.parquet")
    parquet.write_table(pyarrow.Table.from_pylist(PAIRS[1:]), folder / "test.parquet")
    assert (shown(model, folder), shown(model, folder, split="test")) == (EXPECTED, EXPECTED[1:])
    with pytest.raises(sw.Error, match=r"cannot be read as a dataset .*other"):
        read(model, folder, split="other")
    (tables := tmp_path / "tables").mkdir()
    (tables / "train.csv").write_text(TABLE)
    assert shown(model, tables) == EXPECTED
    datasets.Dataset.from_list(PAIRS).save_to_disk(tmp_path / "saved")
    assert shown(model, tmp_path / "saved") == EXPECTED
    hub = {("team/pairs", "en", "sft"): datasets.Dataset.from_list(PAIRS)}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, subset, split: hub[name, subset, split])
    assert shown(model, "team/pairs", subset="en", split="sft") == EXPECTED
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(sw.Error, match="pip install datasets"):
        read(model, "team/pairs")


@pytest.mark.parametrize("passage", [4, 2**20])
def test_plain_text_is_one_document_with_its_paragraph_breaks(model, tmp_path, monkeypatch, passage):
    monkeypatch.setattr(sources, "PASSAGE", passage)
    (tmp_path / "a.txt").write_bytes(b"One.\r\n\r\n\r\nTwo,\r\n  three.\r\n")
    data = read(model, tmp_path / "a.txt").training.corpus
    assert data.tokenizer.decode(data.tokens.read(0, 99)) == "<bos>One.\n\n\nTwo,\n  three.<eos>"
    assert shown(model, tmp_path / "a.txt", format="lines")[1:] == [
        "<bos>[Two,<eos>]",
        "<bos>[  three.<eos>]",
    ]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b"', "line 3: it is not JSON"),
        ("a.jsonl", b'{"text": "a"}\n["b"]', "line 2: a record is an object"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\xff"}', "line 2: it is not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\\ud800"}', "line 2: it is not UTF-8"),
        ("a.jsonl", '{"text": "a"}'.encode("utf-16"), "line 1: it is binary or UTF-16"),
        (
            "a.jsonl",
            b'{"text": "a"}\n{"text": "' + b"a" * 999 + b'"}',
            "line 2: it is longer than 500 characters",
        ),
        ("a.jsonl", b"\n\n", "has no text"),
        ("a.json", b'[{"text": "a"},\n {"text": []}]', 'record 2: "text" must be a string'),
        ("a.json", b'[{"text": "a"},\n\n {"text" "b"}]', "line 3: it is not JSON"),
        ("a.json", b'{"rows": [{"text": "a"}]}', 'it has "rows", and needs'),
        ("a.csv", b'id,text\n1,a\n2,"open\n3,c\n', "line 3: unexpected end of data"),
        ("a.csv", b"id,text\n1,a, b\n", "line 2: it has 3 cells"),
        ("a.csv", b"text,Text\na,b\n", "line 1: two columns have the same name"),
        (
            "a.csv",
            b"Title,\n1,a\nid,text\n2,b\n",
            "line 2: it looks like a record, but lies above the header",
        ),
        ("a.csv", b"1, a\nid,text\n2, b\n", "line 1: it looks like a record"),
        ("a.csv", b"id,body\n1,a\n", "--column text=NAME"),
        ("a.txt", b"id\ttext\n1\ta\n", "looks like a table"),
        ("a.txt", b'{"text": "a"}\n', "looks like JSON"),
        ("a.txt", b"one\ncaf\xe9\n", "line 2: it is not UTF-8"),
        ("a.parquet", b"text", "cannot read"),
        ("a.dat", b"text", "add --format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_place(model, tmp_path, monkeypatch, name, contents, message):
    monkeypatch.setattr(sources, "LONGEST_RECORD", 500)
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(sw.Error, match=message):
        read(model, tmp_path / name)


def test_the_last_record_is_checked_before_the_first_step(run, model, tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [*PAIRS * 50, {"prompt": "Why?"}])
    status, _, errors = run("train", model, "--data", path, "--out", str(tmp_path / "out"), *ON_CPU)
    assert status == 1 and "a.jsonl, line 101: " in errors and len(errors.splitlines()) == 1
    assert not (tmp_path / "out").exists()


def test_an_array_on_one_line_is_limited_only_by_memory(model, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "LONGEST_RECORD", 100)
    (tmp_path / "a.json").write_text(json.dumps(PAIRS * 10))
    assert shown(model, tmp_path / "a.json") == EXPECTED * 10
    monkeypatch.setattr(sources, "free_bytes", lambda _: 5000)
    with pytest.raises(sw.Error, match="convert it to JSON Lines"):
        read(model, tmp_path / "a.json")


def test_a_long_record_is_tokenized_in_windows_to_the_same_tokens(model, tmp_path, monkeypatch):
    text = "".join(f"{'ab' * (number % 7)} é{number}\n" for number in range(600)) + "ab" * 3000
    records = [{"text": text}, {"messages": [user(text), answer(text)]}]
    path = write_lines(tmp_path / "a.jsonl", records)
    whole = read(model, path).training.corpus.tokens.read(0, 10**6).tolist()
    expected = tf.AutoTokenizer.from_pretrained(model).encode(text)
    assert whole[: len(expected)] == expected
    sizes, encode = [], corpus._encode
    monkeypatch.setattr(corpus, "_encode", lambda *given: sizes.extend(map(len, given[1])) or encode(*given))
    monkeypatch.setattr(corpus, "WINDOW", 501)
    monkeypatch.setattr(corpus, "OVERLAP", 16)
    assert read(model, path).training.corpus.tokens.read(0, 10**6).tolist() == whole and max(sizes) == 501


def test_memory_does_not_grow_with_the_number_of_records(model, tmp_path, monkeypatch):
    monkeypatch.setattr("shardwise.tools.finetune.packing.POOL", 64)
    monkeypatch.setattr("shardwise.tools.finetune.corpus.BUFFER", 2**10)
    monkeypatch.setattr(corpus, "WINDOW", 2**12)

    def peak(count):
        path = write_lines(tmp_path / "a.jsonl", [{"text": "word " * 20}] * count)
        tracemalloc.start()
        try:
            assert read(model, path, shuffle=True).steps(None, 1) == count // 8
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(8)
    assert peak(2400) - peak(400) < 2000 * 100  # their tokens alone take four times as much


@pytest.mark.parametrize("flags", [("--batch", "1000000", "--length", "2048"), ("--batch", "1000000")])
def test_a_batch_beyond_the_memory_is_refused_in_one_line(run, model, tmp_path, flags):
    path = write_lines(tmp_path / "a.jsonl", PAIRS)
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2**31, before[1]))
    try:
        status, _, errors = run("train", model, "--data", path, "--out", str(tmp_path / "out"), *flags)
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
    assert status == 1 and errors.startswith("error: a batch of 1,000,000 rows") and errors.count("\n") == 1
