"""Chats become the tokens that transformers makes of them, and a tuned folder generates in onnxruntime-genai."""

import json
import shutil

import numpy as np
import pytest

import onnx_autodiff as ad
from onnx_autodiff.data.encoder import Input
from onnx_autodiff.data.generation import GenerationEncoder
from onnx_autodiff.data.model_folders import ModelFolder
from onnx_autodiff.data.rows import Row
from tests.tuning.models import write_lines

pytestmark = [pytest.mark.external, pytest.mark.network]
transformers, genai = pytest.importorskip("transformers"), pytest.importorskip("onnxruntime_genai")
decoders = pytest.importorskip("tests.comparisons.decoders")

TURNS = ["Say assistant.", "assistant", "And in 中文?", "助手 🙂\n\nThat is all."]
MESSAGES = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(TURNS)]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}{% if m.role == 'assistant' %}PREFIX"
    "OPEN{{ m.content }}<|im_end|>CLOSE{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
FACTS = {
    "What is the capital of Zorvania?": "The capital of Zorvania is Quellport.",
    "Who runs the seed library?": "Dmitri Alvarez runs it.",
    "What is the office wifi called?": "It is called heron-5G.",
    "When does the ferry leave?": "The ferry leaves at 7:45.",
}


def encoded(folder, **cells):
    inputs = {"input_ids": Input(np.dtype(np.int64), (None, None))}
    encoder = GenerationEncoder(ModelFolder(folder, folder, folder), inputs, None, takes_chats="messages" in cells)
    tokens = encoder.read(None, Row("row 1", cells), list(cells))
    return tokens.ids, [int(word >= 0) for word in tokens.words]


@pytest.fixture
def tokenizer(tmp_path):
    (loaded := transformers.AutoTokenizer.from_pretrained(decoders.TOKENIZER)).save_pretrained(tmp_path)
    return loaded


@pytest.mark.parametrize("prefix", ["", "{% if loop.last %}Finally:{{ '\\n' }}{% endif %}"], ids=["steady", "changing"])
@pytest.mark.parametrize("is_tagged", [False, True])
def test_the_assistants_tokens(prefix, is_tagged, tokenizer, tmp_path):
    plain, tagged = (
        TEMPLATE.replace("PREFIX", prefix).replace("OPEN", opening).replace("CLOSE", closing)
        for opening, closing in (("", ""), ("{% generation %}", "{% endgeneration %}"))
    )
    (tmp_path / "chat_template.jinja").write_text(tagged if is_tagged else plain)
    wanted = tokenizer.apply_chat_template(MESSAGES, chat_template=tagged, return_assistant_tokens_mask=True)
    assert encoded(tmp_path, messages=MESSAGES) == (wanted["input_ids"], wanted["assistant_masks"])


def test_the_published_template(tokenizer, tmp_path):
    ids, mask = encoded(tmp_path, messages=MESSAGES)
    assert ids == tokenizer.apply_chat_template(MESSAGES)["input_ids"]
    assert tokenizer.decode(np.compress(mask, ids)) == f"{TURNS[1]}<|im_end|>{TURNS[3]}<|im_end|>"
    assert encoded(tmp_path, prompt=TURNS[0], completion=TURNS[1]) == encoded(tmp_path, messages=MESSAGES[:2])
    ids, mask = encoded(tmp_path, prompt=MESSAGES[:3], completion=MESSAGES[3:])
    assert tokenizer.decode(np.compress(mask, ids)) == f"{TURNS[3]}<|im_end|>"


def test_without_a_template(tokenizer, tmp_path):
    (tmp_path / "chat_template.jinja").unlink()
    ids, mask = encoded(tmp_path, prompt="One, two,", completion=" three")
    assert (tokenizer.decode(ids), tokenizer.decode(np.compress(mask, ids))) == (
        "One, two, three<|im_end|>",
        " three<|im_end|>",
    )
    assert encoded(tmp_path, text="One, two, three") == (ids, [1] * len(ids))
    with pytest.raises(ad.FileError, match="no chat template"):
        encoded(tmp_path, messages=MESSAGES)


def test_a_template_stays_in_its_sandbox(tokenizer, tmp_path):
    (tmp_path / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(ad.FileError, match=r"row 1: the model's chat template fails on it: .*unsafe"):
        encoded(tmp_path, messages=MESSAGES)


def answer(folder, question):
    model = genai.Model(str(folder))
    tokenizer, settings = genai.Tokenizer(model), genai.GeneratorParams(model)
    prompt = tokenizer.encode(tokenizer.apply_chat_template(json.dumps([{"role": "user", "content": question}])))
    settings.set_search_options(do_sample=False, max_length=len(prompt) + 30)
    (generator := genai.Generator(model, settings)).append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    return tokenizer.decode(generator.get_sequence(0)[len(prompt) :])


def test_smollm2_in_four_bits_recites_what_it_learnt(tmp_path):
    source = decoders.build(decoders.TOKENIZER, tmp_path / "int4", "int4").parent
    data = write_lines(
        tmp_path / "facts.jsonl", [{"prompt": question, "completion": fact} for question, fact in FACTS.items()]
    )
    tuned = ad.finetune(source, data, validation=data, output=tmp_path / "tuned")
    shutil.rmtree(source)
    assert {question: answer(tmp_path / "tuned", question) for question in FACTS} == FACTS
    assert ad.evaluate(tmp_path / "tuned", data).metrics["perplexity"] == pytest.approx(tuned.after["perplexity"], 0.02)
