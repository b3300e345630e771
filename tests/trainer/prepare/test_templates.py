"""Templates that leave something out, rewrite earlier turns, or do not end."""

from pathlib import Path

import pytest

from tests.support.prepared_chats import (
    PAIR,
    TEMPLATES,
    assistant,
    examples,
    ids_of,
    learnt,
    prepare,
    user,
    write_lines,
)
from tests.support.published import TURN
from trainer.chat import examples as making
from trainer.chat import template as templates
from trainer.chat import token_mask

pytestmark = pytest.mark.usefixtures("chat_tokenizer")
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {}}}]
CALL = {"function": {"name": "tide", "arguments": {}}}
SYSTEM = {"role": "system", "content": "Be brief."}


def write_template(turn, prompt_end="A: "):
    """`turn` is the template's text for a message `m`."""
    ending = f"{{{{ '{prompt_end}' if add_generation_prompt }}}}"
    Path("mine.jinja").write_text(f"{{% for m in messages %}}{turn}{TURN}{{% endfor %}}{ending}")
    return "mine.jinja"


PLAIN = "{{ m.role[0] | upper }}: {{ m.content }}"
NO_RESULTS = PLAIN.replace("m.content", "m.content if m.role != 'tool'")
FIRST_CALL = "{{ m.role[0] | upper }}: {{ m.tool_calls[0] | tojson if m.tool_calls else m.content }}"


@pytest.mark.parametrize(
    ("turn", "record", "cause"),
    [
        (PLAIN, {"messages": PAIR, "tools": TOOLS}, "it has tools"),
        (PLAIN, {"messages": [PAIR[0], assistant("", tool_calls=[CALL])]}, "message 2 has tool_calls"),
        (PLAIN, {"messages": [PAIR[0], assistant("3", reasoning="Sum.")]}, "message 2 has reasoning"),
        (PLAIN, {"prompt": [PAIR[0], assistant("", tool_calls=[CALL]), PAIR[0]], "completion": "3"}, "has tool_calls"),
        (PLAIN, {"messages": [SYSTEM | {"tools": TOOLS}, *PAIR]}, "it has tools"),
        (PLAIN, {"messages": PAIR, "chat_template_kwargs": {"custom_instructions": "Be brief."}}, "have custom_instr"),
        (NO_RESULTS, {"messages": [*PAIR, {"role": "tool", "content": "2"}, PAIR[1]]}, "whose role is tool"),
        (FIRST_CALL, {"messages": [PAIR[0], assistant("", tool_calls=[CALL, CALL])]}, "has several tool_calls"),
        (FIRST_CALL, {"messages": [PAIR[0], assistant("Wait.", tool_calls=[CALL])]}, "has text beside tool_calls"),
        (f"{{% if m.role != 'system' %}}{PLAIN}{{% endif %}}", {"messages": [SYSTEM, *PAIR]}, "whose role is system"),
    ],
)
def test_what_a_template_has_no_place_for_is_refused_by_name(turn, record, cause, capsys):
    prepare(write_lines(record), write_template(turn), status=2)
    error = capsys.readouterr().err
    assert cause in error and "no place" in error


def test_what_is_left_out_on_request_is_not_missed():
    record = {"messages": [PAIR[0], assistant("3", reasoning="Sum.")], "tools": TOOLS}
    prepare(write_lines(record), write_template(PLAIN), "--ignore-field=tools", "--ignore-field=reasoning")
    assert examples() == [(ids_of(PAIR), [f"3{TURN}"])]


def test_text_that_a_template_only_rewrites_has_its_place():
    prepare(
        write_lines({"messages": [user("Add."), assistant("Three.")]}),
        write_template(PLAIN.replace("t }}", "t | upper }}")),
    )
    assert learnt() == [[f"THREE.{TURN}"]]


def test_a_developer_message_is_the_system_message_of_a_template_that_knows_none():
    prepare(write_lines({"messages": [SYSTEM | {"role": "developer"}, *PAIR]}), "instruction")
    assert examples()[0][0] == ids_of([SYSTEM, *PAIR])


