"""The run that a report is about, with what several sections need worked out once."""

from __future__ import annotations

from functools import cached_property

from nbtrain.analysis.finding import Finding
from nbtrain.analysis.findings import find
from nbtrain.analysis.summary import Summary, summarize
from nbtrain.record.model import RankRecord, Record
from nbtrain.views.report.wording import clip


class Subject:
    def __init__(self, record: Record) -> None:
        self.record = record
        self.ranks = list(record.ranks)
        # The rank that is shown in detail: the first that has steps.
        first = self.ranks[0] if self.ranks else RankRecord()
        self.rank = next((rank for rank in self.ranks if len(rank["steps"])), first)
        self.state = self.rank.state

    @cached_property
    def summary(self) -> Summary:
        return summarize(self.rank)

    @cached_property
    def summaries(self) -> list[Summary]:
        """In the order of `ranks`."""
        return [self.summary if rank is self.rank else summarize(rank) for rank in self.ranks]

    @cached_property
    def findings(self) -> list[Finding]:
        return find(self.record)

    @property
    def which(self) -> str:
        """Names the rank shown in detail, when there are several."""
        return f"rank {self.rank.rank}" if len(self.ranks) > 1 else ""

    @property
    def time_source(self) -> str:
        return clip(self.state.get("time_source", ""))

    @property
    def memory_source(self) -> str:
        return clip(self.state.get("memory_source", ""))
