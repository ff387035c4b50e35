"""Stand-ins for NVML, in its own units and with its own order of GPUs."""

from types import SimpleNamespace

import pynvml

# The shortest time over which NVML averages the utilisation.
SAMPLE_PERIOD_MS = 1000 / 6

_CONTEXT_BYTES = 400 << 20


def nvml_stand_ins(card):
    """(owner, name, replacement) for each."""

    def init():
        card.nvml_users += 1

    def shutdown():
        card.nvml_users -= 1

    def uuid(gpu):
        return f"{'MIG' if gpu.mig else 'GPU'}-{gpu.uuid}"

    def by_uuid(wanted):
        for gpu in card.gpus:
            if uuid(gpu) == wanted:
                return gpu
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)

    def memory(gpu):
        used = gpu.allocator.reserved + _CONTEXT_BYTES * (gpu.index in card.contexts)
        return SimpleNamespace(total=gpu.total_bytes, used=used, free=gpu.total_bytes - used)

    readings = {}  # by GPU: the time of the last one, and the GPU's work until then

    def utilization(gpu):
        queued = max(card.default_streams[gpu.index].free_at - card.now_ms, 0)
        now, done = card.now_ms, gpu.busy_ms - queued
        if gpu.utilization is not None:
            return SimpleNamespace(gpu=gpu.utilization)
        then, done_then = readings.setdefault(gpu, (now, done))
        if now - then < SAMPLE_PERIOD_MS:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_DATA)
        readings[gpu] = now, done
        return SimpleNamespace(gpu=min(max(round(100 * (done - done_then) / (now - then)), 0), 100))

    def guarded(name, function):
        def call(*args):
            if card.nvml_users <= 0:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_UNINITIALIZED)
            if args and name in getattr(args[0], "unsupported", ()):
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return function(*args)

        return call

    functions = {
        "nvmlShutdown": shutdown,
        "nvmlDeviceGetCount": lambda: len(card.gpus),
        "nvmlDeviceGetHandleByIndex": lambda index: card.gpus[::-1][index],
        "nvmlDeviceGetHandleByUUID": by_uuid,
        "nvmlDeviceGetUUID": uuid,
        "nvmlDeviceGetName": lambda gpu: gpu.name,
        "nvmlDeviceGetMemoryInfo": memory,
        "nvmlDeviceGetUtilizationRates": utilization,
        "nvmlDeviceGetPowerUsage": lambda gpu: round(gpu.power_w * 1000),
        "nvmlDeviceGetEnforcedPowerLimit": lambda gpu: round(gpu.power_limit_w * 1000),
        "nvmlDeviceGetPowerManagementDefaultLimit": lambda gpu: round(gpu.default_power_limit_w * 1000),
        "nvmlDeviceGetTotalEnergyConsumption": lambda gpu: round(gpu.energy_j * 1000),
        "nvmlDeviceGetTemperature": lambda gpu, sensor: gpu.temperature_c,
        "nvmlDeviceGetClockInfo": lambda gpu, kind: gpu.sm_clock_mhz,
        "nvmlDeviceGetCurrentClocksEventReasons": lambda gpu: gpu.throttle,
        "nvmlDeviceGetCurrentClocksThrottleReasons": lambda gpu: gpu.throttle,
    }
    return [(pynvml, "nvmlInit", init), *((pynvml, name, guarded(name, f)) for name, f in functions.items())]
