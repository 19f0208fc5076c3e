"""Writes the two reference pages from the docstrings and the command's own options.

python docs/reference.py
"""

import inspect
import re
from pathlib import Path
from typing import Any

import typer

import preimage
from preimage.cli.app import app

SECTIONS = {
    "Auditing": "audit load_report compare harden smooth",
    "Classifying": "load list_models classify classify_each explain evaluate",
    "Training and data": "train read export save_samples wrap",
}
CLASSES = "InversionClassifier Smoothed Certificate Report Comparison Data Threat"
NOTE = "`python docs/reference.py` writes this page from the source."


def signature(function: Any) -> str:
    """Without the annotations, which the docstring puts in words."""
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare))


def markdown(docstring: str) -> str:
    text, *sections = re.split(r"\n(Args|Returns|Raises):\n", docstring)
    parts = [text.strip()]
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        if title == "Returns":
            parts.append(f"**Returns.** {' '.join(body.split())}")
            continue
        entries = [" ".join(entry.split()) for entry in re.split(r"\n(?=    \S)", body)]
        lines = [re.sub(r"^(.*?): ", r"- `\1`: ", entry) for entry in entries]
        parts.append("\n".join(["**Raises.**", "", *lines] if title == "Raises" else lines))
    return "\n\n".join(parts)


def members(kind: type) -> list[str]:
    """A line for each documented attribute, property and method."""
    pattern = r'^    ([a-z]\w*): [^\n]*\n(?:    """(.*?)"""\n)?'
    found = dict(re.findall(pattern, inspect.getsource(kind), re.M | re.S))
    for name in vars(kind):
        member = getattr(kind, name, None)
        if not name.startswith("_") and (inspect.isfunction(member) or hasattr(member, "fget")):
            title = name + (signature(member) if inspect.isfunction(member) else "")
            found[title] = (inspect.getdoc(member) or "").partition("\n\n")[0]
    return [f"- `{name}`: {' '.join(text.split())}" for name, text in found.items() if text]


def python_page() -> str:
    parts = ["# Python reference", f"Each name is in the package `preimage`. {NOTE}"]
    for title, names in SECTIONS.items():
        parts.append(f"## {title}")
        for name in names.split():
            function = getattr(preimage, name)
            parts += [f"### {name}", f"`{name}{signature(function)}`"]
            parts.append(markdown(inspect.getdoc(function) or ""))
    parts.append("## Classes")
    for name in CLASSES.split():
        kind = getattr(preimage, name)
        parts += [f"### {name}", inspect.getdoc(kind) or "", "\n".join(members(kind))]
    return "\n\n".join(parts) + "\n"


def commands_page() -> str:
    parts = ["# Command reference", f"`preimage COMMAND --help` prints the same options. {NOTE}"]
    for name, command in typer.main.get_command(app).commands.items():
        rows = ["| Argument or option | Meaning | Default |", "| --- | --- | --- |"]
        for option in command.params:
            names = [n if n[0] == "-" else n.upper() for n in option.opts + option.secondary_opts]
            default = "" if option.default is None else f"`{option.default}`"
            cells = ", ".join(f"`{n}`" for n in names), option.help or "", default
            rows.append(f"| {' | '.join(cells)}{'required' * option.required} |")
        parts += [f"## preimage {name}", inspect.cleandoc(command.help), "\n".join(rows)]
    return "\n\n".join(parts) + "\n"


PAGES = {"reference.md": python_page, "commands.md": commands_page}

if __name__ == "__main__":
    for page, text in PAGES.items():
        Path(__file__).with_name(page).write_text(text(), "utf-8")
