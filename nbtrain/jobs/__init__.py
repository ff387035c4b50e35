"""Training on several processes: spawn, its engines, and sweep."""

import os

from nbtrain.errors import NbtrainError

if os.name == "nt":
    raise NbtrainError(
        "spawn, %%ranks and sweep need process groups and signals, which Windows lacks; "
        "use WSL, or start the job with torchrun and follow it with nbtrain.attach"
    )
