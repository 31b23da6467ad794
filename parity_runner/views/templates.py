"""The templates in page/, which escape all text that they are given."""

from functools import cache
from pathlib import Path

import jinja2
from markupsafe import Markup

from ..wording import number, printable

ASSETS = Path(__file__).with_name("page")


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
    environment.filters.update(number=number, printable=printable)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment
