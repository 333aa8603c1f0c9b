"""The errors that a user's model, input or device can cause."""


class Error(Exception):
    """Base of every error raised for a user's model, input or device."""


class ModelError(Error, ValueError):
    """A model is unreadable, inconsistent or beyond a stated limit."""


class UnsupportedError(ModelError):
    """A valid model uses a feature that Fusewright, or the chosen device, lacks."""


class InputError(Error, ValueError):
    """An input has the wrong name, shape, dtype or values."""


class KernelError(Error):
    """A kernel or shader breaks a rule of its language."""


class DeviceError(Error, RuntimeError):
    """A device cannot open, compile, allocate or run."""
