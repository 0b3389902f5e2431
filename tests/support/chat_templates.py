"""Chat templates in the styles of five families, and a tokenizer that knows their markers."""

from tests.support import tiny

_CALL = "{{ call.function.name }}({{ call.function.arguments | tojson }})"

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# It drops the content beside a tool call, and ends that turn with a marker of its own.
LLAMA_3 = (
    "{{ bos_token }}{% for m in messages %}"
    "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
    "{% if m.tool_calls %}{% for call in m.tool_calls %}" + _CALL + "{% endfor %}<|eom_id|>"
    "{% else %}{{ m.content | trim }}<|eot_id|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)

# It keeps reasoning only after the last question, and gives the last turn an empty block.
QWEN_3 = (
    "{% set ns = namespace(question=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.question = loop.index0 %}"
    "{% endif %}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% set said = m.content %}{% set thought = m.reasoning_content or '' %}"
    "{% if m.role == 'assistant' and '</think>' in said %}"
    "{% set thought = said.split('</think>')[0].split('<think>')[-1] %}"
    "{% set said = said.split('</think>')[-1].lstrip('\\n') %}{% endif %}"
    "{% if m.role == 'assistant' and loop.index0 > ns.question and (thought or loop.last) %}"
    "<think>\n{{ thought.strip('\\n') }}\n</think>\n\n{% endif %}"
    "{{ said }}{% for call in m.tool_calls or [] %}{{ '\\n' if said or not loop.first }}"
    "<tool_call>" + _CALL + "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# It has no generation prompt, and lists the tools before the last question.
MISTRAL = (
    "{% set questions = messages | selectattr('role', 'equalto', 'user') | list %}"
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}"
    "{% if tools and m == questions[-1] %}[TOOLS]{{ tools | tojson }}{% endif %}"
    "[INST]{{ m.content }}[/INST]{% elif m.role == 'tool' %}[RESULT]{{ m.content }}[/RESULT]"
    "{% elif m.tool_calls %}[TOOL_CALLS]{% for call in m.tool_calls %}" + _CALL + "{% endfor %}"
    "{{ eos_token }}{% elif m.content %}{{ m.content }}{{ eos_token }}"
    "{% else %}{{ raise_exception('an empty turn') }}{% endif %}{% endfor %}"
)

GEMMA = (
    "{{ bos_token }}{% for m in messages %}"
    "<start_of_turn>{{ 'model' if m.role == 'assistant' else 'user' }}\n"
    "{{ m.content | trim }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)

MARKERS = [
    *("<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"),
    *("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>"),
    *("[TOOLS]", "[INST]", "[/INST]", "[RESULT]", "[/RESULT]", "[TOOL_CALLS]"),
    *("<start_of_turn>", "<end_of_turn>", "<|user|>", "<|assistant|>", "<|tool|>"),
]


def tokenizer(template):
    """Token n is byte n, and each marker is one token."""
    made = tiny.byte_tokenizer("has-bos")
    made.add_tokens(MARKERS, special_tokens=True)
    made.chat_template = template
    return made


def user(content):
    return {"role": "user", "content": content}


def assistant(content=None, *calls, **more):
    """Each call is a function's name."""
    functions = [{"function": {"name": name, "arguments": {"x": 1}}} for name in calls]
    return {"role": "assistant", "content": content, "tool_calls": functions or None, **more}


def tool(content):
    return {"role": "tool", "content": content}
