"""The peak arithmetic of the cards that nbtrain knows."""

from __future__ import annotations

import re

# Dense 16-bit TFLOP/s with 32-bit sums. Variants differ by up to a factor of two, so a name must match
# whole: a laptop's 4090, an A10G or a MIG slice is unknown.
_PEAK_TFLOPS = {
    r"T4": 65,
    r"V100-SXM2\S*": 125,
    r"V100-PCIE\S*": 112,
    r"A100([- ](SXM4|PCIe|[48]0GB))*": 312,
    r"L4": 121,
    r"A10": 125,
    r"L40S": 362,
    r"RTX 3090": 71,
    r"RTX 4090": 165,
    r"H100 (80GB HBM3|SXM\S*)|H200": 989,
    r"H100 PCIe": 756,
}


def peak_flops(name: str) -> float | None:
    """Floating-point operations a second, for a name as CUDA gives it. None for an unknown card."""
    model = re.sub(r"^((NVIDIA|Tesla|GeForce) )+", "", name.strip())
    known = (peak for pattern, peak in _PEAK_TFLOPS.items() if re.fullmatch(pattern, model, re.IGNORECASE))
    return next((peak * 1e12 for peak in known), None)
