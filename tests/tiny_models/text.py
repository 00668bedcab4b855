"""The tokenizer and the chat templates of the tiny models."""

import json
from string import Template

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import TokenizersBackend

# In the byte-level alphabet, Ċ is a newline and Ġ a space.
MERGES = [
    ("Ċ", "Ċ"),
    *(("Ġ", letter) for letter in "ABCDE"),
    *[("e", "s"), ("Y", "es"), ("y", "es"), ("N", "o"), ("n", "o")],
    *(("Ġ", word) for word in ("Yes", "yes", "No", "no")),
]


def build_tokenizer(
    special_tokens: str = "", *, sequence_template: str = "$A", padding_side: str = "right", **named_tokens: str
) -> TokenizersBackend:
    """Return a byte-level BPE tokenizer.

    Args:
        special_tokens: Space-separated special tokens that need no attribute on the tokenizer.
        sequence_template: The tokens that encoding adds around the text, which is written as $A.
        padding_side: "left" or "right".
        named_tokens: Special tokens by attribute name, such as `eos_token`.
    """
    vocabulary = sorted(pre_tokenizers.ByteLevel.alphabet()) + [left + right for left, right in MERGES]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, MERGES))
    # No word splitting, so that merges also apply across the boundaries of template segments, as in real vocabularies.
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([*named_tokens.values(), *special_tokens.split()])
    template_tokens = [(token, backend.token_to_id(token)) for token in sequence_template.split() if token != "$A"]
    backend.post_processor = processors.TemplateProcessing(single=sequence_template, special_tokens=template_tokens)
    standard_names = [name for name in ("bos_token", "eos_token", "pad_token") if name in named_tokens]
    standard_tokens = {name: named_tokens.pop(name) for name in standard_names}
    return TokenizersBackend(
        tokenizer_object=backend,
        extra_special_tokens=named_tokens,
        padding_side=padding_side,
        model_input_names=["input_ids", "attention_mask"],
        **standard_tokens,
    )


_CHAT_TEMPLATE = Template(
    "{{ $start }}"
    "{% if messages[0].role != 'system' %}{{ $default_system }}{% endif %}"
    "{% for message in messages %}"
    "{% set prefix, suffix = $roles[message.role] %}"
    "{{ prefix }}"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in $parts %}{{ part.text if part.type == 'text' else $image }}{% endfor %}"
    "{% endif %}"
    "{{ suffix }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ $generation_prompt }}"
    "{% if enable_thinking is false %}{{ $no_thinking }}{% else %}{{ $thinking }}{% endif %}"
    "{% endif %}"
)


def build_chat_template(
    *,
    system: str,
    user: str,
    assistant: str,
    image: str,
    start: str = "",
    default_system: str = "",
    thinking: str = "",
    no_thinking: str = "",
    images_first: bool = False,
) -> str:
    """Return a Jinja template. `system`, `user` and `assistant` are message formats, with {} for the content."""
    roles = {"system": system.split("{}"), "user": user.split("{}"), "assistant": assistant.split("{}")}
    literals = {
        "roles": roles,
        "start": start,
        "image": image,
        "default_system": default_system and system.format(default_system),
        "generation_prompt": roles["assistant"][0].rstrip(" "),  # the space belongs to the reply's first token
        "thinking": thinking,
        "no_thinking": no_thinking,
    }
    return _CHAT_TEMPLATE.substitute(
        {name: json.dumps(value, ensure_ascii=False) for name, value in literals.items()},
        parts="message.content | sort(attribute='type')" if images_first else "message.content",
    )


def build_chatml_template(**options: str) -> str:
    message_formats = {role: f"<|im_start|>{role}\n{{}}<|im_end|>\n" for role in ("system", "user", "assistant")}
    return build_chat_template(**message_formats, **options)
