"""Jinja as transformers sets it up for chat templates, with a limit on the time that a template may take."""

import contextvars
import datetime
import json
import time
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.runtime
import jinja2.sandbox

_LARGEST_POWER_BITS = 2**16
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_COUNTERS = frozenset(["first", "last", "index", "index0"])
_WATCHED = "watched"  # The filter that every loop gets.

# When this thread's rendering must have ended, in its own CPU time. So a busy machine refuses no sound template.
_deadline_s = contextvars.ContextVar[float]("deadline_s")


class OutOfTimeError(Exception):
    """A template has used up its time."""


class Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """A template can repeat work only by a loop or by a call, so each of those checks the clock."""

    intercepted_binops = frozenset({"**"})

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag])
        self.filters |= {"tojson": _to_json, _WATCHED: _watched}
        self.globals |= {"raise_exception": _raise, "strftime_now": datetime.datetime.now().strftime}

    def load(self, source: str) -> jinja2.Template:
        tree = self.parse(source)
        for loop in list(tree.find_all(jinja2.nodes.For)):
            loop.iter = jinja2.nodes.Filter(loop.iter, _WATCHED, [], [], None, None, lineno=loop.lineno)
        tree.set_environment(self)
        template = self.from_string(tree)
        template.globals = dict(template.globals)  # Each rendering copies them, and Jinja's ChainMap is slow at that.
        return template

    def call(self, context: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:
        _check_clock()
        return super().call(context, function, *arguments, **options)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        """Refuses a power that would take hours as one operation."""
        if isinstance(left, int) and isinstance(right, int) and left.bit_length() * right > _LARGEST_POWER_BITS:
            raise OutOfTimeError
        return super().call_binop(context, operator, left, right)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Looks up `message.role` and `loop.last` at once. The sandbox's checks would take most of the time."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is jinja2.runtime.LoopContext and attribute in _LOOP_COUNTERS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


def render(template: jinja2.Template, variables: dict[str, Any], limit_s: float) -> str:
    _deadline_s.set(time.thread_time() + limit_s)
    return template.render(variables)


def _check_clock() -> None:
    if time.thread_time() > _deadline_s.get():
        raise OutOfTimeError


@jinja2.pass_context  # Otherwise Jinja would run this as it compiles a loop over a constant.
def _watched(_context: Any, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check_clock()
        yield item


class _GenerationTag(jinja2.ext.Extension):
    """Some templates mark their answers with this tag. It does nothing, since answers are found in all alike."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own would escape the text for HTML, and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
