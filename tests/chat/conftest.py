import pytest

from support.chatting import byte_tokenizer

TEMPLATE = (
    "{% for m in messages %}{% if m.content == 'refuse' %}{{ raise_exception('not that word') }}{% endif %}"
    "{{ m.role[0] }}:{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}"
    "{{ eos_token if m.role == 'assistant' else ' ' }}{% endfor %}"
)


@pytest.fixture(scope="session")
def chat(tmp_path_factory):
    """Options by which the pair q, r is the 8 tokens of `u:q a:[r</S>]`."""
    return {
        "tokenizer": byte_tokenizer(tmp_path_factory.mktemp("bytes"), chat_template=TEMPLATE),
        "chat": True,
        "pack": "stream",
    }
