"""The common part of APIs whose work is a list of launches sent to one queue.

Such an API supplies a few primitives. This package adds what they all need around them: one lock,
errors as `DeviceError`, frees from any thread, shared constants and pipelines, and replay.
"""

from fusewright.runtimes.queued.device import QueuedDevice, pick, starting
from fusewright.runtimes.queued.executable import Replay, Step
from fusewright.runtimes.queued.memory import Allocation, Port

__all__ = ["Allocation", "Port", "QueuedDevice", "Replay", "Step", "pick", "starting"]
