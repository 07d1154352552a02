"""These errors sort what can go wrong with a device by what the caller should do about it."""


class DeviceError(Exception):
    """A device has failed. It is left behind, and the message is the reason that operators see."""


class NoAnswerError(DeviceError):
    """The device is down, restarting or overloaded.

    The request may or may not have taken effect.
    """


class RefusedError(DeviceError):
    """The device refused the request, so it had no effect."""

    def __init__(self, message: str, status: int, message_ids: frozenset[str]) -> None:
        super().__init__(message)
        self.status = status
        self.message_ids = message_ids


class IdentityError(DeviceError):
    """The serial number or certificate at the device's address is not the one on record."""


class SiteError(DeviceError):
    """The device is left behind for something around it, and its firmware is not to blame."""


class ExcludedError(DeviceError):
    """An operator has excluded the device, so nothing was sent."""


class LoginError(SiteError):
    """The login failed. Callers never retry it, because a few bad logins lock the account."""


class UnsupportedDeviceError(SiteError):
    """The dialect, profile or manifest doesn't fit the device."""


class BadPackageError(DeviceError):
    """The device refused an image that all others would refuse too, so the rollout stops."""


class TryAgainError(DeviceError):
    """A write failed in a way that is often transient."""


class BusyError(TryAgainError):
    """The device refused an upload because another update is running. This uses up no attempt."""


class NeedsResetError(DeviceError):
    """The device's controller is stuck in a way that a controller reset often fixes."""


class HaltedError(Exception):
    """The site is halted, so nothing was sent. The device is read again once the halt is lifted."""


class LeaseExpiredError(Exception):
    """The lease expired before the request's body was sent. The device is not to blame."""
