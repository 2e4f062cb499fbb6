"""Results as JUnit XML, which CI systems display."""

from collections import Counter
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from beer_flwr.conformance.runner import Result

_TAGS = {"failed": "failure", "not run": "error", "skipped": "skipped"}


def junit(suite: str, results: Sequence[Result]) -> bytes:
    name = f"beer.conformance.{suite}"
    counts = Counter(result.verdict for result in results)
    root = Element("testsuites")
    group = SubElement(
        root,
        "testsuite",
        name=name,
        tests=str(len(results)),
        failures=str(counts["failed"]),
        errors=str(counts["not run"]),
        skipped=str(counts["skipped"]),
    )
    for result in results:
        seconds = f"{result.seconds:.3f}"
        case = SubElement(group, "testcase", classname=name, name=result.case.title, time=seconds)
        rules = " ".join(result.case.rules)
        SubElement(SubElement(case, "properties"), "property", name="rules", value=rules)
        if tag := _TAGS.get(result.verdict):
            SubElement(case, tag, message=result.summary).text = "\n".join(result.details)
    indent(root)
    document: bytes = tostring(root, "utf-8", xml_declaration=True)
    return document + b"\n"
