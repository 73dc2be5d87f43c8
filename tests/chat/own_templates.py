"""Minimal templates that make the same demands as models whose own are in no package."""

# Wrapped tools, ids of nine characters, strict turns, no text beside a call, and a system
# message that shows only when the user speaks last.
NEMO = """\
{%- set system = messages[0].content if messages[0].role == 'system' else none %}
{%- set turns = messages[1:] if system is not none else messages %}
{%- for m in turns if m.role != 'tool' and m.tool_calls is not defined %}
  {%- if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Take turns') }}{% endif %}
{%- endfor %}
{%- if tools is defined and tools is not none %}
  {{- '[AVAILABLE_TOOLS]' }}
  {%- for tool in tools %}{{ tool.function.name + ': ' + tool.function | tojson }}{% endfor %}
  {{- '[/AVAILABLE_TOOLS]' }}
{%- endif %}
{%- for m in turns %}
  {%- if m.role == 'user' %}
    {{- '[INST]' + (system + '\\n\\n' if system and loop.last else '') + m.content + '[/INST]' }}
  {%- elif m.role == 'tool' %}
    {%- if m.tool_call_id | length != 9 %}{{ raise_exception('Ids have length 9') }}{% endif %}
    {{- '[TOOL_RESULTS]' + m.tool_call_id + ' ' + m.content + '[/TOOL_RESULTS]' }}
  {%- elif m.tool_calls is defined %}
    {{- '[TOOL_CALLS][' }}
    {%- for call in m.tool_calls %}
      {%- if call.id | length != 9 %}{{ raise_exception('Ids have length 9') }}{% endif %}
      {{- dict(call.function, id=call.id) | tojson + (']' + eos_token if loop.last else ', ') }}
    {%- endfor %}
  {%- else %}{{ m.content + eos_token }}{% endif %}
{%- endfor %}"""

MINISTRAL = """\
{%- if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}
{%- for m in messages %}
  {%- if m.role == 'system' and loop.first %}
    {{- '[SYSTEM_PROMPT]' + m.content + '[/SYSTEM_PROMPT]' }}
  {%- elif m.role == 'user' %}{{ '[INST]' + m.content + '[/INST]' }}
  {%- elif m.role == 'tool' %}{{ '[TOOL_RESULTS]' + m.content + '[/TOOL_RESULTS]' }}
  {%- elif m.role == 'assistant' %}
    {%- if m.reasoning_content %}{{ '[THINK]' + m.reasoning_content + '[/THINK]' }}{% endif %}
    {{- m.content }}
    {%- for call in m.tool_calls %}
      {{- '[TOOL_CALLS]' + call.function.name + '[ARGS]' + call.function.arguments | tojson }}
    {%- endfor %}
    {{- eos_token }}
  {%- else %}{{ raise_exception('No such role here') }}{% endif %}
{%- endfor %}"""

# Prints a call's id where its name belongs, and opens the reasoning unless `thinking` is false.
KIMI = """\
{%- if tools %}<|im_system|>tool_declare<|im_middle|>{{ tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages %}
  {{- '<|im_' + ('system' if m.role == 'tool' else m.role) + '|>' + m.role + '<|im_middle|>' }}
  {%- if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}
  {%- if m.role == 'tool' %}{{ '## Return of ' + m.tool_call_id + '\\n' }}{% endif %}
  {{- m.content }}
  {%- if m.tool_calls %}<|tool_calls_section_begin|>
    {%- for call in m.tool_calls %}<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>
      {{- call.function.arguments | tojson }}<|tool_call_end|>
    {%- endfor %}<|tool_calls_section_end|>
  {%- endif %}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|><think>
  {%- if thinking is false %}</think>{% endif %}
{%- endif %}"""

# Reads `xml_tools`, and drops calls and all but the first system message.
SMOLLM3 = """\
{{- '<|im_start|>system\\n' + (messages[0].content if messages[0].role == 'system' else '') }}
{%- for tool in xml_tools %}{{ '\\n' + tool | string }}{% endfor %}
{%- if xml_tools %} Call with <tool_call>{"name": ..., "arguments": ...}</tool_call>{% endif %}
{{- '<|im_end|>\\n' }}
{%- for m in messages if m.role in ('user', 'assistant', 'tool') %}
  {{- '<|im_start|>' + m.role.replace('tool', 'user') + '\\n' + m.content + '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}
  {%- if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n' }}{% endif %}
{%- endif %}"""

OWN = {"own-nemo": NEMO, "own-ministral": MINISTRAL, "own-kimi": KIMI, "own-smollm3": SMOLLM3}