def test_a_records_variables_reach_the_template():
    template = write_template("{{ mood }}" + PLAIN, prompt_end="")
    prepare(write_lines({"messages": PAIR, "chat_template_kwargs": {"mood": "!"}}), template)
    assert examples()[0][0] == ids_of(PAIR, mood="!")


def test_under_a_template_with_no_generation_prompt_the_model_learns_its_own_header():
    prepare(write_lines({"messages": PAIR}), write_template(PLAIN, prompt_end=""))
    assert examples() == [(ids_of(PAIR), [f"A: 3{TURN}"])]


def long_chat(answers):
    return [message for number in range(answers) for message in (user(f"{number}?"), assistant(f"{number}."))]


def long_prompt(turns):
    """Only its last answer is learnt, and the results of its calls are too short to be found without a trial."""
    call_and_result = [assistant("", tool_calls=[CALL]), {"role": "tool", "content": "3"}]
    return {"prompt": [PAIR[0], *call_and_result * turns], "completion": "3"}


@pytest.mark.parametrize("record_of", [lambda turns: {"messages": long_chat(turns)}, long_prompt])
def test_the_messages_that_are_rendered_grow_in_step_with_a_conversation(record_of, monkeypatch):
    rendered = []
    render = templates.ChatTemplate.render

    def counting(self, messages, *others, **named):
        rendered.append(len(messages))
        return render(self, messages, *others, **named)

    monkeypatch.setattr(templates.ChatTemplate, "render", counting)
    totals = []
    for answers in (50, 200):
        rendered.clear()
        prepare(write_lines(record_of(answers)), "headers.jinja", f"--out={answers}")
        totals.append(sum(rendered))
    assert totals[1] < 4.5 * totals[0]


@pytest.mark.parametrize("turn", [PLAIN, "{{ loop.index if m.role == 'user' }}" + PLAIN], ids=["plain", "numbered"])
def test_a_long_conversation_is_one_example(turn):
    chat = long_chat(42)
    prepare(write_lines({"messages": chat}), write_template(turn))
    assert examples() == [(ids_of(chat), [f"{number}.{TURN}" for number in range(42)])]


def test_a_template_that_forgets_distant_turns_is_not_taken_for_one_that_keeps_them():
    chat = long_chat(20)
    Path("mine.jinja").write_text(TEMPLATES["turns"].replace("in messages", "in messages[-25:]"))
    prepare(write_lines({"messages": chat}), "mine.jinja")
    assert [answer for answers in learnt() for answer in answers] == [f"{number}.{TURN}" for number in range(20)]
    last_prompt = ids_of(chat[:-1], add_generation_prompt=True)
    assert examples()[-1][0][: len(last_prompt)] == last_prompt


def test_a_conversation_whose_examples_would_fill_the_memory_is_refused(monkeypatch, capsys):
    for module in (making, token_mask):
        monkeypatch.setattr(module, "MAX_REPEATED", 5000)
    marks_the_last = "{{ m.role[0] | upper }}: {{ '!' if loop.last and m.role == 'assistant' }}{{ m.content }}"
    prepare(write_lines({"messages": long_chat(40)}), write_template(marks_the_last), status=2)
    assert "line 1: its 40 answers need examples of their own" in capsys.readouterr().err


@pytest.mark.parametrize(
    "endless",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set all = range(99999) | list %}{% for a in all %}{% for b in all if not b %}{% endfor %}{% endfor %}",
        "{% macro twice(n) %}{{ twice(n - 1) ~ twice(n - 1) if n }}{% endmacro %}{{ twice(60) }}",
        "{{ 9 ** (9 ** 99) }}",
    ],
)
@pytest.mark.parametrize("when", ["true", "'Add' in messages[0].content"])
def test_a_template_that_does_not_end_stops_the_job_even_with_skip_broken(endless, when, monkeypatch, capsys):
    monkeypatch.setattr(templates, "_LIMIT_S", 0.05)
    Path("mine.jinja").write_text(f"{{% if {when} %}}{endless}{{% endif %}}{TEMPLATES['turns']}")
    prepare(write_lines({"messages": PAIR}), "mine.jinja", "--skip-broken", status=2)
    assert "The chat template does not end" in capsys.readouterr().err
