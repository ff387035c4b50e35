"""The run that a report is about, with what several sections need worked out once."""

from __future__ import annotations

from functools import cached_property

from nbtrain.analysis.breakdown import Breakdown
from nbtrain.analysis.finding import Finding
from nbtrain.analysis.findings import find
from nbtrain.analysis.summary import Summary, summarize, summarize_window
from nbtrain.analysis.window import Window, split_stages
from nbtrain.record.model import RankRecord, Record
from nbtrain.views.report.wording import clip


class Subject:
    def __init__(self, record: Record, rank: RankRecord | None = None) -> None:
        self.record = record
        self.ranks = list(record.ranks)
        # The rank that is shown in detail: by default, the first that has steps.
        first = self.ranks[0] if self.ranks else RankRecord()
        self.rank = rank or next((each for each in self.ranks if len(each["steps"])), first)
        self.state = self.rank.state

    @cached_property
    def window(self) -> Window:
        return Window(self.rank)

    @cached_property
    def stages(self) -> list[Window]:
        return split_stages(self.window)

    @property
    def models_in_turn(self) -> int:
        """Fewer than the stages where a model is taken up again."""
        return len({int(stage["stage"][0]) for stage in self.stages})

    @cached_property
    def summary(self) -> Summary:
        return summarize_window(self.window)

    @property
    def breakdown(self) -> Breakdown:
        return self.summary.breakdown

    @cached_property
    def summaries(self) -> list[Summary]:
        """In the order of `ranks`."""
        return [self.summary if rank is self.rank else summarize(rank) for rank in self.ranks]

    @cached_property
    def findings(self) -> list[Finding]:
        return find(self.record)

    @cached_property
    def for_dives(self) -> Subject:
        """The same run, with the rank in detail that the findings name. Its peers only show their wait."""
        with_dives = {rank.rank: rank for rank in self.ranks if rank.state.get("dives")}
        if len(self.ranks) < 2 or not with_dives:
            return self
        # A straggler comes first, since what the other ranks' findings describe is its effect.
        findings = sorted(self.findings, key=lambda finding: finding.kind != "straggler")
        named = (finding.rank for finding in findings)
        rank = next((with_dives[number] for number in named if number in with_dives), self.rank)
        return self if rank is self.rank else Subject(self.record, rank)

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
