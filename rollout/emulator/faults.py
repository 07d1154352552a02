"""What can be made to go wrong with an emulated device."""

from enum import StrEnum


class Fault(StrEnum):
    # These three also strike at random, at the rates in the platform's profile.
    STALLED_WRITE = "stalled_write"  # once: it hangs, is cancelled, and works when retried
    SLOW_RESTART = "slow_restart"
    NEVER_RETURNS = "never_returns"  # from a power cycle

    UNREACHABLE = "unreachable"
    OTHER_PASSWORD = "other_password"
    OTHER_SERIAL = "other_serial"
    POWERED_OFF = "powered_off"
    LEAK = "leak"
    LEAK_ONCE_OFF = "leak_once_off"  # it shows only after the tray has been powered off
    WRITE_PROTECTED = "write_protected"
    BACKGROUND_COPY_FAILED = "background_copy_failed"
    NO_STAGING = "no_staging"
    ALWAYS_ON = "always_on"  # it boots by itself after an aux cycle
    IGNORES_SHUTDOWN = "ignores_shutdown"  # only ForceOff works
    IGNORES_POWER_ON = "ignores_power_on"  # once
    WRITES_NOTHING = "writes_nothing"  # and says that all went well
    TASK_VANISHES = "task_vanishes"  # once, with nothing written
    LOST_UPLOAD_REPLY = "lost_upload_reply"  # once, though the write goes ahead
