"""The reports that CI shows.

`junit.xml` is valid under the Jenkins xUnit plugin's junit-10.xsd, and `summary.md` is for a pull
request.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from xml.etree import ElementTree

from junit_xml import TestCase, TestSuite

from robustgate.core.output import one_line, sealed
from robustgate.core.secrets import hidden
from robustgate.report.grids import Grid, gridded
from robustgate.report.result import Result, Run, headline, message, sentence
from robustgate.report.text import answer, by_victim, closing, partiality, reference, when

_MOST_MESSAGES, _MOST_ROWS = 20, 300
# GitHub finds mentions, issues, addresses and emoji after it has read the Markdown, so a backslash
# does not stop it. A space of no width, at each of these places, does.
_LINKED = re.compile(
    r"(?<=@)|(?<=#)(?=\d)|(?<=gh-)(?=\d)|(?<=:)(?=//)|(?<=www)(?=\.)|(?<=:)(?<!\d:)(?=[\w+-]+:)",
    re.IGNORECASE,
)


def _junit_case(result: Result) -> TestCase:
    text = message(result)
    case = TestCase(one_line(result.title), one_line(f"robustgate.{result.victim}"), result.seconds)
    if result.passed:
        case.stdout = text
    elif result.verdict == "error":
        case.add_error_info(headline(result), text, "error")
    else:
        case.add_failure_info(headline(result), text, result.verdict)
    return case


def _whole_run(run: Run) -> list[TestSuite]:
    """A case for what belongs to no check, so that a JUnit viewer alone tells the truth."""
    case = TestCase("run", "robustgate")
    if run.problems or not run.results:
        text = "\n".join(map(one_line, run.problems)) or "nothing was checked"
        case.add_error_info(text.splitlines()[0], text, "error")
    elif run.is_partial:
        case.add_skipped_info(one_line("; ".join(partiality(run))))
    elif not (run.notes or run.owed):
        return []
    case.stdout = "\n".join(closing(run))
    return [TestSuite("robustgate", [case])]


def junit_document(run: Run) -> str:
    by_victim = groupby(
        sorted(run.results, key=lambda result: result.victim), lambda result: result.victim
    )
    suites = [
        TestSuite(one_line(name), list(map(_junit_case, results))) for name, results in by_victim
    ]
    root = ElementTree.Element("testsuites", name="robustgate")
    suites += _whole_run(run)
    for suite in suites:
        suite.timestamp = str(run.provenance.get("created") or "")[:19] or None
    return _finished(root, suites)


def with_verdict(foreign: str, run: Run) -> str:
    """pytest's own JUnit file, which knows only of tests, with a case for the whole run."""
    errors = tuple(headline(result) for result in run.results if not result.passed)
    suites = _whole_run(replace(run, problems=run.problems + errors))
    root = ElementTree.fromstring(foreign)
    for element in root.iter():  # its tracebacks show the values of arguments
        element.text, element.attrib = hidden((element.text, element.attrib))
    return _finished(root, suites)


def _finished(root: ElementTree.Element, suites: list[TestSuite]) -> str:
    root.extend(suite.build_xml_doc() for suite in suites)
    for key in ("tests", "failures", "errors"):
        root.set(key, str(sum(int(suite.get(key, 0)) for suite in root)))
    # junit-xml writes a `disabled` count and long decimals, and the schema allows neither.
    for element in root.iter():
        element.attrib.pop("disabled", None)
        if "time" in element.attrib:
            element.set("time", f"{float(element.attrib['time']):.3f}")
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=False) + "\n"


def escaped(value: str) -> str:
    """Return the text on one line, with nothing that Markdown, HTML or GitHub would act on."""
    pieces = _LINKED.split(" ".join(one_line(value).split()))
    return "&#8203;".join(re.sub(r"([\\`*_\[\]<>|&~#!$@])", r"\\\1", piece) for piece in pieces)


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Join cells that are already escaped."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def shortened(markdown: str, most_bytes: int) -> str:
    """Keep the lines that fit, and close the code block or the fold that the cut left open."""
    if len(markdown.encode()) <= most_bytes:
        return markdown
    notice = "\n\nThis is cut short. The reports folder has the rest.\n"
    kept, fence, fold, size = [], "", "", len(notice)
    for line in markdown.split("\n"):
        inside, folded = fence, fold
        if fence:
            inside = "" if line == fence else fence
        elif line.startswith("```"):
            inside = line.removesuffix("text")
        elif line.startswith(("<details>", "</details>")):
            folded = "</details>" if line.startswith("<details>") else ""
        size += len(line.encode()) + 1
        if size + len(inside) + len(folded) + 2 > most_bytes:
            break
        kept.append(line)
        fence, fold = inside, folded
    return "\n".join([*kept, fence, "", fold]).rstrip() + notice


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def _table(results: Sequence[Result]) -> str:
    lines = []
    for result in results:
        name = f"**{escaped(result.name)}** " if result.name.strip() else ""
        lines.append(
            (
                escaped(str(result.verdict)),
                name + escaped(sentence(result)),
                escaped(reference(result)),
            )
        )
    return markdown_table(("verdict", "requirement", "test"), lines)


def _tables(results: Sequence[Result]) -> Iterator[str]:
    for victim, own in by_victim(results[:_MOST_ROWS]).items():
        yield f"### {escaped(victim)}"
        yield _table(own)
    if results[_MOST_ROWS:]:
        yield f"{len(results) - _MOST_ROWS} more are in `index.html`."


def _grids(results: Sequence[Result]) -> Iterator[str]:
    grids = [entry for entry in gridded(results) if isinstance(entry, Grid)]
    for grid in sorted(grids, key=lambda grid: grid.worst.gravity)[:_MOST_MESSAGES]:
        title = ": ".join(filter(None, [grid.worst.victim, grid.worst.name.strip()]))
        yield f"**{escaped(title)}** {escaped(grid.caption)}"
        yield _fenced("\n".join(map(one_line, grid.lines())))


def markdown_document(run: Run) -> str:
    red, green = (
        [result for result in run.results if result.passed == kind] for kind in (False, True)
    )
    *remarks, verdict = closing(run)
    ruling, reason = answer(run)
    dated = f" This run ended on {escaped(when(run))}." if when(run) else ""
    parts = [f"## robustgate {escaped(verdict)}", f"**{ruling}.** {reason}{dated}"]
    parts += map(escaped, remarks)
    if red:
        parts += [*_tables(red), *(_fenced(message(result)) for result in red[:_MOST_MESSAGES])]
    parts += _grids(run.results)
    if green:
        parts += [f"<details><summary>{len(green)} passed</summary>", *_tables(green), "</details>"]
    return sealed("\n\n".join(parts) + "\n")
