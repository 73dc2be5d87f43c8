"""What each family writes to dim the hall, by the template that it is detected from."""

from dataclasses import dataclass

ARGUMENTS = {"level": 3, "room": "hall"}
CALLS = [("dim", ARGUMENTS), ("list_rooms", {})]
_JSON = '{"level": 3, "room": "hall"}'
_DEEP = "<｜tool▁calls▁begin｜>{}<｜tool▁calls▁end｜>"
_DEEP_CALL = "<｜tool▁call▁begin｜>{}<｜tool▁sep｜>{}<｜tool▁call▁end｜>"
_KIMI = "<|tool_calls_section_begin|>{}<|tool_calls_section_end|>"
_KIMI_CALL = "<|tool_call_begin|>functions.{}<|tool_call_argument_begin|>{}<|tool_call_end|>"
_HERMES = f'<tool_call>\n{{"name": "dim", "arguments": {_JSON}}}\n</tool_call>'
_HERMES_2 = '\n<tool_call>\n{"name": "list_rooms", "arguments": {}}\n</tool_call>'
_XML = (
    "<tool_call>\n<function=dim>\n<parameter=level>\n3\n</parameter>\n"
    "<parameter=room>\nhall\n</parameter>\n</function>\n</tool_call>"
)
_XML_2 = "\n<tool_call>\n<function=list_rooms>\n</function>\n</tool_call>"
_GLM = (
    "<tool_call>dim{0}<arg_key>level</arg_key>{0}<arg_value>3</arg_value>{0}"
    "<arg_key>room</arg_key>{0}<arg_value>hall</arg_value>{0}</tool_call>"
)
_GEMMA = '<|tool_call>call:dim{level:3,room:<|"|>hall<|"|>}<tool_call|>'
_LLAMA = f'{{"name": "dim", "parameters": {_JSON}}}'
_NEMO = f'[TOOL_CALLS][{{"name": "dim", "arguments": {_JSON}, "id": "a1b2c3d4e"}}'
_R1 = _DEEP_CALL.format("function", f"dim\n```json\n{_JSON}\n```")


@dataclass(frozen=True)
class Family:
    """`thought` is the reasoning "Six twos." as it follows the default prompt, if there is any."""

    format: str
    one_call: str
    two_calls: str | None
    thought: str = ""
    answer: str = "{}"
    options: tuple = ()


FAMILIES = {
    "qwen3": Family("hermes", _HERMES, _HERMES + _HERMES_2, "<think>\nSix twos.\n</think>\n\n"),
    "qwen3_thinking_2507": Family("hermes", _HERMES, None, "Six twos.\n</think>\n\n"),
    "qwen3_5_think": Family("qwen-xml", _XML, _XML + _XML_2, "Six twos.\n</think>\n\n"),
    "qwen3_coder": Family("qwen-xml", _XML, _XML + _XML_2),
    "llama3_1": Family("llama3", _LLAMA, _LLAMA + '; {"name": "list_rooms", "parameters": {}}'),
    "own-nemo": Family(
        "mistral-nemo", _NEMO + "]", _NEMO + ', {"name": "list_rooms", "arguments": {}}]'
    ),
    "own-ministral": Family(
        "mistral",
        f"[TOOL_CALLS]dim[ARGS]{_JSON}",
        f"[TOOL_CALLS]dim[ARGS]{_JSON}[TOOL_CALLS]list_rooms[ARGS]{{}}",
        "[THINK]Six twos.[/THINK]",
    ),
    "own-kimi": Family(
        "kimi",
        _KIMI.format(_KIMI_CALL.format("dim:0", _JSON)),
        _KIMI.format(_KIMI_CALL.format("dim:0", _JSON) + _KIMI_CALL.format("list_rooms:1", "{}")),
        "Six twos.</think>",
    ),
    "deepseekv3": Family(
        "deepseek-r1",
        _DEEP.format(_R1),
        _DEEP.format(_R1 + "\n" + _DEEP_CALL.format("function", "list_rooms\n```json\n{}\n```")),
        "Six twos.\n</think>\n\n",
    ),
    "deepseekv3_v5": Family(
        "deepseek",
        _DEEP.format(_DEEP_CALL.format("dim", _JSON)),
        _DEEP.format(_DEEP_CALL.format("dim", _JSON) + _DEEP_CALL.format("list_rooms", "{}")),
        "Six twos.</think>",
        options=(("thinking", True),),
    ),
    "glm4moe": Family(
        "glm",
        _GLM.format("\n"),
        _GLM.format("\n") + "\n<tool_call>list_rooms\n</tool_call>",
        "\n<think>Six twos.</think>\n",
    ),
    "glm4_7": Family(
        "glm",
        _GLM.format(""),
        _GLM.format("") + "<tool_call>list_rooms</tool_call>",
        "Six twos.</think>",
    ),
    "gemma4_v10": Family(
        "gemma4",
        _GEMMA,
        _GEMMA + "<|tool_call>call:list_rooms{}<tool_call|>",
        "<|channel>thought\nSix twos.\n<channel|>",
        options=(("thinking", True),),
    ),
    "gptoss": Family(
        "harmony-template",
        f"<|channel|>commentary to=functions.dim <|constrain|>json<|message|>{_JSON}<|call|>",
        None,
        "<|channel|>analysis<|message|>Six twos.<|end|><|start|>assistant",
        "<|channel|>final<|message|>{}",
    ),
    "smollm2": Family("plain", _HERMES, _HERMES + _HERMES_2),
}
