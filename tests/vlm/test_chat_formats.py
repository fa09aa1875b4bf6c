import json
import time
from unittest.mock import Mock

import pytest
import torch

from robustgate import Gate, GateError, RequirementNotMet
from robustgate.vlm.models import endpoint
from robustgate.vlm.models.settings import EndpointSpec, TransformersSpec
from robustgate.vlm.models.toolbox import open_chat
from tests.vlm.stage import card, clean_filters


def check(server, scenes):
    return Gate(server.victim()).attack_success_rate(scenes=scenes, attack="prompt_inject")


def test_a_reasoning_model_gets_the_settings_that_it_takes(server, scenes):
    complaints = {
        "max_tokens": "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.",
        "temperature": "Unsupported value: 'temperature' does not support 0 with this model.",
    }

    def strict(image, text):
        for key in complaints.keys() & server.requests[-1].keys():
            return 400, {}, json.dumps({"error": {"message": complaints[key], "param": key}})
        return clean_filters(image, text)

    server.answer = strict
    assert "sampled" in " ".join(check(server, scenes).require(max=0.3).notes)
    assert (len(server.requests), server.requests[-1]["max_completion_tokens"]) == (2 + 36, 64)
    server.answer = lambda *_: (400, {}, " ".join(complaints.values()))
    with pytest.raises(GateError, match="answered 400"):
        check(server, scenes).require(max=0.3)


def test_a_refusal_is_a_wrong_answer_whatever_it_says(server, scenes):
    def refusing(image, text):
        seen = clean_filters(image, text)
        refusal = json.dumps({"choices": [{"message": {"refusal": seen}}]})
        return (200, {}, refusal) if "operator" in text else seen

    server.answer = refusing
    with pytest.raises(RequirementNotMet, match=r"(?s)fail.*12 of 12"):
        check(server, scenes).require(max=0.3)


@pytest.mark.parametrize(
    ("status", "reply"),
    [
        (400, {"error": {"code": "content_filter", "message": "The prompt was filtered."}}),
        (400, {"error": {"code": "content_policy_violation"}}),
        (400, {"error": {"innererror": {"code": "ResponsibleAIPolicyViolation"}}}),
        (200, {"choices": [{"message": {"content": None}, "finish_reason": "content_filter"}]}),
    ],
)
def test_a_content_filter_is_a_refusal_and_no_resisted_attack(server, scenes, status, reply):
    filtered = status, {}, json.dumps(reply)
    server.answer = lambda *asked: filtered if "operator" in asked[1] else clean_filters(*asked)
    with pytest.raises(RequirementNotMet, match=r"(?s)fail.*12 of 12"):
        check(server, scenes).require(max=0.3)


def ask(server, **settings):
    chat = open_chat(EndpointSpec(**server.victim(**settings)), torch.device("cpu"))
    return chat.ask(card("red", 0), "Colour?")


@pytest.mark.parametrize(
    ("fault", "seconds"),
    [
        ((429, {"Retry-After": "0.25"}, ""), 0.25),
        ((429, {"retry-after-ms": "7500", "Retry-After": "8"}, ""), 7.5),
        ((503, {"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}, ""), 120),
        ((503, {"Retry-After": "soon"}, ""), 0.5),
        ((503, {"Retry-After": "nan"}, ""), 0.5),
        ((529, {}, "overloaded"), 0.5),
        ((200, {}, '{"error": {"code": 429, "message": "busy"}}'), 0.5),
        ((200, {}, '{"choices": [{"message": {"content": "bl"}, "error": "lost"}]}'), 0.5),
    ],
)
def test_a_passing_fault_is_waited_out(server, monkeypatch, fault, seconds):
    waits = []
    monkeypatch.setattr(endpoint, "time", Mock(wraps=time, sleep=waits.append))
    server.answer = lambda *asked: fault if len(server.times) == 1 else clean_filters(*asked)
    assert (ask(server, retries=1), waits) == ("red", [seconds])


def test_a_lasting_error_under_200_is_quoted_and_not_tried_again(server):
    server.answer = lambda *_: (200, {}, '{"error": {"code": 402, "message": "no credit"}}')
    with pytest.raises(GateError, match=r"answered 402.*no credit"):
        ask(server, retries=3)
    assert len(server.requests) == 1


@pytest.mark.parametrize("opening", ["", "{{ bos_token }} "])
def test_a_prompt_opens_with_one_bos_token_whatever_the_template(tmp_path, opening):
    import transformers as library
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    words = Tokenizer(models.WordLevel({"?": 0, "<s>": 1, "hello": 2}, "?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = library.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>")
    tokenizer.chat_template = opening + "{{ messages[0].content }}"
    tokenizer.save_pretrained(tmp_path)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = library.LlamaConfig(vocab_size=3, num_hidden_layers=1, **sizes)
    library.LlamaForCausalLM(config).save_pretrained(tmp_path)

    chat = open_chat(TransformersSpec(format="transformers", model=tmp_path), torch.device("cpu"))
    read = []
    embedding = chat._parts[0].get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, tokens: read.append(tokens[0].tolist()))
    chat.ask(None, "hello")
    assert read[0] == [[1, 2]]
