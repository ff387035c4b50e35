"""Picks findings out of a record or a run."""

from nbtrain.analysis.findings import find


def findings_of(subject, **options):
    return find(getattr(subject, "_record", subject), **options)


def kinds(subject, **options):
    return [finding.kind for finding in findings_of(subject, **options)]


def warnings_of(subject):
    return [finding for finding in findings_of(subject) if finding.severity != "info"]


def top(subject, kind, severity="warning"):
    """The first finding, which must be of this kind and severity."""
    found = findings_of(subject)
    assert found, "there is no finding"
    assert (found[0].kind, found[0].severity) == (kind, severity), found
    return found[0]
