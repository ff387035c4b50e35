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
    if hasattr(subject, "_record") and kind != "slow_steps":
        # On a real clock, a busy machine can stall any step for longer than the planted fault costs.
        found = [each for each in found if (each.kind, each.severity) != ("slow_steps", "info")]
    assert found, "there is no finding"
    assert (found[0].kind, found[0].severity) == (kind, severity), found
    return found[0]


def with_places(record, *places):
    """Each place is (step or "before" or "after", part, kind, location, ms), and happened once."""
    for at, part, kind, location, ms in places:
        when, step = (at, 0) if isinstance(at, str) else ("step", at)
        code = f"{location.split()[0]}()"
        record.ranks[0]["places"].add(
            step=step, when=when, part=part, kind=kind, location=location, code=code, count=1, ms=ms
        )
    return record
