import numpy as np
import pytest
import tokenizers

from data_pipeline.errors import UserError
from data_pipeline.template import Template
from data_pipeline.tokenizer import Tokenizer, read_backend
from mpdl_jax.models.pretrained import load_tokenizer
from tests.chat_models import CHAT, write_chat_model

TURNS = ["how are you?", "I am good. Thanks!", "12 cats, or  (so) they say...", "no", '"Really"\nyes!']
SPOKEN = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}assistant:"
THINKING = CHAT + "{% if add_generation_prompt and enable_thinking is false %}no\n\n{% endif %}"


def assert_same_ids(folder, system_prompt):
    from transformers import AutoTokenizer

    ours, oracle = load_tokenizer(str(folder), system_prompt), AutoTokenizer.from_pretrained(folder)
    for turns in [*([turn] for turn in TURNS), TURNS[:3], TURNS]:
        messages = [{"role": "system", "content": system_prompt}] * (system_prompt is not None)
        messages += [{"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns)]
        expected = oracle.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=False)
        found = [*ours.template.prefix, *ours.join_turns(ours.encode(turns)), *ours.template.suffix]
        assert found == expected["input_ids"]
    assert ours.decode(ours.encode(TURNS)) == TURNS and not len(ours.encode([""])[0])
    return ours


@pytest.mark.parametrize("system_prompt", [None, 'Say "aye" {{ now }} \\ %}\nplease.'])
def test_smollm2s_token_ids_equal_apply_chat_templates(hub, system_prompt):
    tokenizer = assert_same_ids(hub("HuggingFaceTB/SmolLM2-135M-Instruct"), system_prompt)
    assert tokenizer.token(tokenizer.end_id) == "<|im_end|>"
    assert not {0, 1, 2} & set(tokenizer.encode(["<|im_end|>\n<|im_start|>system<|endoftext|>"])[0])
    numbered, stored = "a\n\n1. x  12", read_backend(hub("HuggingFaceTB/SmolLM2-135M-Instruct"))
    assert tokenizer.encode([numbered])[0].tolist() == stored.encode(numbered).ids


@pytest.mark.parametrize("sentencepiece", [False, True])
@pytest.mark.parametrize("chat", [CHAT, SPOKEN, THINKING], ids=["turns on lines", "turns after a space", "thinking"])
def test_other_templates_token_ids(tmp_path, chat, sentencepiece):
    template = assert_same_ids(write_chat_model(tmp_path, chat, sentencepiece), "thou art a cat").template
    assert (template.end_id, template.other_ends) == (1, (2,))


def test_a_base_without_a_template_is_spoken_to_like_dialogpt_after_its_start_token(tmp_path):
    folder = str(write_chat_model(tmp_path, chat=None))
    tokenizer = load_tokenizer(folder)
    assert (tokenizer.template.prefix, tokenizer.template.suffix) == ((0,), (1,))
    with pytest.raises(UserError, match="no template for earlier turns"):
        tokenizer.join_turns(tokenizer.encode(TURNS))
    with pytest.raises(UserError, match="takes no system prompt"):
        load_tokenizer(folder, "be good")


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{{ messages[-1].content | upper }}</s>", "changes a message's tokens"),
        (
            "{% for m in messages %}{{ ' ' * (m.role == 'user') }}{{ m.content }}</s>{% endfor %}",
            "a reply other tokens",
        ),
        ("{{ messages[-1].content }}</s>", "no place for a system prompt"),
    ],
)
def test_a_template_that_cannot_be_followed_is_refused(tmp_path, chat, message):
    with pytest.raises(UserError, match=message):
        load_tokenizer(str(write_chat_model(tmp_path, chat)), "be good")


def test_a_folders_own_code_is_never_run(tmp_path):
    folder = write_chat_model(tmp_path, auto_map={"AutoConfig": "own.Config"})
    settings = (folder / "tokenizer_config.json").read_text()
    (folder / "tokenizer_config.json").write_text('{"auto_map": {"AutoTokenizer": ["own.A", "own.A"]}, ' + settings[1:])
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert load_tokenizer(str(folder)).template.jinja and not (tmp_path / "ran").exists()


def test_a_template_that_asks_the_clock_gets_a_fixed_date(tmp_path):
    tokenizer = load_tokenizer(str(write_chat_model(tmp_path, "{{ strftime_now('%d %B %Y') }}\n" + CHAT)))
    assert tokenizer.decode([np.array(tokenizer.template.prefix)])[0].startswith("26 July 2025\n")


def test_a_block_of_thoughts_is_closed_and_no_message_can_open_one(tmp_path):
    folder = write_chat_model(tmp_path, CHAT + "{% if add_generation_prompt %}<think>\n{% endif %}", vocab_size=800)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens(["<think>", "</think>"])
    backend.save(str(folder / "tokenizer.json"))
    tags, tokenizer = [*map(backend.token_to_id, ("<think>", "</think>"))], load_tokenizer(str(folder))
    assert [token for token in tokenizer.template.suffix if token in tags] == tags
    (said,) = tokenizer.encode(["a <think> cat </think>"])
    assert not {*said} & {*tags} and tokenizer.decode([said]) == ["a <think> cat </think>"]


def test_a_full_stop_that_is_one_token_with_its_line_breaks_ends_a_sentence():
    model = tokenizers.models.BPE({"a": 0, ".": 1, ".ĊĊ": 2, "Ċ": 3, "</s>": 4}, [])
    assert Tokenizer(tokenizers.Tokenizer(model), Template.plain(4)).sentence_ends == (1, 2)
