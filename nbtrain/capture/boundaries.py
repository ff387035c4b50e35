"""Decides, as each phase begins, whether a new batch may begin with it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbtrain.capture.labelling import BACKWARD, BATCH, FETCH, NOTHING, UPDATE
from nbtrain.capture.source_lines import Line
from nbtrain.capture.stretch import FORWARD, OTHER
from nbtrain.capture.stretch import OVERHEAD as OWN_WORK

if TYPE_CHECKING:
    from nbtrain.capture.recorder import Recorder


class Boundaries:
    """Each `before_` method may cut, and then notes the event on the recorder's stretch.

    Phases that begin inside another phase never cut.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.shown = NOTHING  # the most that the run has done so far
        self.updates = 0
        self.in_steps = False
        self.ahead: list[tuple[str, float]] = []  # logged early, for the batch to come
        self._items = 0
        self._slots = 1  # how many optimizers there are
        self._last_cold: dict[int, int] = {}  # module: the count of updates when it last ran cold
        self._trains_in_eval_mode: set[int] = set()
        self._reset()
        self._over = True

    def _reset(self) -> None:
        self._over = False  # whatever comes next begins a batch
        self._worked = self._backward = self._updated = False
        self._optimizers = 0
        self._loader: int | None = None
        self._first_module: int | None = None
        self._hot = False
        self._cold: dict[int, bool] = {}  # module: whether it was in training mode all the same

    @property
    def has_begun(self) -> bool:
        return self.in_steps or self.shown > NOTHING

    @property
    def step_is_counted(self) -> bool:
        done = self._updated if self.shown == UPDATE else self._backward
        if self.shown < BACKWARD:
            # So far the run looks like inference, in which every batch is a row.
            done = self._worked or self._loader is not None
        return self.in_steps or self._over or done

    @property
    def between_steps(self) -> bool:
        """The step's update is done, and only the next phase will show that another step has begun."""
        return self._updated and not self.in_steps

    def cut(self, line: Line) -> None:
        self._recorder.cut(line)
        if self.ahead:
            self._recorder.stretch.logs += self.ahead
            self.ahead = []
        self._reset()

    def before_fetch(self, loader: int, line: Line) -> None:
        # Fetches in a row are one batch (two loaders, or prefetching), unless fetching is all the loop does.
        again = self.shown <= FETCH and loader == self._loader
        if self._over or self._worked or again:
            self.cut(line)

    def fetched(self, loader: int) -> None:
        self._recorder.stretch.fetches += 1
        self.shown = self.shown or FETCH
        if self._loader is None:
            self._loader = loader

    def exhausted(self) -> None:
        stretch = self._recorder.stretch
        # A prefetcher that runs out on its first look ahead still has a batch to work on.
        if not stretch.fetches and not stretch.opens:
            stretch.spent = self._over = True

    def before_forward(self, module: int | None, training: bool, graph: bool, line: Line) -> None:
        """`module` is None for one without parameters, such as a loss or a metric."""
        if module is None and self.shown > BATCH:
            return
        hot = graph and (training or module in self._trains_in_eval_mode)
        if self._recorder.phase == OTHER and self._begins_batch(module, hot):
            self.cut(line)
        stretch = self._recorder.stretch
        stretch.forwards += 1
        self._worked = True
        if self.shown < BATCH:
            self.shown = BATCH
        if self._first_module is None:
            self._first_module = module or 0
        if graph:
            stretch.graphs = True
        if hot:
            self._hot = True
        elif module is not None:
            stretch.cold = True
            self._cold[module] = training

    def before_backward(self, line: Line) -> None:
        again = self._backward and self.shown < UPDATE
        if self._recorder.phase == OTHER and (self._over or self._updated or again):
            self.cut(line)
        if self._cold and not self._hot and self._recorder.stretch.graphs:
            # Pretrained models come in eval mode, and are often trained that way.
            self._trains_in_eval_mode.add(next(reversed(self._cold)))
        self._recorder.stretch.backwards += 1
        self._worked = self._backward = True
        if self.shown < BACKWARD:
            self.shown = BACKWARD

    def before_update(self, slot: int, line: Line) -> None:
        recorder, again = self._recorder, self._optimizers >> slot & 1
        if again and recorder.phase == FORWARD:
            # The training loop itself is in a module's `forward`, so look through that module.
            recorder.switch(OTHER, line)
        if recorder.phase == OTHER and (self._over or again):
            self.cut(line)
        if slot >= self._slots:
            self._slots = slot + 1
        self._recorder.stretch.optimizers |= 1 << slot
        self._optimizers |= 1 << slot
        self._worked = self._updated = True
        self.shown = UPDATE
        self.updates += 1

    def end_step(self, line: Line) -> None:
        """`step()` was called."""
        recorder = self._recorder
        phase = recorder.phase
        recorder.stretch.closes = True
        self.cut(line)
        recorder.switch(phase, line)

    def expect(self, steps: int) -> None:
        """`steps()` is about to yield so many items."""
        self._recorder.rank.state["total_steps"] = self._items + steps

    def item_fetched(self, got: bool) -> None:
        """`steps()` has fetched an item, which begins a step, or has run out."""
        stretch = self._recorder.stretch
        stretch.opens, stretch.spent = got, not got
        self._items += got
        self.in_steps |= got

    def end_phase(self, line: Line) -> None:
        """Let the step reach up to now, although no phase has just ended."""
        recorder = self._recorder
        recorder.switch(recorder.switch(OWN_WORK, line), line)

    def _begins_batch(self, module: int | None, hot: bool) -> bool:
        if self._over or self._backward or self._updated:
            return True
        if self._loader is not None:
            return False
        if self.shown < BACKWARD:
            return (module or 0) == self._first_module or (hot and module in self._cold)
        return bool(hot and self._cold and not self._hot) and self._was_validation(module)

    def _was_validation(self, module: int | None) -> bool:
        """With no loader to tell: were the cold passes so far validation, now that `module` begins to train?

        Those that come before every update are part of the method: a teacher, or a policy that acts.
        """
        updates, last, stretch = self.updates, self._last_cold, self._recorder.stretch
        routine = all(updates - last.get(cold, 0) <= self._slots for cold in self._cold)
        last.update(dict.fromkeys(self._cold, updates))
        if module in self._cold and (not self._cold[module] or stretch.logs or stretch.callbacks):
            return True  # the model itself ran in eval mode, or its result was logged
        return not routine
