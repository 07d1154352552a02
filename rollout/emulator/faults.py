"""List what can be made to go wrong with an emulated device."""

from enum import StrEnum, auto


class Fault(StrEnum):
    """A fault is one way for a device to misbehave. Most are quirks seen on real devices."""

    # These three also strike at random, at the rates in the platform's profile.
    STALLED_WRITE = auto()  # once: it hangs, is cancelled, and works when retried
    SLOW_RESTART = auto()
    NEVER_RETURNS = auto()  # from a power cycle

    # The state that the device is found in.
    UNREACHABLE = auto()
    OTHER_PASSWORD = auto()
    OTHER_SERIAL = auto()
    OTHER_MAKER = auto()
    POWERED_OFF = auto()
    LEAK = auto()
    LEAK_DETECTOR_DISABLED = auto()  # and it reads Critical
    FORGOT_BOOT = auto()  # its BMC has restarted under the running host
    BACKGROUND_COPY_PENDING = auto()  # for good, since automatic copies are off
    WRITE_PROTECTED = auto()
    BACKGROUND_COPY_FAILED = auto()
    UPDATE_RUNNING = auto()  # someone else's, for a few minutes
    STALE_PENDING_SLOT = auto()  # erased, yet it says PendingActivation

    # What it offers, and how it answers.
    NO_STAGING = auto()
    NO_SLOTS = auto()
    NO_AC_CYCLE = auto()
    NO_LEAK_DETECTORS = auto()
    NO_NVLINK_PORTS = auto()
    REDIRECTS = auto()  # every path, to one with a closing slash
    REFUSES_FORCE = auto()  # the parameter; it takes any version
    ONE_UPDATE_AT_A_TIME = auto()  # across its BMC and HMC
    ONLY_SIMPLE_UPDATE = auto()
    ONLY_RAW_PUSH = auto()
    REFUSES_NAMED_TARGETS = auto()
    ODD_MODEL_NAME = auto()
    BIOS_IN_SYSTEM = auto()  # and not in the firmware inventory
    BLANK_VERSION = auto()  # on an extra member, FW_BMC_1
    GPUS_LOOK_ABSENT = auto()  # in the firmware inventory, with versions that differ
    SERVICE_LOOKS_OFFLINE = auto()
    STRAY_ACTIONS_KEY = auto()
    NO_UPTIME = auto()  # only a LastResetTime, months out
    NO_EXPAND = auto()
    EXPAND_BREAKS = auto()  # after its next restart
    PAGED = auto()
    NO_MEMBERS_ONCE = auto()
    NO_MEMBERS = auto()
    MEMBERS_AND_ERROR = auto()  # once
    ECHOES_PASSWORD = auto()  # in an error
    SESSIONS_FULL = auto()  # a login gets 503
    SESSIONS_EXPIRE = auto()
    LOGOUT_REFUSED = auto()
    MONITOR_NOT_FOUND = auto()

    # Uploads. The transient faults happen only once.
    TOO_LARGE = auto()
    NO_ROOM = auto()  # until its BMC is reset
    NOT_PICKED_UP = auto()
    HMC_UNREACHABLE = auto()
    BUSY_WITH_400 = auto()  # someone else's update has just begun
    BUSY_WITH_503 = auto()
    REFUSES_YET_RUNS = auto()
    LOST_UPLOAD_REPLY = auto()
    REPLY_NAMES_NO_TASK = auto()
    TASK_ONLY_IN_LOCATION = auto()
    TASK_ONLY_IN_MESSAGE = auto()

    # The update's task.
    EROT_BUSY = auto()
    ALREADY_IN_UPDATE_MODE = auto()
    TIMED_OUT = auto()
    SPI_ACCESS_ERROR = auto()
    GRANT_ON_HOLD = auto()
    STAMP_IS_LOWER = auto()
    NO_MATCHING_DEVICES = auto()
    INVALID_PACKAGE = auto()
    SKU_MISMATCH = auto()
    SECURITY_VERSION = auto()
    AUTHENTICATION_FAILED = auto()
    KEY_REVOKED = auto()
    WRITE_PROTECT_IN_TASK = auto()
    UPDATE_BLOCKED = auto()
    TRANSFER_FAILED = auto()
    VERIFICATION_FAILED = auto()
    APPLY_FAILED = auto()
    ACTIVATE_FAILED = auto()
    SKIPPED = auto()
    SKIPPED_SAME_VERSION = auto()
    SKIPPED_VERSION_TOO_LOW = auto()
    NO_TARGETS_DETERMINED = auto()
    NOT_APPLICABLE = auto()
    DEBUG_TOKEN_ERASE_FAILED = auto()  # harmless
    ONE_PART_FAILS = auto()  # and the others stay armed
    WRITES_NOTHING = auto()  # and says that all went well
    CRITICAL_UNTIL_RESET = auto()
    TASK_NEVER_ENDS = auto()
    HANGS_UNTIL_RESET = auto()
    TASK_STAYS_AT_100 = auto()  # and Running, with the image armed
    PURGES_TASKS = auto()  # as soon as they end
    TASK_VANISHES = auto()  # once, with nothing written
    TASK_ID_REUSED = auto()  # likewise, and another task takes its number
    RESTARTS_BEFORE_TASK_ENDS = auto()  # once, on the new firmware

    # Power.
    ALWAYS_ON = auto()  # it boots by itself after an aux cycle
    IGNORES_SHUTDOWN = auto()  # only ForceOff works
    IGNORES_POWER_ON = auto()  # once
    IGNORES_ONE_STEP_CYCLE = auto()
    REFUSES_CYCLE_ONCE = auto()  # saying that it isn't off
    REFUSES_CYCLE = auto()
    LINGERS = auto()  # it answers for minutes after accepting a restart
    FLAPS = auto()  # it answers after a restart, and drops out again
    LEAK_ONCE_OFF = auto()
    REFUSES_LOGIN_ONCE = auto()  # just after a power cycle
    PASSWORD_REVERTS = auto()  # with its new firmware
    HMC_STAYS_PENDING = auto()

    # Health. All but the first appear with the new firmware.
    LINK_DOWN_ALREADY = auto()
    LINK_GOES_DOWN = auto()
    GPU_GOES_MISSING = auto()
    HEALTH_GOES_CRITICAL = auto()
    FABRIC_NEVER_READY = auto()
    JOINS_OTHER_CLUSTER = auto()
    FABRIC_MANAGER_FAILS = auto()

    # NVOS, network cards and power shelves.
    NVOS_INSTALL_FAILS = auto()
    BURN_FAILS = auto()
    OTHER_PSID = auto()
    PSUS_RENAMED = auto()  # after a flash
    NEEDS_IF_MATCH = auto()
    REFUSES_IF_MATCH = auto()
    PATCH_ALREADY_EXISTS = auto()


class SwitchFault(StrEnum):
    """This is one way for an Ethernet switch to misbehave."""

    # The state that it is found in.
    UNREACHABLE = auto()
    LINK_DOWN_ALREADY = auto()
    DRAINED_ALREADY = auto()  # by someone else
    UNSAVED_CHANGES = auto()  # to its configuration; only EOS shows them

    DRAIN_NEVER_EMPTIES = auto()
    NO_REPLY_TO_RELOAD = auto()
    NEVER_RETURNS = auto()
    FALLS_BACK = auto()  # to the old image, when it boots
    FORGETS_DRAIN = auto()  # when it boots
    LINK_STAYS_DOWN = auto()  # while it runs the new image


class BadBundle(StrEnum):
    """This says what is wrong with the new release. A rollback cures all but a dead tray."""

    REFUSED = auto()
    KILLS_SWITCHES = auto()  # each reports Critical, though its BMC answers
    KILLS_TWO_TRAYS = auto()  # in every pod
    SLOW = auto()  # everything takes three times as long
    INTERRUPTS = auto()  # jobs are interrupted ten times as often
