"""The templates in page/, which escape all text that they are given."""

import re
from functools import cache
from pathlib import Path

import jinja2
from markupsafe import Markup

from ..wording import number, printable

ASSETS = Path(__file__).with_name("page")
_NAME = re.compile(r"(?<!`)`([^`\n]+)`(?!`)")  # as in report.js


def with_code(text: str) -> Markup:
    """A sentence of ours, with each name between backticks set as code."""
    parts = _NAME.split(printable(text))
    return Markup().join(
        Markup("<code>{}</code>").format(part) if n % 2 else part for n, part in enumerate(parts)
    )


def rendered(name: str, /, **values: object) -> Markup:
    return Markup(template(name).render(values))


def template(name: str) -> jinja2.Template:
    return _environment().get_template(name)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(ASSETS),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters.update(number=number, printable=printable, with_code=with_code)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment
