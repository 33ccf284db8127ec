"""Tokenizers whose templates have the habits of each family of tool-calling models."""

from support.checkpoints import sentencepiece_tokenizer
from tailrace.inputs.tokenizer import Tokenizer


def _template(call, result="{{ m.content }}", end=""):
    return (
        "{% if tools %}{{ tools | map(attribute='function.name') | join(',') }}|{% endif %}"
        "{% for m in messages %}{% if m.tool_calls %}{% for c in m.tool_calls %}"
        + call
        + "{% endfor %}{% elif m.role == 'tool' %}"
        + result
        + "{% else %}{{ m.content }}{% endif %}|{% endfor %}"
        + end
    )


_HERMES = "<tool_call>{{ c.function | tojson }}</tool_call>"
_NINE = "{% if c.id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}"
_ARGUMENTS = "{{ c.function.arguments | tojson }}"
_RESULT = "{{ m.tool_call_id }}{{ m.content }}"
_NO_THINKING = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
_LLAMA = (
    "{% if loop.index > 1 %}{{ raise_exception('one call at a time') }}{% endif %}"
    '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }} }'
)

_TOOLS = "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}"
_QWEN_XML = (
    _TOOLS + "{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('too late') }}{% endif %}"
    "{{ m.role }}:{% if m.role == 'assistant' %}<think>\n{{ m.reasoning_content }}\n</think>\n\n"
    "{% endif %}{{ m.content }}{% for c in m.tool_calls %}"
    "{{ '' if loop.first else '\n' }}<tool_call>\n<function={{ c.function.name }}>\n"
    "{% for k, v in c.function.arguments | items %}<parameter={{ k }}>\n"
    "{{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:<think>{{ '\n' }}{% endif %}"
)
_GLM = (
    _TOOLS + "{% for m in messages %}<|{{ 'observation' if m.role == 'tool' else m.role }}|>"
    "{% if m.role == 'assistant' %}{{ '\n' }}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for c in m.tool_calls %}{{ '\n' }}<tool_call>{{ c.function.name }}\n"
    "{% for k, v in c.function.arguments | items %}<arg_key>{{ k }}</arg_key>\n"
    "<arg_value>{{ v if v is string else v | tojson }}</arg_value>\n"
    "{% endfor %}</tool_call>{% endfor %}{% endfor %}{% if add_generation_prompt %}<|assistant|>"
    "{% if enable_thinking is false %}{{ '\n' }}<think></think>{% endif %}{% endif %}"
)
_GEMMA = (
    '{% macro write(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, w in v | dictsort %}{{ k }}:{{ write(w) }}{{ '' if loop.last else ',' }}{% endfor %}"
    "{{ '}' }}{% elif v is iterable %}[{% for w in v %}{{ write(w) }}{{ '' if loop.last else ',' }}"
    "{% endfor %}]{% else %}{{ v if v is none else v | tojson }}{% endif %}{% endmacro %}"
    + _TOOLS
    + "{% for m in messages %}{{ m.role }}:{% if m.reasoning and m.tool_calls %}"
    "<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}{% for c in m.tool_calls %}"
    "<|tool_call>call:{{ c.function.name }}{{ write(c.function.arguments) }}<tool_call|>"
    "{% endfor %}{{ m.content }}{{ '<|tool_response>' if m.tool_calls else '<turn|>' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:"
    "{% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}{% endif %}"
)
_HARMONY = (
    "Effort: {{ reasoning_effort or 'medium' }}"
    "{% for t in tools or [] %}{{ t.function.name + t.function.description }};{% endfor %}"
    "{% set last = namespace(name='') %}{% for m in messages if m.role != 'system' "
    "or m is sameas messages[0] %}{% if m.tool_calls %}"
    "{% if m.content and m.thinking %}{{ raise_exception('one or the other') }}{% endif %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
    "{% endif %}{% set call = m.tool_calls[0].function %}{% set last.name = call.name %}"
    "<|start|>assistant to=functions.{{ call.name }}<|channel|>commentary json<|message|>"
    "{{ call.arguments | tojson }}<|call|>{% else %}"
    "<|start|>{{ last.name if m.role == 'tool' else m.role }}"
    "{{ '<|channel|>final' if m.role == 'assistant' else '' }}<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
_MINISTRAL = (
    _TOOLS + "{% for m in messages %}{% if m.role != 'assistant' %}({{ m.content }}){% else %}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '[THINK]' + part.thinking + '[/THINK]' if part.type == 'thinking' else part.text }}"
    "{% endfor %}{% endif %}{% for c in m.tool_calls %}"
    "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}"
    "{% endfor %}</s>{% endif %}{% endfor %}"
)
_GRANITE = (
    "{% if tools %}Answer with <|tool_call|> and a list. {% endif %}"
    + _TOOLS
    + "{% for m in messages %}"
    "<|start_of_role|>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|start_of_role|>assistant:{% endif %}"
)
_HARMONY_TOKENS = ("start", "channel", "constrain", "message", "end", "call", "return")

# The template, its ordinary added tokens, and its special ones.
FAMILIES = {
    "plain": ("{% for m in messages %}{{ m.role }}: {{ m.content }}|{% endfor %}", [], []),
    "hermes": (_template(_HERMES), [], []),
    "qwen3": (
        _template(_HERMES, end=_NO_THINKING),
        ["<tool_call>", "</tool_call>", "<think>", "</think>"],
        [],
    ),
    "r1": ("{% for m in messages %}{{ m.content }}|{% endfor %}<think>\n", [], []),
    "llama": (_template(_LLAMA, "ipython {{ m.content }}"), [], ["<|python_tag|>"]),
    "mistral": (
        _template(_NINE + "[TOOL_CALLS]{{ c.id }}" + _ARGUMENTS, _RESULT),
        [],
        ["[TOOL_CALLS]"],
    ),
    "mistral_named": (
        _template(_NINE + "[TOOL_CALLS]{{ c.id }}[ARGS]" + _ARGUMENTS, _RESULT),
        [],
        ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"],
    ),
    "ministral": (_MINISTRAL, [], ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"]),
    "qwen_xml": (_QWEN_XML, ["<tool_call>", "</tool_call>", "<think>", "</think>"], []),
    "glm": (
        _GLM,
        [
            f"<{slash}{tag}>"
            for tag in ("tool_call", "think", "arg_key", "arg_value")
            for slash in ("", "/")
        ],
        ["<|user|>", "<|observation|>"],
    ),
    "gemma": (
        _GEMMA,
        [],
        [
            *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
            *("<|tool_response>", "<turn|>"),
        ],
    ),
    "granite": (_GRANITE, [], ["<|tool_call|>", "<|start_of_role|>"]),
    "harmony": (_HARMONY, [], [f"<|{name}|>" for name in _HARMONY_TOKENS]),
}

WEATHER = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}, "days": {"enum": [1, 2, 30]}},
    "required": ["city"],
    "$defs": {"city": {"type": "string", "maxLength": 8}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "now"}},
]


def pretrained_of(family, template=None):
    """With the family's tokens, and its template or another."""
    pretrained = sentencepiece_tokenizer()
    own, ordinary, special = FAMILIES[family]
    pretrained.chat_template = template or own
    pretrained.add_tokens(ordinary)
    pretrained.add_tokens(special, special_tokens=True)
    return pretrained


def tokenizer_of(family):
    return Tokenizer(pretrained_of(family))
