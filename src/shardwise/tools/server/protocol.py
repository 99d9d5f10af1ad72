"""The bodies of OpenAI's requests, and its form of an error."""

import contextlib
import hashlib
import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from shardwise.serve.sampling import MOST_ALTERNATIVES

MOST_CHOICES, MOST_PROMPTS, MOST_STOPS = 128, 2048, 32
# These change no answer. Any other unknown field is refused, since to ignore it might.
_IGNORED = {"metadata", "store", "service_tier", "prompt_cache_key"}
_ONLY_AS = {"echo": False, "best_of": 1, "suffix": "", "modalities": ["text"]}
Stop = Annotated[str, Field(min_length=1, max_length=1024)]


class Refusal(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        kind = (
            "server_error"
            if status >= 500
            else "rate_limit_error"
            if status == 429
            else "invalid_request_error"
        )
        self.status, self.body = (
            status,
            {"error": {"message": message, "type": kind, "param": param, "code": code}},
        )


class _StreamOptions(BaseModel):
    include_usage: bool | None = False


class _Schema(BaseModel):
    definition: dict[str, Any] = Field({}, alias="schema")


class _Format(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model: str
    max_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    stop: Annotated[list[Stop], Field(max_length=MOST_STOPS)] = []
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    response_format: _Format | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    user: str = ""
    safety_identifier: str = ""
    # Beyond OpenAI's.
    cache_salt: str = ""
    top_k: int | None = Field(None, ge=-1, le=2**31)
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    ignore_eos: bool = False

    @model_validator(mode="before")
    @classmethod
    def _without_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = ((name, value) for name, value in given.items() if value is not None and name not in _IGNORED)
        return {name: value for name, value in kept if name not in _ONLY_AS or value != _ONLY_AS[name]}

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, given: Any) -> Any:
        given = [given] if isinstance(given, str) else given
        return [stop for stop in given if stop != ""] if isinstance(given, list) else given

    @property
    def salt(self) -> str:
        """The time of an answer shows whether its prefix was cached, so only requests of one owner share any."""
        return hashlib.sha256(
            ascii((self.user, self.safety_identifier, self.cache_salt)).encode()
        ).hexdigest()

    @property
    def json_schema(self) -> dict[str, Any] | None:
        form = self.response_format
        if form is None or form.type == "text":
            return None
        if form.type == "json_schema" and form.json_schema is None:
            raise Refusal(
                400, "the format `json_schema` needs the field `json_schema`", param="response_format"
            )
        return form.json_schema.definition if form.json_schema else {"type": "object"}

    def settings(self) -> dict[str, Any]:
        """Those of `generate_batch`. Without a sampling setting, the model's generation config decides."""
        names = (
            "temperature",
            "top_p",
            "min_p",
            "repetition_penalty",
            "frequency_penalty",
            "presence_penalty",
        )
        given = {name: getattr(self, name) for name in (*names, "logit_bias")}
        given |= {"min_new_tokens": self.min_tokens, "top_k": self.top_k and max(0, self.top_k)}
        found = {name: value for name, value in given.items() if value is not None}
        samples = self.n > 1 or not found.keys().isdisjoint(("temperature", "top_p", "top_k", "min_p"))
        return (
            found
            | ({"do_sample": True} if samples else {})
            | ({"eos_token_id": None} if self.ignore_eos else {})
        )


class CompletionBody(Body):
    prompt: Annotated[list[str] | list[list[int]], Field(min_length=1, max_length=MOST_PROMPTS)]
    max_tokens: int | None = Field(16, ge=1)
    logprobs: int | None = Field(None, ge=0, le=MOST_ALTERNATIVES)

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_prompts(cls, given: Any) -> Any:
        is_one = isinstance(given, str) or (isinstance(given, list) and given and isinstance(given[0], int))
        return [given] if is_one else given


class _Call(BaseModel):
    name: str
    arguments: Any = {}

    @field_validator("arguments")
    @classmethod
    def _parsed(cls, given: Any) -> Any:
        """Templates take the arguments as a dict."""
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            return json.loads(given or "{}")
        return given


class _ToolCall(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Call


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None

    @field_validator("role")
    @classmethod
    def _as_templates_know_it(cls, role: str) -> str:
        return "system" if role == "developer" else role

    @field_validator("content", mode="before")
    @classmethod
    def _as_text(cls, given: Any) -> Any:
        if not isinstance(given, list):
            return "" if given is None else given
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in given):
            raise ValueError("only text is served, and no image, sound or file")
        return "\n".join(part["text"] for part in given)


class _Function(BaseModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Function


class ChatBody(Body):
    messages: Annotated[list[_Message], Field(min_length=1)]
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_ALTERNATIVES)
    tools: list[_Tool] = []
    tool_choice: Literal["none", "auto", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    chat_template_kwargs: dict[Literal["enable_thinking", "thinking"], bool] = {}

    def variables(self) -> dict[str, Any]:
        """For the chat template."""
        tools = [tool.model_dump(exclude_none=True) for tool in self.tools if self.tool_choice != "none"]
        given = {"tools": tools, "reasoning_effort": self.reasoning_effort}
        return {name: value for name, value in given.items() if value} | dict(
            self.chat_template_kwargs.items()
        )

    def forced_call(self) -> dict[str, Any] | None:
        """The JSON schema of the call that the answer must be, if it must be one."""
        if self.tool_choice in ("none", "auto"):
            return None
        name = None if isinstance(self.tool_choice, str) else self.tool_choice.function.name
        if not (functions := [tool.function for tool in self.tools if name in (None, tool.function.name)]):
            raise Refusal(400, "`tool_choice` asks for a tool that `tools` lacks", param="tool_choice")
        calls, definitions = [], dict[str, Any]()
        for at, function in enumerate(functions):
            parameters = function.parameters or {"type": "object", "additionalProperties": False}
            definitions[str(at)] = _moved(parameters, root := f"#/$defs/{at}")
            properties = {"name": {"const": function.name}, "arguments": {"$ref": root}}
            calls.append(
                {
                    "type": "object",
                    "properties": properties,
                    "required": [*properties],
                    "additionalProperties": False,
                }
            )
        return {"anyOf": calls, "$defs": definitions}


def _moved(schema: Any, root: str) -> Any:
    """The schema with its references to itself pointing into `root`."""
    if not isinstance(schema, dict):
        return [_moved(part, root) for part in schema] if isinstance(schema, list) else schema
    is_own = isinstance(target := schema.get("$ref"), str) and target.partition("/")[0] == "#"
    moved = {name: _moved(part, root) for name, part in schema.items()}
    return moved | ({"$ref": root + str(target)[1:]} if is_own else {})
