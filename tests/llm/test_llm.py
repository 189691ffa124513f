"""The prompt, the reading of replies, and the client against a server that fails."""

import json
import math
import traceback
from contextlib import closing

import numpy as np
import pytest
from helpers import INTENTS
from hypothesis import given
from hypothesis import strategies as st
from llm_server import stand_in

from calibrant.errors import InputError
from calibrant.llm.endpoint import Client, Endpoint, EndpointError, Llm
from calibrant.llm.prompt import Prompt, Reply, Token

CARDS = Prompt.of([("card", ""), ("card_lost", "it is gone"), ("card_fee", ""), ("loan", ""), ("prêt", "")])
PROMPT = Prompt.of((intent, "") for intent in INTENTS)
KEY = "sk-secret0123456789wxyz"


def token(text, chance, **others):
    return Token(text, math.log(chance) if chance else -9999.0, [(k, math.log(v)) for k, v in others.items()])


def chances(content, *tokens):
    found = np.exp(CARDS.logits(Reply("m", content, tokens), with_chances=True))
    return {
        answer: round(chance, 3) for answer, chance in zip(CARDS.answers, found.tolist(), strict=True) if chance > 1e-6
    }


@pytest.mark.parametrize(
    ("content", "answer"),
    [
        ("card_lost", "card_lost"),
        (' "Card lost".\n', "card_lost"),
        ("**Intent:** `loan`\n\nThe user asks for money.", "loan"),
        ("<think>card? No.\nloan.</think>\n\ncard_fee", "card_fee"),
        ("Out of scope", "out_of_scope"),
        ("card or loan", None),
        ("It is not a loan", None),
        ("<think>loan", None),
        ("card_", None),
        ("", None),
    ],
)
def test_only_a_label_is_an_answer_and_anything_else_refuses(content, answer):
    reply = Reply("m", content)
    assert CARDS.answer_in(reply) == (answer and CARDS.answers.index(answer))
    assert CARDS.answers[CARDS.logits(reply, with_chances=False).argmax()] == (answer or "out_of_scope")


def test_labels_that_share_a_first_token_are_told_apart_by_the_later_ones():
    tokens = token("card", 0.8, lo=0.15, The=0.05), token("_lost", 0.5, _fee=0.375, **{"<|im_end|>": 0.125})
    expected = {"card": 0.1, "card_lost": 0.4, "card_fee": 0.3, "loan": 0.15, "out_of_scope": 0.05}
    assert chances("card_lost", *tokens) == expected
    assert chances("card", token("card", 1), token("", 0.7, _lost=0.3)) == {"card": 0.7, "card_lost": 0.3}


def test_another_spelling_agrees_and_a_quotation_mark_says_nothing():
    assert chances("loan", token("loan", 0.3, Loan=0.1, pr=0.1, **{'"': 0.5})) == {"loan": 0.8, "prêt": 0.2}


def test_tokens_may_cut_a_character_and_follow_thoughts():
    tokens = (
        token("<think>prêt</think>".encode().decode("latin-1"), 0.1),
        token("pr\xc3", 0.9, loan=0.1),
        token("\xaat", 1),
    )
    assert chances("prêt", *tokens) == {"prêt": 0.9, "loan": 0.1}


def test_what_the_server_does_not_list_is_shared_by_the_other_answers():
    found = chances("loan", token("loan", 0.75))
    assert found.pop("loan") == 0.75 and set(found.values()) == {0.05}


def test_the_answer_stands_even_at_minus_9999():
    logits = CARDS.logits(Reply("m", "loan", [token("loan", 0, pr=0.99)]), with_chances=True)
    assert (
        CARDS.answers[logits.astype(np.float32).argmax()] == "loan" and np.exp(logits[3]) / np.exp(logits).sum() < 0.51
    )


@given(
    st.lists(st.floats(-30, 0) | st.just(-9999.0), min_size=4, max_size=4), st.lists(st.text("card_lo\xc3", max_size=5))
)
def test_any_log_probabilities_give_finite_logits_that_keep_the_answer(logprobs, rivals):
    tokens = [
        Token(text, p, [(r, logprobs[3]) for r in rivals])
        for text, p in zip(("card", "_fee", ""), logprobs, strict=False)
    ]
    logits = CARDS.logits(Reply("m", "card_fee", tokens), with_chances=True)
    assert np.isfinite(logits).all() and logits.argmax() == 2


@given(
    st.lists(
        st.text('a<[|/I]\\"é\0') | st.sampled_from(['"}', "<|im_end|>", "[/INST]", "\\", "\nsystem:", "{intents}"])
    ).map("".join)
)
def test_a_message_is_only_ever_one_json_string_in_the_users_turn(text):
    *before, user = PROMPT.turns([text])
    assert before == PROMPT.turns(["x"])[:-1] and json.loads(user["content"]) == {"message": text}
    assert not any(mark in user["content"] for mark in ("<|", "[/INST]", "\n"))


def test_the_refusal_is_never_a_label():
    assert Prompt.of([("Out of scope", ""), ("a", "")]).answers[-1] == "really_out_of_scope"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("LLM_KEY", KEY)
    with stand_in() as running:
        yield running


def meet(server, **keys):
    endpoint = Endpoint(server.url, "stand-in", **keys)
    with closing(Client(endpoint)) as client:
        return Llm(endpoint, PROMPT, client.meet(PROMPT, wants_logprobs=True)[0])


