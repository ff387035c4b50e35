"""A simulated CUDA card, on which nbtrain's own CUDA code runs. Ask for the `card` fixture.

    def test_a_gpu_bound_loop(card):
        model = nn.Sequential(nn.Linear(4, 1), Work(card, forward_ms=10, backward_ms=20)).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        loader = DataLoader(Samples(card, 40, fetch_ms=1), batch_size=4)
        with nbtrain.profile(report=False, live=False) as run:
            for x, y in loader:
                x, y = x.to("cuda", non_blocking=True), y.to("cuda", non_blocking=True)
                ...

Write ordinary CUDA code: ``.cuda()``, ``device="cuda:1"``, events, streams, graphs, `torch.cuda`'s memory
functions, `GradScaler`. The values are real, computed on the CPU. There are two cards.

Time is virtual (it replaces ``nbtrain.devices.clock.now``), and passes only when you say so:

    card.host(ms)            the host is busy
    card.kernel(ms)          queue a kernel on the current stream, and return at once
    card.launch_ms = 0.01    host time, and
    card.kernel_ms = 0.002   device time, of every operator on a card; both are 0 at first

A GPU-bound loop queues more than the host takes; ``Work(card, host_ms=5, forward_ms=1)`` is launch-bound.

    card.syncs               how often the host waited: `synchronize`, `.item()`, `.cpu()`, `.tolist()`,
                             `float()`, `bool()`, `nonzero` and, as on a real card, `.to("cuda")` without
                             `non_blocking`
    card.sync_log            what each of those was
    card.violations          calls that are illegal during graph capture; they also raise
    card.started             whether CUDA has started; `card.contexts` holds the cards with a context
    card.allocate(nbytes)    a tensor of that size, which costs no real memory
    card.fragment(nbytes)    reserves about that much, nearly all unusable, while you keep the result
    card.gpus[0]             set `name`, `capability`, `total_bytes` (beyond it come retries, then
                             OutOfMemoryError), and what NVML reports: `utilization`, `throttle`, ...

Not simulated: `torch.compile`, autocast's casts, the profiler's CUDA events, the values of a graph's replay
(it only takes time), and tensors made on another thread unless it enters ``card.this_thread()``.
Outside pytest, use ``with simulated_card() as card``.
"""

from tests.simulated.card import Card
from tests.simulated.installation import simulated_card
from tests.simulated.workloads import Samples, Work

__all__ = ["Card", "Samples", "Work", "simulated_card"]
