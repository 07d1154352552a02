"""What can go wrong with a device, sorted by what to do about it."""


class DeviceError(Exception):
    """Leave the device behind, with this as the reason."""


class NoAnswerError(DeviceError):
    """It is down, restarting or overloaded. A request may or may not have taken effect."""


class RefusedError(DeviceError):
    """It answered no, so the request took no effect."""

    def __init__(self, message: str, status: int, message_ids: frozenset[str]) -> None:
        super().__init__(message)
        self.status = status
        self.message_ids = message_ids


class LoginError(DeviceError):
    """Never retried: a few bad logins lock the account."""


class UnsupportedDeviceError(DeviceError):
    """Its dialect, its profile or the manifest doesn't fit it. That is not the firmware's fault."""


class BadPackageError(DeviceError):
    """Every other device would refuse this image too, so the rollout stops."""


class TryAgainError(DeviceError):
    """A write failed in a way that often passes."""


class BusyError(TryAgainError):
    """It turned an upload away because of another update, which counts as no attempt."""


class NeedsResetError(DeviceError):
    """Its controller is stuck, and a reset of that controller often frees it."""


class HaltedError(Exception):
    """Nothing was sent. Once the halt is lifted, the device is looked at again."""


class LapsedError(Exception):
    """The lease ran out before the request's body left us. That is no fault of the device's."""
