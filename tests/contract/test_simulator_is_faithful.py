"""What the simulator assumes of CUDA. With `-m gpu`, a real GPU is asked the same."""

import json

import torch

from nbtrain.devices import clock

MIB = 1 << 20


def test_the_host_waits_once_about_a_thousand_launches_are_queued(gpu):
    x, blocker = torch.ones(8, device="cuda").add_(1), torch.cuda.Event()
    gpu.busy(500)
    blocker.record()
    launches = 0
    while launches < 5000 and not blocker.query():
        x.add_(1)
        launches += 1
    assert 500 < launches < 2100


def test_cublas_takes_a_workspace_from_the_allocator_for_each_stream(gpu):
    x = torch.ones(8, 8, device="cuda")
    torch._C._cuda_clearCublasWorkspaces()
    levels = [torch.cuda.memory_allocated()]
    for stream in (None, None, torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            x @ x
        levels.append(torch.cuda.memory_allocated())
    first, again, other_stream = (after - before for before, after in zip(levels, levels[1:], strict=False))  # noqa: RUF007
    assert (first >= MIB, again, other_stream) == (True, 0, first)


def test_a_graphs_pool_is_reserved_and_not_allocated_until_the_graph_dies(gpu):
    torch.cuda.empty_cache()
    graph, allocated, reserved = (
        torch.cuda.CUDAGraph(),
        torch.cuda.memory_allocated(),
        torch.cuda.memory_reserved(),
    )
    with torch.cuda.graph(graph):
        gpu.allocate(100 * MIB).fill_(1)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    graph.replay()
    pool = [
        each["total_size"] for each in torch.cuda.memory_snapshot() if each["segment_pool_id"] == graph.pool()
    ]
    assert (torch.cuda.max_memory_allocated() - allocated, sum(pool)) == (gpu.bytes(0), gpu.bytes(100 * MIB))
    torch.cuda.synchronize()
    del graph
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - reserved == gpu.bytes(0)


def test_only_a_blocking_copy_from_pinned_memory_waits(gpu):
    batch, waits = torch.ones(MIB).pin_memory(), []
    batch.cuda()
    for non_blocking in (True, False):
        gpu.busy(100)
        began = clock.now()
        batch.cuda(non_blocking=non_blocking)
        waits.append(clock.now() - began > 0.05)
    assert waits == [False, True]


def test_the_profiler_links_kernels_to_launches_and_adds_records_of_its_own(gpu, tmp_path):
    x = torch.ones(8, device="cuda")
    with torch.profiler.profile() as profiler:
        x.add_(1)
        torch.cuda.synchronize()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    (kernel,) = (event for event in events if event.get("cat") == "kernel")
    launch = next(event for event in events if event["name"] == "cudaLaunchKernel")
    assert kernel["args"]["correlation"] == launch["args"]["correlation"]
    assert "Activity Buffer Request" in [event["name"] for event in events if event.get("cat") == "overhead"]
