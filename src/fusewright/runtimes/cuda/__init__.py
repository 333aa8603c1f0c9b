"""NVIDIA cards, through the driver API and NVRTC. A run is one CUDA graph."""

from fusewright.core.errors import DeviceError
from fusewright.runtimes.base import Device


def count() -> int:
    try:
        from fusewright.runtimes.cuda import driver
    except ImportError as error:
        raise DeviceError(f"cuda needs `pip install 'fusewright[cuda]'` ({error})") from error
    return driver.count()


def open_device(index: int | None) -> Device:
    if (index or 0) >= (cards := count()):
        raise DeviceError(f"there is no cuda:{index or 0}: the driver finds {cards} cards")
    from fusewright.runtimes.cuda.device import CudaDevice

    return CudaDevice(index or 0)