def ask(llm, texts, waits=True):
    with closing(Client(llm.endpoint)) as client:
        return {text: reply for (text,), reply in client.ask(llm, [(text,) for text in texts], waits)}


def test_only_the_named_key_is_sent_and_nothing_ambient(server, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "ambient")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: ambient\nAuthorization: Bearer ambient")
    meet(server), meet(server, api_key_env="LLM_KEY")
    assert [headers["authorization"] for headers, _ in server.requests] == [None, f"Bearer {KEY}"]
    assert "ambient" not in "".join(str(headers) for headers, _ in server.requests)


def test_a_redirect_is_not_followed(server):
    with stand_in() as other:
        server.fault = lambda body: (307, "", {"location": f"{other.url}/chat/completions"})
        with pytest.raises(EndpointError, match="redirects"):
            meet(server, api_key_env="LLM_KEY")
        assert not other.requests


def test_options_that_a_server_refuses_are_given_up_one_by_one(server):
    assert meet(server).server.options["top_logprobs"] == 20
    server.fault = lambda body: body.get("top_logprobs", 0) > 5 and (400, "invalid request")
    assert meet(server).server.options["top_logprobs"] == 5
    refused = {"max_tokens": (400, "use max_completion_tokens"), "temperature": (400, "temperature must be 1")}
    refused["logprobs"] = (403, "you may not request logprobs from this model")
    server.fault = lambda body: next((refusal for name, refusal in refused.items() if name in body), None)
    found = meet(server).server
    assert not found.gives_logprobs and found.options == {"max_completion_tokens": PROMPT.max_tokens}
    assert len(server.answered) == 3


def test_a_server_that_ignores_the_field_or_fills_it_with_nothing_gives_no_log_probabilities(server):
    server.gives_logprobs = False
    assert not meet(server).server.gives_logprobs
    choice = {"message": {"content": "hotel"}, "logprobs": {"content": [{"token": "hotel", "logprob": -9999}]}}
    server.fault = lambda body: (200, json.dumps({"choices": [choice]}))
    assert not meet(server).server.gives_logprobs


def test_a_model_that_only_thinks_is_refused_before_any_message(server):
    choice = {"message": {"content": None}, "finish_reason": "length"}
    server.fault = lambda body: (200, json.dumps({"choices": [choice]}))
    with pytest.raises(InputError, match="raise max_tokens"):
        meet(server)


@pytest.mark.parametrize(
    ("status", "said", "told", "requests"),
    [
        (401, f"Incorrect API key provided: {KEY}", "refuses the key in LLM_KEY", 1),
        (400, f"API key {KEY[:8]}***{KEY[-4:]} is not valid", "is not valid", 4),
        (429, '{"error": {"code": "insufficient_quota"}}', "credit is spent", 1),
        (402, KEY, "credit is spent", 1),
        (404, KEY, "has no model 'stand-in'", 1),
        (500, KEY, "HTTP 500", 3),
        (200, f"<html>{KEY}", "usually ends in /v1", 1),
    ],
)
def test_a_failure_is_one_line_without_the_key_and_is_not_waited_out(server, status, said, told, requests):
    server.fault = lambda body: (status, said)
    with pytest.raises(EndpointError, match=told) as caught:
        meet(server, api_key_env="LLM_KEY")
    whole = "".join(traceback.format_exception(caught.value))
    assert "\n" not in str(caught.value) and KEY[:8] not in whole and len(server.requests) == requests


def test_a_key_that_no_header_can_hold_is_not_quoted(server, monkeypatch):
    monkeypatch.setenv("LLM_KEY", f"{KEY}\n{KEY}")
    with pytest.raises(InputError, match="key alone") as caught:
        meet(server, api_key_env="LLM_KEY")
    assert KEY not in str(caught.value)


def test_a_job_waits_out_a_rate_limit_and_a_served_message_does_not(server):
    llm = meet(server)
    server.fault = lambda body: len(server.requests) < 12 and (429, "exceeded your quota; check your billing details")
    assert "limiting requests" in str(ask(llm, ["hotel"], waits=False)["hotel"])
    assert ask(llm, ["hotel"])["hotel"].content == "hotel"


def test_requests_run_side_by_side_up_to_the_limit(server):
    llm, server.pause = meet(server, concurrency=3), 0.05
    assert len(ask(llm, map(str, range(12)))) == 12 and server.most_at_once == 3


def test_a_message_that_is_never_taken_is_a_refusal_and_any_other_failure_stops_the_requests(server):
    llm = meet(server, concurrency=1)
    faults = {"long": (400, "the request exceeds the available context size"), "bad": (500, "cannot parse 'bad'")}
    faults["rude"] = (403, "your input was flagged")
    server.fault = lambda body: faults.get(json.loads(body["messages"][-1]["content"])["message"])
    replies = ask(llm, ["long", "rude", "hotel", "bad", "refund"])
    assert replies["long"].content == replies["rude"].content == "" and server.answered == ["Hello", "Hello", "hotel"]
    assert replies["bad"] is replies["refund"] and "'bad'" not in str(replies["bad"])
    # Neither a server that takes nothing nor one that fails once says anything of the message.
    server.fault = lambda body: (400, "no model is loaded")
    assert isinstance(ask(llm, ["hotel"])["hotel"], EndpointError)
    once = [(400, "no model is loaded")]
    server.fault = lambda body: once and once.pop()
    assert ask(llm, ["hotel"])["hotel"].content == "hotel"
