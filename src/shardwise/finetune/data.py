"""Stream a file of text or of JSON Lines as batches of packed tokens."""

import hashlib
import json
import os
import re
from collections import deque
from collections.abc import Iterator
from itertools import chain, count, islice
from typing import Any, NamedTuple, TextIO

import torch
from torch import Tensor

from shardwise.errors import Error, describe

LONGEST_PIECE = 2**20  # characters of a line of plain text that are tokenized together
LONGEST_RECORD = 2**26
CHECKED_AT_START = 2**25  # characters; a fault after them is found when training gets there
IGNORED = -100


class Record(NamedTuple):
    """`kind` is `line`, `text` or `messages`."""

    number: int
    kind: str
    contents: Any


class Position(NamedTuple):
    """`tokens` of record number `record` have been used. `digest` is a hash of the records up to that one.

    After the first epoch, `whole` is the hash of all records.
    """

    epoch: int = 0
    record: int = 0
    tokens: int = 0
    digest: str = ""
    whole: str = ""


def records(path: str) -> Iterator[Record]:
    if not os.path.isfile(path):
        raise Error(f"the data file {path} is missing, or is no regular file; check --data")
    try:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            yield from _records(file, path)
    except OSError as error:
        raise Error(f"cannot read {path} ({describe(error)}); check --data") from error


def _records(file: TextIO, path: str) -> Iterator[Record]:
    is_json: bool | None = path.lower().endswith((".jsonl", ".ndjson", ".json")) or None
    number = 1
    while line := file.readline(limit := LONGEST_PIECE if is_json is False else LONGEST_RECORD):
        if line.strip(" \t\n\f\v\ufeff"):
            try:
                if "\0" in line:
                    raise ValueError("it is binary or UTF-16, not UTF-8")
                line.encode()
                is_json = bool(re.match(r'\s*{\s*"', line)) if is_json is None else is_json
                if is_json:
                    yield Record(number, *_parsed(line))
                else:
                    line += "\n" * (len(line) < limit and not line.endswith("\n"))
                    yield from (
                        Record(number, "line", line[at : at + LONGEST_PIECE])
                        for at in range(0, len(line), LONGEST_PIECE)
                    )
            except (ValueError, RecursionError) as error:
                fault = "it is not UTF-8" if isinstance(error, UnicodeError) else getattr(error, "msg", error)
                kind = "it is not JSON: " * isinstance(error, json.JSONDecodeError)
                raise Error(f"{path}, line {number}: {kind}{fault}; correct or remove that line") from None
        number += line.endswith("\n")


def _parsed(line: str) -> tuple[str, Any]:
    item = json.loads(line.lstrip("\ufeff"))
    kinds = [key for key in ("text", "messages") if isinstance(item, dict) and item.get(key) is not None]
    if len(kinds) != 1:
        raise ValueError('a record is an object with either "text" or "messages"')
    kind, contents = kinds[0], item[kinds[0]]
    json.dumps(contents, ensure_ascii=False).encode()  # an escape may stand for half a character
    if kind == "text" and not isinstance(contents, str):
        raise ValueError('"text" must be a string')
    if kind == "messages" and not (
        isinstance(contents, list) and contents and all(map(_is_message, contents))
    ):
        raise ValueError('"messages" must be a list of objects, each with the strings "role" and "content"')
    return kind, contents


def _is_message(item: Any) -> bool:
    return (
        isinstance(item, dict)
        and isinstance(item.get("role"), str)
        and (isinstance(item.get("content"), str) or isinstance(item.get("tool_calls"), list))
    )


def check_start(path: str) -> None:
    size = 0
    for record in records(path):
        size += len(str(record.contents))
        if size > CHECKED_AT_START:
            break
    if not size:
        raise Error(f"{path} has no text; check --data")


def batches(
    path: str, tokenizer: Any, shape: tuple[int, int], start: Position, epochs: int | None
) -> Iterator[tuple[dict[str, Any], Position]]:
    """Each batch, with the position after it. The last of an epoch is filled up with tokens that do not count."""
    size, whole = shape[0] * shape[1], start.whole
    differs = f"{path} differs from the data that this run has used so far; restore it, or start another run"
    if whole:
        deque(_hashed(records(path), digest := hashlib.sha256()), maxlen=0)
        if digest.hexdigest() != whole:
            raise Error(differs)
    for epoch in count(start.epoch) if epochs is None else range(start.epoch, epochs):
        here = start if epoch == start.epoch else Position(epoch)
        digest, tokens, is_empty = hashlib.sha256(), list[int](), not here.digest
        stream = enumerate(_hashed(records(path), digest))
        first = list(islice(stream, here.record, here.record + 1))
        if here.digest and (not first or digest.hexdigest() != here.digest):
            raise Error(differs)
        for index, record in chain(first, stream):
            own, used = _tokenized(record, tokenizer, path), here.tokens if index == here.record else 0
            while used < len(own):
                taken = own[used : used + size - len(tokens)]
                tokens, used = tokens + taken, used + len(taken)
                if len(tokens) == size:
                    yield _batch(tokens, shape), Position(epoch, index, used, digest.hexdigest(), whole)
                    tokens, is_empty = [], False
        whole = digest.hexdigest()
        if len(tokens) > 1:
            yield _batch(tokens, shape), Position(epoch + 1, whole=whole)
        elif is_empty:
            raise Error(f"{path} has fewer than two tokens; check --data")


def _hashed(stream: Iterator[Record], digest: Any) -> Iterator[Record]:
    for record in stream:
        digest.update(json.dumps(record[1:]).encode())
        yield record


def _tokenized(record: Record, tokenizer: Any, path: str) -> list[int]:
    text = record.contents
    if record.kind == "messages":
        try:
            text = tokenizer.apply_chat_template(text, tokenize=False)
        except Exception as error:
            raise Error(
                f"{path}, line {record.number}: the chat template failed ({describe(error)}); "
                'correct that line, or give this model "text"'
            ) from error
    tokens = tokenizer(text, add_special_tokens=record.kind == "text", verbose=False)["input_ids"]
    is_open = record.kind == "text" and text and tokenizer.eos_token_id not in (None, *tokens[-1:])
    return [*tokens, tokenizer.eos_token_id] if is_open else tokens


def _batch(tokens: list[int], shape: tuple[int, int]) -> dict[str, Any]:
    labels: Tensor = torch.tensor(tokens + [IGNORED] * (shape[0] * shape[1] - len(tokens))).view(shape)
    return {"input_ids": labels.clamp(min=0), "labels": labels, "use_cache": False}
