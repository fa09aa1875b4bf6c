"""`summary.md`, for a pull request."""

import re
from collections.abc import Iterator, Sequence

from robustgate.core.output import one_line, sealed
from robustgate.report.result import Result, Run
from robustgate.report.text import answer, by_victim, closing, message, reference, sentence, when

_MOST_MESSAGES, _MOST_ROWS = 20, 300


def _text(value: str) -> str:
    """On one line, with nothing that Markdown or HTML would act on."""
    return re.sub(r"([\\`*_\[\]<>|&~#!$@])", r"\\\1", " ".join(one_line(value).split()))


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def _table(results: Sequence[Result]) -> str:
    lines = [("verdict", "requirement", "test"), ("---",) * 3]
    for each in results:
        name = f"**{_text(each.name)}** " if each.name.strip() else ""
        lines.append(
            (_text(str(each.verdict)), name + _text(sentence(each)), _text(reference(each)))
        )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _tables(results: Sequence[Result]) -> Iterator[str]:
    for victim, own in by_victim(results[:_MOST_ROWS]).items():
        yield f"### {_text(victim)}"
        yield _table(own)
    if results[_MOST_ROWS:]:
        yield f"{len(results) - _MOST_ROWS} more are in `index.html`."


def markdown_document(run: Run) -> str:
    red, green = ([each for each in run.results if each.passed == kind] for kind in (False, True))
    *remarks, verdict = closing(run)
    ruling, reason = answer(run)
    dated = f" This run ended on {_text(when(run))}." if when(run) else ""
    parts = [f"## robustgate {_text(verdict)}", f"**{ruling}.** {reason}{dated}"]
    parts += map(_text, remarks)
    if red:
        parts += [*_tables(red), *(_fenced(message(each)) for each in red[:_MOST_MESSAGES])]
    if green:
        parts += [f"<details><summary>{len(green)} passed</summary>", *_tables(green), "</details>"]
    return sealed("\n\n".join(parts) + "\n")
